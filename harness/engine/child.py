"""The main function of an engine's process."""

import faulthandler
import os
import signal
import traceback
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path

from vllm import envs
from vllm.plugins import load_general_plugins

from harness.engine import builds, messages, patches
from harness.engine.blame import raised
from harness.engine.channel import Channel
from harness.engine.driver import Driver
from harness.engine.probe import survey
from harness.engine.shelf import Shelf
from harness.errors import BadInput, BrokenRun
from harness.own_model import OwnModel, Shrunk
from harness.spec import EngineSpec


def serve(job: messages.Job, descriptor: int, notices: int, emulated: bool) -> None:
    connection = Connection(descriptor)
    log = os.open(job.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    if job.gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = job.gpu
    task = job.task
    channel = Channel(connection, notices, task.id if isinstance(task, EngineSpec) else "cgcheck")
    channel.send(messages.Started(os.getpid()))
    try:
        channel.enter("loading vLLM's plugins", "error")
        _load_plugins()
        if isinstance(task, EngineSpec):
            channel.notify("starting")
            folder = Path(job.log).parent
            builds.take_turns(folder)
            patches.keep_the_store_in(folder)
            shelf = Shelf(folder / "references") if job.shares_references else None
            driver = Driver(task, channel, emulated, shelf)
            channel.send(driver.facts)
            while True:
                driver.run(connection.recv())
                channel.send(messages.Done())
        elif isinstance(task, OwnModel):
            channel.enter("shrinking the model", "error")
            channel.send(_shrunk(task))
        else:
            channel.enter("asking vLLM for its backends", "error")
            channel.send(survey(task, emulated))
    except EOFError:
        pass
    except Exception as error:
        traceback.print_exc()
        channel.send(raised(error))


def _shrunk(model: OwnModel) -> Shrunk | BadInput:
    from harness.engine.shrink import shrink

    try:
        return shrink(model)
    except BadInput as refusal:
        return refusal
    except Exception as error:
        return BadInput(f"it cannot be shrunk: {raised(error).cause}")


def _load_plugins() -> None:
    """vLLM only logs a plugin that cannot be imported, and its backend would go unchecked."""
    for plugin in metadata.entry_points(group="vllm.general_plugins"):
        if envs.VLLM_PLUGINS is None or plugin.name in envs.VLLM_PLUGINS:
            try:
                plugin.load()
            except Exception as error:
                raise BrokenRun(
                    f"the plugin {plugin.name} cannot be imported; repair it, or list the "
                    "others in VLLM_PLUGINS"
                ) from error
    load_general_plugins()

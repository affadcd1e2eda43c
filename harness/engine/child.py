"""The main function of an engine's process."""

import faulthandler
import os
import signal
import traceback
from multiprocessing.connection import Connection

import torch
from vllm.plugins import load_general_plugins

from harness.engine import messages
from harness.engine.channel import Channel
from harness.engine.driver import Driver
from harness.engine.origin import origin
from harness.engine.probe import survey
from harness.errors import BrokenRun
from harness.spec import EngineSpec

_LONGEST_CAUSE = 600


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
        load_general_plugins()
        if isinstance(task, EngineSpec):
            channel.notify("starting")
            driver = Driver(task, channel, emulated)
            channel.send(driver.facts)
            while True:
                driver.run(connection.recv())
                channel.send(messages.Done())
        else:
            channel.enter("asking vLLM for its backends", "error")
            channel.send(survey(task, emulated))
    except EOFError:
        pass
    except Exception as error:
        traceback.print_exc()
        channel.send(_raised(error))


def _raised(error: BaseException) -> messages.Raised:
    """Ending a broken capture raises too, so the exception that came first is named as well."""
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    causes = dict.fromkeys(_one_line(link) for link in (chain[-1], error))
    blameless = any(
        isinstance(link, torch.OutOfMemoryError | MemoryError | BrokenRun)
        or "CUDA error: out of memory" in str(link)
        for link in chain
    )
    blameless |= isinstance(error, ImportError)
    cause = "; then ".join(causes)
    if not blameless and (line := origin(chain)):
        cause = f"{cause.rstrip('.')}. {line}"
    return messages.Raised(cause, blameless)


def _one_line(error: BaseException) -> str:
    first_line = next(iter(str(error).strip().splitlines()), "")
    if isinstance(error, BrokenRun):
        return first_line
    return f"{type(error).__name__}: {first_line}"[:_LONGEST_CAUSE].removesuffix(": ")

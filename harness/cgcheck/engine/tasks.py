"""What a child does: it surveys the backends, shrinks a model, or runs an engine."""

import contextlib
import traceback
from importlib import metadata
from pathlib import Path

import torch
from msgspec.structs import replace
from vllm import envs
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

from cgcheck.core.deployment import DeploymentTask, MistralParams, ServeLine, Speculators
from cgcheck.core.errors import BadInput, BrokenRun
from cgcheck.core.spec import EngineSpec
from cgcheck.core.user_model import ListArchitectures, ShrunkModel, UserModel
from cgcheck.engine.build_locks import lock_builds
from cgcheck.engine.drive.waiting import comes_to_rest
from cgcheck.engine.exceptions import raised
from cgcheck.engine.models.architectures import architectures
from cgcheck.engine.models.patches import (
    ignore_kernel_packages,
    inspect_models_here,
    let_absent_encoders_read_constants,
)
from cgcheck.engine.models.reference_cache import ReferenceCache
from cgcheck.engine.plain_engine import plain_engine
from cgcheck.engine.ranks import join
from cgcheck.engine.scenario_runner import ScenarioRunner
from cgcheck.engine.source_files import newly_loaded
from cgcheck.engine.survey import survey
from cgcheck.process import messages
from cgcheck.process.channel import Channel


def run_task(job: messages.Job, channel: Channel) -> None:
    task, emulated = job.task, job.gpu is None
    try:
        ignore_kernel_packages()
        inspect_models_here()
        let_absent_encoders_read_constants()
        channel.enter("import", "loading vLLM's plugins")
        _load_plugins()
        if isinstance(task, messages.EngineTask):
            _run_engine(task, channel, emulated, job.log.parent)
        elif isinstance(task, UserModel):
            channel.enter("load", "shrinking the model")
            channel.send(_shrunk(task, emulated, job.log.parent))
        elif isinstance(task, ListArchitectures):
            channel.send(architectures())
        elif isinstance(task, EngineSpec):
            channel.enter("load", "describing the engine")
            channel.send(plain_engine(task, emulated))
        elif isinstance(task, DeploymentTask):
            channel.enter("load", "reading the serve line")
            channel.send(_deployed(task, emulated, job.log.parent))
        else:
            channel.enter("survey", "asking vLLM for its backends")
            channel.send(survey(task, emulated))
    except EOFError:
        pass
    except Exception as error:
        with contextlib.suppress(OSError):  # The disk may be full.
            traceback.print_exc()
        channel.send(replace(raised(error), left_no_work=bool(job.mps) and comes_to_rest()))
        # Its end would make the other ranks raise too, and hide which one was first.
        with contextlib.suppress(EOFError):
            while channel.rank.count > 1:
                channel.receive()


def _run_engine(task: messages.EngineTask, channel: Channel, emulated: bool, folder: Path) -> None:
    """`folder` is shared by the engines of the run."""
    channel.notify("starting")
    lock_builds(folder)
    join(channel.rank)
    cache = ReferenceCache(folder / "references") if task.shares_references else None
    runner = ScenarioRunner(task, channel, emulated, cache)
    channel.send(runner.facts)
    while True:
        if isinstance(asked := channel.receive(), messages.Explain):
            runner.explain(asked)
        else:
            runner.run(asked.scenario, asked.forced)
        peak = 0 if emulated else torch.cuda.max_memory_reserved()
        channel.send(messages.Done(newly_loaded(), peak, runner.captures))


def _shrunk(model: UserModel, emulated: bool, scratch: Path) -> ShrunkModel | BadInput:
    from cgcheck.engine.models.shrink_config import shrink_config

    try:
        shrunk = shrink_config(model, scratch)
        if emulated and (
            lacking := current_platform.lacks(shrunk.recurrent, shrunk.fixed_backends)
        ):
            raise BadInput(f"its {min(lacking)} layers cannot be emulated")
        return shrunk
    except Exception as error:
        cause = (
            error if isinstance(error, BadInput) else f"it cannot be shrunk: {raised(error).cause}"
        )
        return BadInput(str(cause))


def _deployed(task: DeploymentTask, emulated: bool, scratch: Path) -> object:
    from cgcheck.engine.deployment import formats, parse, resolve

    try:
        if isinstance(task, ServeLine):
            return parse.parse(task)
        if isinstance(task, Speculators):
            return formats.translate_speculators(task)
        if isinstance(task, MistralParams):
            return formats.translate_mistral(task)
        return resolve.resolve(task, emulated, scratch)
    except BadInput as error:
        return error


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

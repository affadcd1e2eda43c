"""Has vLLM configure the published model as a server would, without its weights."""

import os
import tempfile
import traceback
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from vllm.engine.arg_utils import EngineArgs
from vllm.usage.usage_lib import UsageContext

from cgcheck.core.deployment import Gap, Resolved, ResolveTask
from cgcheck.core.errors import BadInput
from cgcheck.core.features import with_features
from cgcheck.core.limits import Limits
from cgcheck.core.secrets import revealed
from cgcheck.core.spec import GraphConfig, Setup
from cgcheck.engine import older_vllm
from cgcheck.engine.config import BREAKABLE
from cgcheck.engine.environment import environment
from cgcheck.engine.exceptions import cause_of
from cgcheck.engine.kernels import compiler_of
from cgcheck.engine.models.folders import write_config
from cgcheck.engine.models.loading import model_arguments
from cgcheck.engine.ranks import rank_arguments
from cgcheck.engine.source_files import PACKAGE
from cgcheck.engine.survey import Question, require_cuda

_WITHOUT_PIECES: dict[str, GraphConfig] = {
    "FULL_AND_PIECEWISE": "FULL_DECODE_ONLY",
    "PIECEWISE": "NONE",
}


def resolve(task: ResolveTask, emulated: bool, scratch: Path) -> Resolved:
    setup, gaps = task.setup, []
    if not emulated:
        require_cuda()
    try:
        try:
            config = _configured(task, setup.speculation, scratch)
        except Exception as error:
            if not (drafts := setup.speculation.get("num_speculative_tokens")):
                raise
            traceback.print_exc()
            plain = {"method": "ngram_gpu", "num_speculative_tokens": drafts}
            config = _configured(task, plain, scratch)
            lost = f"the drafter, which vLLM cannot configure here ({_one_line(error)[:160]})"
            gaps.append(Gap(lost, "--speculative-config"))
        question = Question(setup, config)
        chooses = not (setup.recurrent or setup.fixed_backends)
        backend = question.picked().name if chooses else next(iter(setup.fixed_backends), "")
        others = [member.name for member in question.valid()] if chooses else []
    except Exception as error:
        traceback.print_exc()
        raise BadInput(f"vLLM cannot serve this line here: {_one_line(error)}") from None
    compilation, scheduler = config.compilation_config, config.scheduler_config
    compiler = compiler_of(config)
    if compilation.mode and compiler == "none":
        lost = f"the compilation mode {compilation.mode.name}, as the twin is not compiled"
        gaps.append(Gap(lost, "--compilation-config.mode"))
    graphs: GraphConfig = compilation.cudagraph_mode.name
    # Older releases turn breakable graphs on by setting the variable.
    breakable = getattr(compilation, "use_breakable_cudagraph", os.environ.get(BREAKABLE) == "1")
    if compiler == "none" and not breakable:
        graphs = _WITHOUT_PIECES.get(graphs, graphs)
    speculation = config.speculative_config
    if speculation and not older_vllm.verifies_drafts(config):
        lost = f"the method {speculation.method}, which gives this line no draft tokens to verify"
        gaps.append(Gap(lost, "--speculative-config"))
        speculation = None
    has_a_model = speculation and not speculation.method.startswith(("ngram", "suffix"))
    return Resolved(
        environment(emulated),
        str(PACKAGE),
        backend,
        tuple(name for name in others if name != backend),
        graphs,
        compiler,
        Limits(
            scheduler.max_num_seqs,
            scheduler.max_num_batched_tokens,
            config.model_config.max_model_len,
            capture_sizes=_captured(compilation, setup.options.get("compilation_config", {})),
        ),
        str(config.model_config.dtype).removeprefix("torch."),
        config.cache_config.cache_dtype,
        bool(config.cache_config.enable_prefix_caching),
        bool(scheduler.async_scheduling),
        speculation.num_speculative_tokens if speculation else 0,
        speculation.method if has_a_model else "",
        tuple(gaps),
        older_vllm.too_old_for(setup if has_a_model else replace(setup, speculation={})),
        older_vllm.has_the_v1_runner(),
        older_vllm.aligns_chunks(config.cache_config),
        older_vllm.lookahead(config),
        older_vllm.too_old_for(with_features(Setup(), ["connector"])),
    )


def _captured(compilation: Any, stated: dict[str, Any]) -> tuple[int, ...]:
    """A twin has one list, from which vLLM derives the sizes of decodes as it does by default."""
    prefills = getattr(compilation, "prefill_cudagraph_capture_token_sizes", None)
    derived = not any("decode_cudagraph" in key for key in stated)
    return tuple((derived and prefills) or compilation.cudagraph_capture_sizes or ())


def _configured(task: ResolveTask, speculation: dict[str, Any], scratch: Path) -> Any:
    setup = task.setup
    os.environ.pop(BREAKABLE, None)
    os.environ.update({} if task.breakable is None else {BREAKABLE: task.breakable})
    arguments = model_arguments(_folder(setup.model, "model", scratch), setup.images)
    if setup.drafter and "model" in speculation:  # vLLM tells some methods by the drafter's name.
        folder = _folder(setup.drafter, task.drafter_name, scratch)
        speculation = speculation | {"model": model_arguments(folder)["model"]}
    if setup.options.get("compilation_config", {}).get("cudagraph_mm_encoder"):
        del arguments["language_model_only"]  # vLLM refuses the two together.
    arguments |= rank_arguments(setup) | setup.options
    arguments |= {"runner": "pooling"} if setup.kind.pooling else {}
    arguments["speculative_config"] = speculation or None
    usage = UsageContext.LLM_CLASS if task.offline else UsageContext.OPENAI_API_SERVER
    return EngineArgs(**revealed(arguments)).create_engine_config(usage)


def _folder(config: dict[str, Any], name: str, scratch: Path) -> Path:
    (folder := Path(tempfile.mkdtemp(dir=scratch), name)).mkdir()
    write_config(config, folder)
    return folder


def _one_line(error: Exception) -> str:
    return " ".join(cause_of(error).split())[:400] or type(error).__name__

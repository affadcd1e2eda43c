"""Reads a serve line with vLLM's own parser."""

import dataclasses
import enum
import re
from typing import Any, NoReturn

from vllm import config
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

from cgcheck.core.deployment import Deployment, ServeLine
from cgcheck.core.errors import BadInput
from cgcheck.core.secrets import masked, revealed
from cgcheck.engine.hooks import table as hooks

_OUTSIDE_A_STEP = (
    *("LoadConfig", "ObservabilityConfig", "StructuredOutputsConfig", "MultiModalConfig"),
    "LoggingConfig",
)
"""vLLM's configs of what happens before or after the model runs."""
_ALSO_OUTSIDE = re.compile(
    r"(skip_)?tokenizer\w*|served_model_name|hf_token|config_format|\w*revision|seed|allowed_\w+"
    r"|\w*(log|logging|_mm_per_prompt|generation_config|logprobs|_events_config|timeout)\w*"
    r"|gpu_memory_utilization|kv_cache_memory_bytes|num_gpu_blocks_override|stream_interval"
    r"|(structured_outputs|profiler|reasoning|watchdog)_config|numa_\w+|max_num_queued_\w+"
    r"|distributed_executor_backend|max_cpu_loras|mm_\w+"
)


def parse(line: ServeLine) -> Deployment:
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    plain, stated = _parsed(parser, ("model",)), _parsed(parser, revealed(line.arguments))
    pairs = {
        field.name: (getattr(stated, field.name), getattr(plain, field.name))
        for field in dataclasses.fields(EngineArgs)
        if hasattr(stated, field.name)
    }
    given = {name: _changes(*pair) for name, pair in pairs.items()}
    given = {name: value for name, value in given.items() if value is not _SAME}
    classes = (getattr(config, name) for name in _OUTSIDE_A_STEP if hasattr(config, name))
    outside = {field.name for cls in classes for field in dataclasses.fields(cls)}
    idle = frozenset(name for name in given if name in outside or _ALSO_OUTSIDE.fullmatch(name))
    return Deployment(stated.model_tag or stated.model, given, idle)


def _parsed(parser: Any, arguments: tuple[str, ...]) -> Any:
    def refuse(_: Any, message: str) -> NoReturn:
        raise BadInput(f"vllm serve: {' '.join(masked(message).split())[:600]}")

    with hooks.PARSER_ERROR.replace(refuse):
        try:
            return parser.parse_args(["serve", *arguments])
        except BadInput:
            raise
        except SystemExit:
            refuse(parser, "it would only print a text, and serve nothing")
        except Exception as error:
            refuse(parser, f"{type(error).__name__}: {error}")


_SAME = object()


def _changes(value: Any, default: Any) -> Any:
    """Of a config, only the fields that differ."""
    if dataclasses.is_dataclass(value):
        default = default if type(default) is type(value) else None
        names = (field.name for field in dataclasses.fields(value) if field.init)
        fields = {n: _changes(getattr(value, n), getattr(default, n, None)) for n in names}
        return {name: each for name, each in fields.items() if each is not _SAME} or _SAME
    return _SAME if value == default and (value is None) == (default is None) else _plain(value)


def _plain(value: Any) -> Any:
    """The host must be able to read it without vLLM."""
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value, int) else value.name
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return list(map(_plain, value))
    return value if isinstance(value, int | float | None) else str(value)

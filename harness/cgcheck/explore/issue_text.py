"""A finding as a bug report for vLLM's issue tracker."""

import json

from msgspec.structs import asdict

from cgcheck.core.survey import Environment
from cgcheck.core.user_model import CODE
from cgcheck.explore.trials import Trial
from cgcheck.report.failure import describe_failure
from cgcheck.report.markup import code, fenced, markdown_table, plain
from cgcheck.report.table import text_table

_EMULATED = "**This was emulated on the CPU.** Confirm it on a GPU before you report it."
_MOST_STEPS = 40
_LONGEST_CELL = 200


def issue_text(
    trial: Trial, kind: str, environment: Environment, origin: str, repeat: tuple[str, str, str]
) -> str:
    """`repeat` is the scenario file's name and text, and the command that runs it."""
    spec, (name, text, command) = trial.variant.spec, repeat
    versions = [[key, value] for key, value in asdict(environment).items() if value]
    blocks = [
        f"# {plain(f'{spec.backend}: {kind} with cudagraph_mode={spec.graphs}')}",
        plain(origin),
        *([_EMULATED] if environment.emulated else []),
        "## Environment",
        markdown_table(text_table(["Part", "Version"], versions)),
        "## Cause",
        "The findings are in the order of cause and effect.",
        fenced(describe_failure(trial.case), "text"),
        *_steps(trial),
        "## The engine",
        "vLLM's V2 model runner, on a model with random weights.",
        fenced(_engine(trial), "json"),
        "## To repeat it",
        f"Save this as {code(name)}:",
        fenced(text, "toml"),
        "Then run, with cgcheck installed beside vLLM:",
        fenced(command, "sh"),
    ]
    return "\n\n".join(blocks) + "\n"


def _steps(trial: Trial) -> list[str]:
    rows = []
    for seen in trial.evidence.steps[-_MOST_STEPS:]:
        requests = [query.request for query in seen.step.queries], seen.step.preempted
        lists = (", ".join(map(str, numbers)) for numbers in requests)
        cells = seen.id.label, seen.step.text, *lists, seen.dispatched, str(seen.padded_tokens)
        rows.append([cell[:_LONGEST_CELL] for cell in cells])
    headings = ["Step", "Batch", "Requests", "Preempted first", "Mode", "Tokens with padding"]
    legend = "`3q1s200` is three requests with 1 new token each, and 200 in all."
    table = markdown_table(text_table(headings, rows))
    return ["## The steps that were launched", legend, table] if rows else []


def _engine(trial: Trial) -> str:
    spec = trial.variant.spec
    setup, limits = spec.setup, asdict(spec.setup.limits)
    engine = {
        "attention_backend": spec.backend,
        "cudagraph_mode": spec.graphs,
        "cudagraph_capture_sizes": limits.pop("capture_sizes"),
        "torch.compile": setup.compiler,
        "scheduler": "vLLM's own" if setup.vllm_scheduler else "the scenario's batches",
        "dtype": setup.dtype,
        **limits,
        **({"num_speculative_tokens": setup.drafts} if setup.drafts else {}),
        **setup.speculation,
        **({"VLLM_BATCH_INVARIANT": 1} if setup.batch_invariant else {}),
        **setup.options,
        "model": {key: value for key, value in setup.model.items() if key != CODE},
        **({"draft_model": setup.drafter} if setup.drafter else {}),
    }
    members = (f"  {json.dumps(k)}: {json.dumps(v, default=str)}" for k, v in engine.items())
    return "{\n" + ",\n".join(members) + "\n}"

"""What the fields of a step's metadata might have to hold. Only a rerun tells if they do."""

import copy
import itertools
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from vllm.config import CUDAGraphMode, set_current_vllm_config

from cgcheck.core.evidence import RUNNER
from cgcheck.engine.explain.held_step import HeldStep
from cgcheck.engine.hooks import table as hooks
from cgcheck.engine.observe.snapshot import Key, take_snapshot

Candidates = Mapping[Key, torch.Tensor]
_GROUPS = 4
"""Among the arguments of `prepare_attn`."""


def candidates(step: HeldStep) -> Iterator[tuple[str, Candidates]]:
    """Each with the name of its source."""
    yield "the batch as it was scheduled", _of_the_batch(step)
    yield "a new builder's metadata", _of_new_builders(step, with_graphs=True)
    yield "a new builder's metadata without graphs", _of_new_builders(step, with_graphs=False)


def _of_the_batch(step: HeldStep) -> Candidates:
    """For the fields that go by the names of vLLM's common metadata."""
    runner, queries = step.repeater.recorder.runner, step.queries
    groups = {
        group.layer_names[0]: number
        for number, of_a_cache in enumerate(runner.attn_groups)
        for group in of_a_cache
    }
    lists = {
        "seq_lens": [query.end for query in queries],
        "query_start_loc": [0, *itertools.accumulate(query.count for query in queries)],
        "positions": [n for query in queries for n in range(query.start, query.end)],
    }
    found = {}
    for (layer, path), held in step.fields.items():
        name, _, index = path.rpartition(".")[2].rstrip("]").partition("[")
        live = held.tensor
        if name in lists and live.dim() == 1:
            found[layer, path] = live.new_tensor(lists[name])
        elif name.startswith("block_table") and live.dim() == 2 and len(live) >= len(queries):
            found[layer, path] = table = live.clone()
            group = int(index) if layer == RUNNER else groups[layer]
            for row, query in zip(table, queries, strict=False):
                blocks = step.blocks[query.request][group][: len(row)]
                row[: len(blocks)] = row.new_tensor(blocks)
    return found


def _of_new_builders(step: HeldStep, with_graphs: bool) -> Candidates:
    """They have seen no earlier step."""
    runner, arguments = step.repeater.recorder.runner, list(step.built_from)
    compilation = runner.compilation_config
    mode = compilation.cudagraph_mode if with_graphs else CUDAGraphMode.NONE
    arguments[1] = arguments[1] if with_graphs else mode
    try:
        with (
            set_current_vllm_config(runner.vllm_config),
            hooks.GRAPH_MODE.replace(mode, on=compilation),
        ):
            arguments[_GROUPS] = [[_renewed(step, g) for g in each] for each in arguments[_GROUPS]]
            by_layer = runner.model_state.prepare_attn(*arguments)
    except Exception:  # A builder may need what the runner has given it since.
        traceback.print_exc()
        return {}
    layers = {layer: by_layer.get(layer) for layer, _ in step.fields if layer != RUNNER}
    return {key: held.tensor for key, held in take_snapshot(layers).items()}


def _renewed(step: HeldStep, group: Any) -> Any:
    args, kwargs = step.repeater.recorder.builder_arguments[tuple(group.layer_names)]
    (new := copy.copy(group)).create_metadata_builders(*args, **kwargs)
    return new

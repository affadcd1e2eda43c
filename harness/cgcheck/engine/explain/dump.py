"""Saves a step's tensors as safetensors. docs/backends.md names the keys."""

from pathlib import Path

import safetensors.torch
import torch

from cgcheck.core.errors import BadInput
from cgcheck.core.files import write_atomically
from cgcheck.core.step import Step
from cgcheck.engine.explain.first_layer import LayerRuns
from cgcheck.engine.explain.held_step import HeldStep

_LARGEST_FIELD = 16 << 20
"""Larger ones are workspaces, or the cache."""


def save_step(file: Path, step: HeldStep, runs: LayerRuns) -> bool:
    """Whether the file could be written."""
    forward, recorder = step.forward, step.repeater.recorder
    tensors = {f"inputs/{name}": each for name, each in forward.inputs.arguments.items()}
    fields = {f"metadata/{layer}/{name}": each for (layer, name), each in step.fields.items()}
    for (layer, name), captured in recorder.captured_with(forward.graphs).items():
        live = step.fields.get((layer, name))
        if not live or live.view.address != captured.view.address:
            fields[f"captured/{layer}/{name}"] = captured
    large = [name for name, held in fields.items() if held.tensor.nbytes > _LARGEST_FIELD]
    tensors |= {name: held.tensor for name, held in fields.items() if name not in large}
    tensors["truth/output"] = step.truth
    for name, run in (
        ("graph", runs.as_dispatched if forward.graphs else None),
        ("eager", runs.eager),
    ):
        if run:
            layers = zip(runs.names, () if run.layers is None else run.layers, strict=False)
            tensors |= {f"{name}/{layer}": rows for layer, rows in (*layers, ("output", run.rows))}
    notes = {
        "batch": Step(tuple(step.queries)).text,
        "requests": ", ".join(str(query.request) for query in step.queries),
        "mode": recorder.descriptor.cg_mode.name,
        "left out": ", ".join(large),
    }
    plain = {
        name: each.cpu().clone(memory_format=torch.contiguous_format)
        for name, each in tensors.items()
        if isinstance(each, torch.Tensor)
    }
    try:
        write_atomically(file, safetensors.torch.save(plain, notes))
    except BadInput as error:
        step.repeater.channel.notify(f"no dump: {error}")
        return False
    return True

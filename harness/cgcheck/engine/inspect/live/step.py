"""A live worker's latest forward, run again from the same start."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from vllm.sequence import IntermediateTensors

from cgcheck.engine.inspect.live.caches import SavedState
from cgcheck.engine.inspect.live.noise import Nudge
from cgcheck.engine.inspect.model_call import ModelCall
from cgcheck.engine.inspect.model_inputs import ModelInputs
from cgcheck.engine.tensors import row_errors

Rows = dict[str, torch.Tensor]
"""Each output of a forward, with a row for each real token."""


class Start:
    """All that a pass reads and then changes."""

    def __init__(self, state: SavedState, device: torch.device) -> None:
        on_a_gpu = device.type == "cuda"
        self._random = torch.cuda.default_generators[device.index] if on_a_gpu else None
        self._state, self._draws = state, self._random.get_state() if self._random else None

    def restore(self) -> None:
        self._state.restore()
        if self._random and self._draws is not None:  # A state may be rounded at random.
            self._random.set_state(self._draws)


class RepeatedStep:
    def __init__(
        self, runner: Any, descriptor: Any, inputs: ModelInputs, start: Start, sent: Any, real: bool
    ) -> None:
        """`sent` is what goes to the next pipeline stage. A dummy run's batch is not `real`."""
        state = runner.execute_model_state
        self._runner, self.inputs, self._start = runner, inputs, start
        self.batch, self.call = state.input_batch, ModelCall(runner, descriptor, inputs)
        own = (state.hidden_states, state.aux_hidden_states) if runner.is_last_pp_rank else sent
        self._outputs = _by_name(own)
        self._values = {name: output.clone() for name, output in self._outputs.items()}
        self.places: Sequence[int] = range(self.batch.num_tokens if real else 0)
        """The rows that count. With fast prefill, the last layers skip all others."""
        self._index: Any = slice(len(self.places))
        if real and runner.cache_config.kv_sharing_fast_prefill:
            self.places = self._index = self.batch.logits_indices.tolist()
        self.first = self._rows(self._values, self.batch.num_tokens)
        self.may_run_uncompiled = False
        """Only in the server of `diagnose --real`, and if all peers have the memory for it."""
        self._has_run = False

    def run(self, forward: Callable[[], Any], nudge: Nudge | None = None) -> Rows:
        self._has_run = True
        self.inputs.restore()
        self._start.restore()
        with contextlib.ExitStack() as undo:
            if nudge:
                inputs = self._runner.model, self.inputs.tokens, self.inputs.activations
                undo.enter_context(nudge.applied(*inputs))
            return self._rows(_by_name(forward()), self.batch.num_tokens_after_padding)

    @contextlib.contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """The last run is the step's own, so the cache and all buffers end as it had left them."""
        connector = self._runner.kv_connector
        is_on = not getattr(connector, "_disabled", True)
        if is_on:
            connector.set_disabled(True)
        try:
            yield
        finally:
            if self._has_run:
                self.run(self.call.as_dispatched)
                for name, output in self._outputs.items():
                    output.copy_(self._values[name])
            if is_on:  # It may read the cache from another stream.
                torch.accelerator.synchronize()
                connector.set_disabled(False)

    def _rows(self, outputs: dict[str, torch.Tensor], least: int) -> Rows:
        """A sequence-parallel shard has fewer rows, and some of them are padding."""
        whole = ((name, each) for name, each in outputs.items() if len(each) >= least)
        return {name: each[self._index].flatten(1).clone() for name, each in whole}


def errors_of(rows: Rows, truth: Rows) -> torch.Tensor:
    """On the host, each row's largest error in any output."""
    pairs = [(rows[name], truth[name]) for name in rows.keys() & truth.keys()]
    if not pairs:
        raise ValueError("no output has a row for each token")
    return torch.stack([_errors(*pair) for pair in pairs]).amax(0).cpu()


def _errors(rows: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    equal = torch.isclose(rows, truth, rtol=0, atol=0, equal_nan=True).all(-1)
    return row_errors(rows, truth).masked_fill(equal, 0)


def _by_name(result: Any) -> dict[str, torch.Tensor]:
    """The runner puts the inner hidden states of earlier stages first, so these count backwards."""
    if isinstance(result, IntermediateTensors):
        return {name: each for name, each in result.tensors.items() if each.is_floating_point()}
    final, inner = result if isinstance(result, tuple) else (result, None)
    return {f"inner {n}": each for n, each in enumerate(reversed(inner or ()))} | {"final": final}

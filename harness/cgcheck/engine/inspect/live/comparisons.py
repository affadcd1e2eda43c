"""The comparisons that a live step can get. Every branch here is taken on all peers or on none."""

import functools
from collections.abc import Callable
from typing import Any

import numpy
import torch
from vllm import envs

from cgcheck.core.evidence import RowError
from cgcheck.core.live import GRAPH_IN_DOUBT, TOO_NOISY, Comparison, LiveBatch, Truth, Watcher
from cgcheck.core.spec import Mode
from cgcheck.core.step import Role
from cgcheck.engine.inspect.live.caches import Caches
from cgcheck.engine.inspect.live.drafts import RepeatedDrafts
from cgcheck.engine.inspect.live.noise import MOST_NOISE, Noise, Nudge
from cgcheck.engine.inspect.live.noise_sampler import NoiseSampler
from cgcheck.engine.inspect.live.peers import Peers
from cgcheck.engine.inspect.live.samples import Match
from cgcheck.engine.inspect.live.step import RepeatedStep, Rows, errors_of
from cgcheck.engine.tensors import rounding_type

_FOUND = "a fault had been found in such steps"
_OF_A_DRAFTER: tuple[Truth, ...] = ("graph", "draft tokens")
_QUANTIZED = 2**-4
"""One rounding step of fp8."""
_GROWTH, _GROWTH_WITH_TIES = 2, 8
_SHARE_OF_THE_TOLERANCE, _SHARE_OF_THE_ERROR = 0.5, 0.1
"""Later layers can enlarge an error, so an earlier one need only have this much."""
_Locate = Callable[[int], tuple[int, int]]
"""From a row to its request's place in the batch, and its position."""


class Comparisons:
    def __init__(self, runner: Any, watcher: Watcher, peers: Peers, caches: Caches) -> None:
        self._watcher, self._peers, self._caches = watcher, peers, caches
        model = runner.model_config
        self._step = torch.finfo(rounding_type(model.dtype)).eps / 2
        self._quantized = bool(model.quantization) or runner.cache_config.cache_dtype != "auto"
        # Experts and sparse attention choose, and rounding can tip a near tie either way.
        self._chooses = model.is_moe or hasattr(model.hf_text_config, "index_topk")
        self._noise = functools.cache(self._new_noise)
        self._invariant = envs.VLLM_BATCH_INVARIANT and runner.device.type != "cpu"
        self.reruns_diverge = False
        """A forward may advance some state that is not saved, and reruns would then do harm."""

    def without_the_graph(self, batch: LiveBatch, step: RepeatedStep) -> Rows:
        """Gives the eager rows."""
        eager, noise = step.run(step.call.direct), self._noise("graph", batch.dispatched)
        if not self._has_failed(batch, noise):
            errors = errors_of(step.first, eager)
            allowed = noise.allowed(errors, NoiseSampler(step, eager, self._peers))
            allowed = torch.zeros_like(allowed) if self._invariant else allowed
            layer = self._first_wrong_layer(step, errors, allowed) if noise.exceeded else ""
            self._tell(batch, noise, "graph", errors, allowed, _locator(step), layer=layer)
            self.reruns_diverge |= noise.typical > MOST_NOISE
        return eager

    def without_the_compiler(self, batch: LiveBatch, step: RepeatedStep, eager: Rows) -> None:
        if not self._has_failed(batch, noise := self._noise("compiler")):
            errors = errors_of(eager, truth := step.run(plain := step.call.uncompiled))
            allowed = noise.allowed(errors, lambda nudge: errors_of(step.run(plain, nudge), truth))
            self._tell(batch, noise, "compiler", errors, allowed, _locator(step))

    def with_requests_alone(
        self, batch: LiveBatch, step: RepeatedStep, eager: Rows, matches: list[Match]
    ) -> None:
        """`step` has them alone. What is wrong is told of the earliest step that had it."""
        if self._has_failed(batch, noise := self._noise("solo")):
            return
        rows, errors = [match.row for match in matches], torch.zeros(0)
        if matches:
            kept = torch.stack([match.batched.values for match in matches])
            errors = errors_of({"final": kept}, {"final": eager["final"][rows].cpu()})
        sample, on_context = NoiseSampler(step, eager, self._peers), [m.on_context for m in matches]
        allowed = noise.allowed(errors, lambda nudge: sample(nudge)[rows], on_context)
        if self._invariant:  # A decode may take other kernels than a prefill.
            allowed[[n for n, match in enumerate(matches) if match.in_first_chunks]] = 0
        if matches:
            wrong = (errors > allowed).nonzero().flatten().tolist() or [_closest(errors, allowed)]
            first = matches[wrong[0]].batched
            earliest = first.batch._replace(before=first.before)
            own = torch.tensor([match.batched.batch is first.batch for match in matches])
            places = [(match.batched.request, match.batched.position) for match in matches]
            self._tell(earliest, noise, "solo", errors * own, allowed, places.__getitem__)

    def without_the_drafter_s_graphs(
        self, batch: LiveBatch, drafts: RepeatedDrafts, roles: list[Role]
    ) -> None:
        """`roles` has that of each draft's pass."""
        noises = {truth: self._noise(truth, role=roles[0]) for truth in _OF_A_DRAFTER}
        if any(self._has_failed(batch, noise) for noise in noises.values()):
            return
        gaps = drafts.gaps()
        (by_logits,) = self._peers.any(drafts.was_sampled)
        truth: Truth = "graph" if by_logits else "draft tokens"
        gaps = gaps if by_logits else drafts.other_tokens()
        judged = (~gaps.isnan()).nonzero().flatten()
        errors, rounding = gaps[judged], drafts.rounding[judged]

        def sample(nudge: Nudge) -> torch.Tensor:
            if by_logits:
                return (drafts.gaps(nudge)[judged] - errors).abs().nan_to_num(0) + rounding
            return drafts.tipped_over(nudge)[judged].clamp(min=self._step)

        def locate(row: int) -> tuple[int, int]:
            return divmod(int(judged[row]), len(roles))

        allowed = noises[truth].allowed(errors, sample)
        if len(errors):
            _, draft = locate(_closest(errors, allowed))
            self._tell(batch, noises[truth], truth, errors, allowed, locate, roles[draft])

    def _new_noise(self, truth: Truth, mode: Mode = "eager", role: Role = "target") -> Noise:
        """Only a rerun is sure to quantize the same numbers at the same places."""
        if truth == "draft tokens":  # A flip shows no size, so every near tie has to tip over.
            return Noise(self._peers, 2 * self._step, _GROWTH_WITH_TIES)
        if self._quantized and truth != "graph":
            return Noise(self._peers, _QUANTIZED, _GROWTH)
        return Noise(self._peers, self._step, _GROWTH_WITH_TIES if self._chooses else _GROWTH)

    def _has_failed(self, batch: LiveBatch, noise: Noise) -> bool:
        """There is then no more to learn, and each further failure would take all the nudges."""
        if noise.exceeded:
            self._watcher.skipped(batch, TOO_NOISY if noise.is_useless else _FOUND)
        return noise.exceeded

    def _first_wrong_layer(
        self, step: RepeatedStep, errors: torch.Tensor, allowed: torch.Tensor
    ) -> str:
        row, written, results = _closest(errors, allowed) if len(errors) else None, [], []
        for forward in (step.call.direct, step.call.as_dispatched):
            results.append(step.run(forward))
            if row is not None:
                written.append(self._caches.written(step.places[row], _locator(step)(row)[0]))
        # An eager forward can repair what a graph reads, and the caches then show nothing.
        if row is None or errors_of(results[1], results[0])[row] <= allowed[row]:
            return ""
        shares = (
            _SHARE_OF_THE_TOLERANCE * allowed[row],
            _SHARE_OF_THE_ERROR * errors[row].clamp(max=1),
        )
        return self._caches.first_wrong_layer(written[1], written[0], float(max(shares)))

    def _tell(
        self,
        batch: LiveBatch,
        noise: Noise,
        truth: Truth,
        errors: torch.Tensor,
        allowed: torch.Tensor,
        locate: _Locate,
        role: Role = "target",
        layer: str = "",
    ) -> None:
        if not len(errors):  # A dummy run.
            return
        if noise.is_useless and errors.any():
            of_the_graph = (truth, role) == ("graph", "target")
            self._watcher.skipped(batch, GRAPH_IN_DOUBT if of_the_graph else TOO_NOISY)
            return
        worst, wrong = RowError(0, 0, 0), (errors > allowed).nonzero().flatten().tolist()
        if errors[row := _closest(errors, allowed)]:
            worst = RowError(*locate(row), float(errors[row]))
        requests = tuple(sorted({locate(each)[0] for each in wrong}))
        self._watcher.rerun(
            batch, Comparison(truth, role, worst, float(allowed[row]), requests, layer)
        )


def _closest(errors: torch.Tensor, allowed: torch.Tensor) -> int:
    return int((errors / allowed).nan_to_num(0).argmax())


def _locator(step: RepeatedStep) -> _Locate:
    def locate(row: int) -> tuple[int, int]:
        place, starts = step.places[row], step.batch.query_start_loc_np[1 : step.batch.num_reqs]
        return int(numpy.searchsorted(starts, place, "right")), int(step.inputs.kept[1][place])

    return locate

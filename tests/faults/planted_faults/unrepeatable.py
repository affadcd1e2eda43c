"""Kernels whose bits vary from run to run."""

from .catalogue import patch
from .tools import (
    after,
    after_triton_launch,
    model_runner,
)


@patch
def kernel_that_does_not_repeat():
    """As with atomics: the last bits differ from run to run."""
    runs = []

    def jitter(arguments):
        if not runs:
            runs.append(arguments["out"].new_zeros(1))
        arguments["out"].mul_(1 + runs[0].add_(1).sin() * 1e-5)

    after_triton_launch(jitter)


def other_bits_in_runs(chosen):
    """As with atomics that seldom land in another order. Runs count from each step."""
    import torch

    runs, table = torch.zeros(1, dtype=torch.int64), torch.zeros(1000)
    for run in chosen:
        table[2 * run : 2 * run + 2] = 1e-5  # One for each layer.

    def jitter(arguments):
        arguments["out"].mul_(1 + table.index_select(0, runs))
        runs.add_(1)

    after_triton_launch(jitter)
    after(model_runner().GPUModelRunner, "add_requests", lambda *_: runs.zero_())


@patch
def rare_bits_in_the_step_itself():
    other_bits_in_runs([0])


@patch
def rare_bits_in_two_poisoned_reruns():
    other_bits_in_runs([1, 3])


@patch
def silent_rerun_raises():
    """Interpreted programs are not counted here, as a GPU has none."""
    from triton.runtime.interpreter import InterpreterBuilder

    from cgcheck.engine.inspect.forward import Forward
    from cgcheck.process.channel import Channel

    InterpreterBuilder.set_grid_idx = InterpreterBuilder.set_grid_idx.__wrapped__
    seen = [Channel.progress]

    def look(*_):
        if Channel.progress == seen[-1]:
            raise RuntimeError("a rerun showed no progress")
        seen.append(Channel.progress)

    after(Forward, "eager", look)
    kernel_that_does_not_repeat()


@patch
def small_leak_beside_a_request_that_does_not_repeat():
    """The first request's bits vary. The last real row takes a trace of the padding row's."""
    runs = []

    def disturb(arguments):
        out = arguments["out"]
        if not runs:
            runs.append(out.new_zeros(1))
        if len(out) == 4 and arguments["max_seqlen_q"] == 1:
            out[0].mul_(1 + runs[0].add_(1).sin() * 1e-5)
            out[2].add_(arguments["q"][3].nan_to_num(0, 0, 0).tanh() * 1e-5)

    after_triton_launch(disturb)

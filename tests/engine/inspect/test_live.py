"""The tolerances and the sampled requests of a live worker."""

from types import SimpleNamespace

import pytest
import torch

from cgcheck.engine.inspect.live.noise import Noise, Nudge
from cgcheck.engine.inspect.live.samples import Samples
from cgcheck.engine.tensors import row_errors

ALONE = SimpleNamespace(any=lambda *flags: list(map(bool, flags)))


def judged(errors, moved, growth=2, on_context=False):
    """`moved` gives what a nudge does to each row."""
    noise, nudges = Noise(ALONE, 1, growth), []

    def sample(nudge):
        nudges.append(nudge)
        return torch.tensor(moved(nudge))

    errors = torch.tensor(errors)
    return (errors > noise.allowed(errors, sample, on_context)).tolist(), len(nudges), noise


def test_equal_bits_take_no_nudge_and_rounding_takes_one():
    assert judged([0.0, 0.0], lambda _: [0.01, 0.01])[:2] == ([False, False], 0)
    assert judged([0.02, 0.0], lambda _: [0.01, 0.01])[:2] == ([False, False], 1)


def test_a_sensitive_row_widens_no_other_row_s_tolerance():
    wrong, _, noise = judged([0.4, 0.4, 0.01], lambda _: [0.2, 0.02, 0.02])
    assert wrong == [False, True, False] and noise.exceeded


@pytest.mark.parametrize(("growth", "wrong"), [(8, False), (2, True)])
def test_only_a_model_that_chooses_gets_nudges_that_tip_a_near_tie(growth, wrong):
    flips = judged([0.3, 0.01, 0.01], lambda n: [0.3 if n.size > 2 else 0.01, 0.01, 0.01], growth)
    assert flips[0][0] == wrong


def test_a_row_on_another_context_gets_the_noise_of_the_most_sensitive_one():
    moved = [0.1, 0.01, 0.01, 0.01]
    wrong, *_ = judged([0.0, 0.2, 0.2, 0.5], lambda _: moved, on_context=[False, False, True, True])
    assert wrong == [False, True, False, True]


@pytest.mark.parametrize("moved", [0.0, 0.9, 1e9])
def test_noise_that_is_none_or_as_large_as_garbage_is_useless(moved):
    assert judged([1.0], lambda _: [moved])[2].is_useless


def test_a_nudge_changes_the_step_s_embeddings_alone_and_is_undone_after_an_exception():
    model, given = torch.nn.Sequential(torch.nn.Embedding(4, 64)), torch.ones(2, 8)
    before = model[0].weight.detach().clone()
    with (
        pytest.raises(KeyError),
        Nudge(0.01, 0).applied(model, torch.tensor([2, 2, -1, 9]), [given]),
    ):
        assert (model[0].weight != before).any(-1).tolist() == [False, False, True, False]
        assert 0 < (given - 1).abs().max() <= 0.01
        raise KeyError
    assert torch.equal(model[0].weight, before) and (given == 1).all()


class Sink(torch.nn.Module):
    """Its first token takes on an activation that swallows the embedding, and loses it again."""

    def __init__(self):
        super().__init__()
        self.embedding, self.stream = torch.nn.Embedding(8, 64), torch.nn.Identity()
        self.register_buffer("massive", torch.zeros(8, 64))
        self.massive[0, :4] = 2048

    def forward(self, tokens, fused=False):
        rows = self.embedding(tokens)
        if fused:
            return rows.float()
        return (self.stream(rows + self.massive) - self.massive).float()


@pytest.mark.parametrize("inside", [True, False])
def test_rounding_that_no_change_of_the_embeddings_reaches_is_noise_too(inside):
    torch.manual_seed(0)
    model, tokens = Sink().bfloat16().requires_grad_(False), torch.arange(8)
    truth, fused = model(tokens), model(tokens, fused=True)
    fused[5] *= 1.2

    def sample(nudge):
        with nudge._replace(inside=nudge.inside and inside).applied(model, tokens, []):
            return row_errors(model(tokens), truth)

    errors = row_errors(fused, truth)
    wrong = errors > Noise(ALONE, 2**-8, 2).allowed(errors, sample)
    assert wrong.nonzero().flatten().tolist() == ([5] if inside else [0, 5])
    assert torch.equal(model(tokens), truth)


def follow(samples, name, start, tokens, prompting=True, prompt=0, misplaced=0):
    """Beside a request that is not sampled. A row's value is its token."""
    ids, positions = torch.tensor([9, *tokens]), torch.arange(start - 1, start + len(tokens))
    step = SimpleNamespace(
        batch=SimpleNamespace(
            req_ids=["other", f"cmpl-cgcheck-{name}-7-0"],
            query_start_loc=torch.tensor([0, 1, len(ids)]),
            num_computed_tokens_np=[0, start],
        ),
        inputs=SimpleNamespace(kept=(ids, positions + misplaced)),
        first={"final": ids[:, None]},
        places=range(len(ids)),
    )
    batch = SimpleNamespace(prompting=[False, prompting], prompt_lengths=[0, prompt])
    matches = samples.follow(batch, step)
    return [(match.batched.position, int(match.batched.values)) for match in matches]


def test_rows_behind_a_rejected_draft_are_not_compared():
    samples = Samples()
    follow(samples, "batched", 0, [1, 2])
    follow(samples, "batched", 2, [3, 99, 5, 6])
    follow(samples, "batched", 3, [4])
    assert follow(samples, "alone", 0, [1, 2, 3, 4, 5, 6]) == [(0, 1), (1, 2), (2, 3), (3, 4)]


def test_a_chunk_that_the_gpu_takes_from_the_wrong_place_is_compared_where_it_belongs():
    samples = Samples()
    follow(samples, "batched", 0, [1, 2], prompt=4)
    follow(samples, "batched", 2, [1, 2], prompt=4, misplaced=-2)
    assert follow(samples, "alone", 0, [1, 2, 3, 4], prompt=4)[2:] == [(2, 1), (3, 2)]


def test_rows_are_compared_from_a_cached_prefix_up_to_the_first_other_token():
    samples = Samples()
    follow(samples, "batched", 2, [3, 4, 5, 6])
    assert follow(samples, "alone", 0, [1, 2, 3, 99, 5]) == [(2, 3)]
    assert follow(samples, "alone", 5, [6]) == []


@pytest.mark.parametrize(
    ("prompting", "rows"), [(True, [(0, 1), (1, 99), (2, 3)]), (False, [(0, 1)])]
)
def test_a_token_that_the_server_kept_and_did_not_answer_with_is_compared(prompting, rows):
    samples = Samples()
    follow(samples, "batched", 0, [1, 99])
    follow(samples, "batched", 2, [3])
    assert follow(samples, "alone", 0, [1, 2, 3], prompting) == rows

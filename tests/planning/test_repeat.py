"""The command that a case prints selects that case, and no other."""

import argparse
import functools
import shlex
from pathlib import Path

import pytest
import tomli_w
from hypothesis import example, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from cgcheck.core.errors import BadInput
from cgcheck.core.survey import AcceptedSetup, Backend, Environment, Survey
from cgcheck.core.text import command
from cgcheck.core.user_model import Models, ShrunkModel
from cgcheck.planning import host
from cgcheck.planning.arguments import add_run_options
from cgcheck.planning.cases import selecting_options
from cgcheck.planning.host import Host, assigned_entries, host_matrix
from cgcheck.planning.options import read_options
from cgcheck.planning.plan import make_plan
from cgcheck.results.known_files import with_known_bugs

LONG = "decode of thirteen tokens beside a second request which was preempted and comes back"
WORDS = st.lists(
    st.text("abİßé-+/,'\" $\N{COMBINING DIAERESIS}", min_size=1, max_size=9), max_size=19
)

MODEL = ShrunkModel({"a": 1}, (), "float32", None, 1, 1, True, (), False, False, (), "ALWAYS", "")


def plan_of(*arguments):
    """On a machine whose one backend takes every setup."""
    add_run_options((parser := argparse.ArgumentParser()).add_argument)
    given = parser.parse_args(arguments)
    options = with_known_bugs(read_options(given, False), given)
    models = Models({options.model.name: MODEL} if options.model else {})
    entries = assigned_entries(options, host_matrix(options, (), models))
    offers = tuple(AcceptedSetup(entry.setup.name, "ALWAYS", True) for entry in entries)
    survey = Survey(Environment("emulated", "0.35.0"), (Backend("TRITON_ATTN", offers),))
    return make_plan(options, Host("", (), survey, models))


@functools.cache
def whole(*arguments):
    return plan_of(*arguments)


def assert_repeats(plan, case):
    options = *selecting_options(case, plan.options.model is not None), *plan.repeat_options
    again = plan_of(*shlex.split(command(options))[2:])
    assert [(c.engine, c.scenario.steps) for c in again.cases] == [
        (case.engine, case.scenario.steps)
    ]
    assert again.options.known == plan.options.known


@settings(max_examples=40, deadline=None)
@given(st.sampled_from([(), ("--profile=nightly",), ("--engine-arg=max_num_seqs=4",)]), st.data())
def test_of_the_matrix(arguments, data):
    plan = whole(*arguments)
    assert_repeats(plan, data.draw(st.sampled_from([c for c in plan.cases if not c.unsupported])))


@settings(max_examples=40, deadline=None)
@example(words=[LONG], own_engine=True)
@given(words=WORDS, own_engine=st.booleans())
def test_of_a_file_whatever_its_names(tmp_path_factory, words, own_engine):
    folder = tmp_path_factory.mktemp("it's")
    table = {"name": " ".join(words).strip() or "a", "steps": ["q1s13"]}
    table |= {"engine": {"max_num_seqs": 4}} if own_engine else {}
    (folder / "a b.toml").write_text(tomli_w.dumps({"scenario": [table]}))
    (folder / "none.toml").touch()
    plan = plan_of(f"--scenarios={folder / 'a b.toml'}", f"--known-failures={folder / 'none.toml'}")
    assert_repeats(plan, plan.cases[-1])


def test_of_a_model_whose_setups_add_to_one_name(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    plan = plan_of(f"--model={tmp_path}", "--batch=q1s5_q3")
    assert len({case.engine.setup.name for case in plan.cases}) > 1
    for case in plan.cases:
        assert_repeats(plan, case)


def test_a_file_adds_to_the_built_in_records_and_an_option_turns_those_off(tmp_path):
    entry = '[[known]]\nfindings = ["hang: *"]\nreason = "Mine."\nvllm = ">=0"'
    (tmp_path / "mine.toml").write_text(entry)
    mine, off = f"--known-failures={tmp_path / 'mine.toml'}", "--no-known-failures"
    records, both, own, none = (plan_of(*given) for given in ([], [mine], [mine, off], [off]))
    assert records.options.known and not none.options.known
    assert both.options.known == (*own.options.known, *records.options.known)
    assert off in own.repeat_options and off not in both.repeat_options


def test_a_setup_that_vllm_is_too_old_for_is_refused_also_when_asked_for_alone(
    monkeypatch,
):
    offer = AcceptedSetup("tp2", "ALWAYS", True)
    old = Survey(Environment("emulated"), (Backend("TRITON_ATTN", (offer,)),), absent={"tp2": "x"})
    plan = plan_of("--profile=nightly", "--backend=TRITON_ATTN", "--engine=tp2")
    monkeypatch.setattr(host, "ask", lambda *_: old)
    entries = tuple(entry for entry in plan.matrix.entries if entry.setup.name == "tp2")
    assert entries and not host._narrow_survey(plan.options, Path(), (), entries)
    without = replace(
        plan.host.survey,
        absent=old.absent,
        backends=(Backend("TRITON_ATTN", (replace(offer, setup="llama"),)),),
    )
    with pytest.raises(BadInput, match="the setup tp2 is left out here, since x"):
        make_plan(plan.options, replace(plan.host, survey=without))

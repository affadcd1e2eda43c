import shlex

import pytest
from hypothesis import strategies as st

from cgcheck.core import secrets
from cgcheck.core.errors import BadInput
from cgcheck.core.secrets import revealed
from cgcheck.diagnose.forms import read_line
from tests.seeded import given


def changed(text, **changes):
    line = read_line(shlex.split(f"vllm serve m {text}"))
    return line.with_changes(changes).removeprefix("vllm serve m ")


def test_variables_and_a_path_are_read():
    line = read_line(["--", "env", "VLLM_A=1 2", "/opt/bin/vllm", "serve", "m", "-tp", "2"])
    assert (line.variables, line.arguments) == ({"VLLM_A": "1 2"}, ("m", "-tp", "2"))
    assert line.with_changes({}) == "env VLLM_A='1 2' /opt/bin/vllm serve m -tp 2"


@pytest.mark.parametrize("words", [[], ["--"], ["vllm"], ["vllm", "chat"], ["vllm serve 'm"]])
def test_anything_else_is_refused(words):
    with pytest.raises(BadInput, match="serve"):
        read_line(words)


@pytest.mark.parametrize(
    "old",
    [
        "--compilation-config '{\"mode\": 0}'",
        "--compilation_config='{\"mode\": 0}'",
        "-cc.mode=0 -cc.level -1",
        "--compilation-config.mode 0",
    ],
)
def test_a_change_takes_the_place_of_every_spelling(old):
    new = changed(f"--port 1 {old} --host h", compilation_config={"mode": 3})
    assert new == "--port 1 --host h --compilation-config '{\"mode\":3}'"


def test_a_switch_is_set_and_an_argument_taken_away():
    old = "--no-enforce-eager --speculative-config {} --speculative-configs 1"
    new = changed(old, enforce_eager=True, speculative_config=None)
    assert new == "--speculative-configs 1 --enforce-eager"


@given(st.lists(st.text(st.characters(categories=("L", "N", "P", "S"))), max_size=5))
def test_a_printed_line_is_read_back_as_it_was(arguments):
    secrets._values.clear()
    line = read_line([shlex.join(["vllm", "serve", *arguments])])
    assert revealed(line.arguments) == tuple(arguments)
    assert read_line([line.with_changes({})]) == line

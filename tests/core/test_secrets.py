"""Secrets in options, command lines and free text."""

import json
import shlex
import subprocess

import pytest
from hypothesis import strategies as st

from cgcheck.core import secrets
from cgcheck.core.secrets import hidden, hidden_words, masked, revealed, shell_word
from cgcheck.diagnose.forms import read_line
from cgcheck.planning.engine_args import read_engine_args
from tests.seeded import given

MARK = "M4RK"
_LETTERS = "abcXYZ019"
IN_A_URL = st.text(_LETTERS + "@%!$.-_~:", max_size=30).map(lambda text: f"p{text}{MARK}")
ANY = st.text(_LETTERS + "@%!$=,;& '\"\\{}é", max_size=30).map(lambda text: f"p{text}{MARK}")
NAMES = st.sampled_from(["hf_token", "api_key", "password", "clientSecret", "AWS_ACCESS_KEY_ID"])


@pytest.fixture(autouse=True)
def forgotten(monkeypatch):
    monkeypatch.setattr(secrets, "_values", {})


@st.composite
def lines(draw):
    secret, url = draw(ANY), f"redis://user:{draw(IN_A_URL)}@store.invalid:1/x"
    table = json.dumps({"a": [{draw(NAMES): secret}], "store": url})
    flags = [
        ["--hf-token", secret],
        [f"--hf_token={secret}"],
        ["--hf-tok", secret],
        ["--api-key", draw(ANY), secret],
        ["--additional-config", table],
        [f"--additional-config={table}"],
        [f"--additional-config.{draw(NAMES)}", secret],
        ["--otlp-traces-endpoint", url],
    ]
    chosen = draw(st.lists(st.sampled_from(flags), min_size=1, max_size=3))
    variables = [f"HF_TOKEN={secret}", f"HTTPS_PROXY={url}"]
    return [*variables, "vllm", "serve", "m", *(word for flag in chosen for word in flag)]


@given(lines(), st.booleans())
def test_a_line_is_printed_without_its_secrets_and_vllm_gets_them(words, in_quotes):
    secrets._values.clear()
    line = read_line([shlex.join(words)] if in_quotes else words)
    assert MARK not in line.with_changes({}) + repr(line)
    assert revealed(line.arguments) == tuple(words[4:])
    assert revealed(dict(line.variables)) == dict(word.split("=", 1) for word in words[:2])


@given(NAMES, ANY, IN_A_URL)
def test_engine_arguments_repeat_without_their_secrets(name, secret, password):
    secrets._values.clear()
    table = {name: secret, "store": f"https://user:{password}@store.invalid/x?sig={MARK}&n=1"}
    given = [f"hf_token={json.dumps(secret)}", f"additional_config={json.dumps(table)}"]
    engine = read_engine_args(given)
    assert MARK not in repr([engine, hidden(given)])
    assert read_engine_args(hidden(given)) == engine
    assert revealed(engine.options) == {"hf_token": secret, "additional_config": table}


@given(ANY, st.sampled_from([str, repr, json.dumps, lambda secret: f"{(secret * 9)[:15]}..."]))
def test_a_known_secret_is_masked_however_a_log_spells_it(secret, spelt):
    secrets._values.clear()
    hidden(secret := MARK + secret + "-long-enough", "hf_token")
    assert MARK not in masked(f"vLLM got {spelt(secret)} here")


@pytest.mark.parametrize(
    "text",
    [
        "non-default args: {'api_key': ['M4RK', 'M4RK'], 'hf_token': 'M4RK'}",
        'config=\'{\\"password\\": \\"M4RK\\"}\'',
        "unrecognized arguments: --api-key M4RK",
        "Authorization: Bearer M4RK",
        "GET https://host.invalid/a?X-Amz-Signature=M4RK&b=1",
        "cannot reach https://user:M4RK@M4RK@host.invalid:8/a",
        'line 3: hf_token = "M4RK',
        f"hf_M4RK{'a' * 30} is invalid",
    ],
)
def test_an_unknown_secret_is_masked_by_its_name_or_its_form(text):
    assert MARK not in masked(text)


def test_the_environment_s_secrets_are_masked_too(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "one-M4RK")
    monkeypatch.setenv("HTTPS_PROXY", "http://user:two-M4RK@proxy.invalid")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    assert masked("one-M4RK two-M4RK false") == "*** *** false"


@pytest.mark.parametrize(
    "value",
    [
        "request 0, token 103 is off; wrong first token: garbage",
        "max_num_batched_tokens=64 key=k num_keys: 4 pad_token='<pad>' hf_token=None",
        "see http://localhost:8000/a@b and git@host.invalid:a/b",
        {"image_token": "image", "my_token": 151643, "hf_token": True, "keys_to_ignore": ["a"]},
    ],
)
def test_other_text_stays_as_it_is(value):
    assert hidden(value) == value and masked(str(value)) == str(value)


def test_a_shell_fills_a_printed_line_in_and_stops_without_the_variable():
    _, word = hidden_words(["--store", "https://me:M4RK@a b"])
    command = ["sh", "-c", f"printf %s {shell_word(word)}"]
    filled = subprocess.run(command, env=secrets.secret_variables(), capture_output=True)
    assert filled.stdout == b"https://me:M4RK@a b"
    assert subprocess.run(command, env={}, capture_output=True).returncode


def test_a_placeholder_reads_no_other_variable(monkeypatch):
    monkeypatch.setenv("CGCHECK_SECRET_A", "a")
    assert revealed("${CGCHECK_SECRET_A} ${CGCHECK_SECRET_B} ${PATH}") == (
        "a ${CGCHECK_SECRET_B} ${PATH}"
    )

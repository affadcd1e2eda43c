"""Serve lines as people keep them."""

import shlex
import subprocess

import pytest
import yaml
from hypothesis import strategies as st

from cgcheck.core.errors import BadInput
from cgcheck.core.secrets import revealed
from cgcheck.diagnose.forms import read_line
from cgcheck.diagnose.forms.words import words_of
from tests.seeded import given

SCRIPT = """\
#!/bin/bash
set -euo pipefail
source .venv/bin/activate
# vllm serve old
export VLLM_A=1 HF_TOKEN=s3cret-one
MODEL="${MY_MODEL:-m}"
ARGS=(--max-num-seqs 4)  # more below
ARGS+=(--api-key s3cret-two)
echo vllm serve "$MODEL"
cd /tmp && nohup vllm serve "$MODEL" \\
  "${ARGS[@]}" "$@" 2>&1 | tee -a log &
wait
"""
DOCKER = (
    "sudo docker run -it --rm --gpus all -dp 80:8000 --ipc=host -e VLLM_A=1 -eHF_TOKEN=s3cret-one"
    " -e LD_LIBRARY_PATH=lib -e VLLM_CACHE_ROOT=/cache"
)
FLAGS = "m --max-num-seqs 4 --api-key s3cret-two"
COMPOSE = """\
x-common: &common
  environment: {VLLM_A: 1, HF_TOKEN: s3cret-one}
services:
  db: {image: postgres, command: [postgres, -c, a=1]}
  router: {image: lmcache/vllm-router, command: --port 1}
  llm:
    <<: *common
    image: vllm/vllm-openai:v0.36.0
    healthcheck: {test: [CMD, "true"]}
    command: %s
"""
POD = """\
kind: Secret
stringData: {token: s3cret-three}
---
kind: Deployment
spec:
  template:
    spec:
      containers:
      - name: vllm
        image: vllm/vllm-openai
        livenessProbe: {exec: {command: [vllm, serve, other]}}
        env:
        - {name: VLLM_A, value: "1"}
        - {name: HF_TOKEN, value: s3cret-one}
        %s
"""
PYTHON = """\
import os
from vllm import LLM
os.environ["VLLM_A"] = "1"
os.environ.setdefault("HF_TOKEN", "s3cret-one")
MODEL = "m"
options = dict(max_num_seqs=4)
def main():
    llm = LLM(MODEL, **options, api_key="s3cret-two", disable_log_stats=False)
"""
VARIABLES = "VLLM_A=1 HF_TOKEN=s3cret-one"
FORMS = {
    "module": f"{VARIABLES} python3 -m vllm.entrypoints.openai.api_server {FLAGS}",
    "redirected": f"{VARIABLES} vllm serve m >log --max-num-seqs 4 2>&1 --api-key s3cret-two &",
    "script": SCRIPT,
    "docker": f"{DOCKER} vllm/vllm-openai:latest {FLAGS}",
    "docker with a program": f"{DOCKER} nvcr.io/mine vllm serve {FLAGS}",
    "docker with an entrypoint": f"{DOCKER} --entrypoint vllm mine serve {FLAGS}",
    "docker with a shell": f"{DOCKER} --entrypoint=bash mine -lc 'true; vllm serve {FLAGS}'",
    "compose": COMPOSE % ">\n      ${MY_MODEL:-m} --max-num-seqs 4\n      --api-key s3cret-two",
    "compose with a list": COMPOSE % FLAGS.split(),
    "pod": POD % f"args: {FLAGS.split()}",
    "pod with a program": POD % f"command: {['vllm', 'serve', *FLAGS.split()]}",
    "pod with a shell": POD % f"command: [/bin/sh, -c]\n        args: [vllm serve {FLAGS}]",
    "python": PYTHON,
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_line(form):
    line = read_line([FORMS[form]])
    assert revealed(line.arguments) == tuple(FLAGS.split())
    assert revealed(dict(line.variables)) == {"VLLM_A": "1", "HF_TOKEN": "s3cret-one"}
    assert line.offline == (form == "python")
    assert bool(line.gaps) == form.startswith(("docker", "compose", "pod"))


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_printed_with_its_change_and_without_its_secrets(form):
    line, change = (
        read_line([FORMS[form]]),
        {"max_num_seqs": None, "speculative_config": {"a": "$"}},
    )
    text = line.with_changes(change)
    assert "s3cret" not in text + repr(line)
    if form.startswith(("compose", "pod")):
        name = {"name": "vllm"} if form.startswith("pod") else {}
        text = yaml.safe_dump({"image": "vllm"} | name | yaml.safe_load(text))
    assert read_line([text]).arguments == line.local_arguments(change)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", ["script", "compose", "pod", "python"])
def test_a_file_as_windows_saves_it_is_read(form, encoding, tmp_path):
    (tmp_path / "file").write_text(FORMS[form], encoding, newline="\r\n")
    assert read_line(["file"]) == read_line([FORMS[form]])


def test_a_script_keeps_its_variables_its_lines_and_its_pipe():
    script = 'export A=1\nM=m\nvllm serve "$M" \\ \n -tp 2 --port 1 2>&1 | tee log &\nwait'
    assert read_line([script]).with_changes({"enforce_eager": True}) == (
        'export A=1\nM=m\nvllm serve "$M" -tp 2 \\\n  --port 1 \\\n'
        "  --enforce-eager 2>&1 | tee log &"
    )


def test_a_file_that_the_shell_has_split_is_put_together():
    text = """vllm serve m \\\n  -cc '{"mode": 0}' \\\n  -tp 2 > log"""
    assert read_line(text.split()).arguments == ("m", "-cc", '{"mode": 0}', "-tp", "2")


def test_nothing_is_run(tmp_path):
    line = read_line(["touch a; export VLLM_A=$(touch b) B=`touch c`; vllm serve m > d | touch e"])
    assert not list(tmp_path.iterdir()) and not line.variables
    assert [gap.flag for gap in line.gaps] == ["VLLM_A"]
    read_line(["import os\nos.mkdir('f')\nLLM('m')"])
    assert not list(tmp_path.iterdir())


def test_a_container_s_paths_are_read_here_and_printed_as_it_has_them(tmp_path):
    (tmp_path / "vars").write_text("# the cache\nHF_HOME=/models/hub\n")
    command = "docker run --env-file vars -v ./own:/models --mount src=/a,dst=/b vllm"
    line = read_line([f"export VLLM_OUTSIDE=1; {command} /models/m --x=/b/y --z /models2"])
    assert line.local_arguments({}) == (f"{tmp_path}/own/m", "--x=/a/y", "--z", "/models2")
    assert line.variables == {"HF_HOME": f"{tmp_path}/own/hub"}
    assert line.with_changes({"x": "/a/z"}).endswith("vllm /models/m --z /models2 --x /b/z")


def test_compose_reads_the_files_beside_it(tmp_path):
    (folder := tmp_path / "deploy").mkdir()
    (folder / ".env").write_text("NAME=m\n")
    (folder / "more").write_text("VLLM_A=1\n")
    service = "image: vllm\nenv_file: more\nvolumes: [./w:/w:ro]\ncommand: [/w/$NAME, $$X]"
    (folder / "compose.yaml").write_text(service)
    line = read_line(["deploy/compose.yaml"])
    assert (line.local_arguments({}), line.variables) == ((f"{folder}/w/m", "$X"), {"VLLM_A": "1"})


def test_a_pod_s_references_are_filled_in_or_named():
    env = [{"name": "M", "value": "m"}, {"name": "VLLM_B", "valueFrom": {}}]
    line = read_line([yaml.safe_dump({"image": "vllm", "env": env, "args": ["$(M)", "-tp", 2]})])
    assert line.arguments == ("m", "-tp", "2") and line.gaps[-1].flag == "VLLM_B"


def test_keyword_arguments_become_flags():
    text = """model="m", dtype=torch.float16, enable_prefix_caching=False, max_model_len=8 * 1024,
        cudagraph_capture_sizes=[1, 2], quantization=None,
        compilation_config=CompilationConfig(cudagraph_mode=CUDAGraphMode.FULL)"""
    assert shlex.join(read_line([text]).arguments) == (
        "m --dtype float16 --no-enable-prefix-caching --max-model-len 8192 "
        """--cudagraph-capture-sizes 1 2 --compilation-config '{"cudagraph_mode":"FULL"}'"""
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("vllm serve a &\nvllm serve b", r"2 different commands .*\(line 1, line 2\)"),
        ("vllm serve $NO_SUCH_MODEL", r"line 1 needs \$NO_SUCH_MODEL, which is not set"),
        ("vllm serve m -tp $(nproc)", "the output of a command"),
        ("A=1\nif true; then A=2; fi\nvllm serve m -tp $A", "under a condition"),
        ("for n in 1 2; do vllm serve m -tp $n; done", "a loop"),
        ("vllm serve m\n  --enforce-eager", "line 2 .* backslash"),
        ("A=aa\n" + "A=$A$A\n" * 40, "grows beyond"),
        ("docker run --rm -e A=1", "no image"),
        ("docker run --env-file nowhere vllm m", "nowhere: cannot be read"),
        ("services:\n a:\n  image: vllm\n  command: a\n b: {image: vllm, command: b}", r"\(a, b\)"),
        ("image: vllm\ncommand: [m\n", "not valid YAML in line 3"),
        ("image: vllm\ncommand: [m, -cc, {mode: 0}]", "put it in quotes"),
        ("image: vllm\nargs: m", "must be lists"),
        ("image: vllm\ncommand: $NO_SUCH_MODEL", "which is not set"),
        ("LLM(model=args.model)", "`model` in line 1 needs `model`"),
        ("m = 'a'\nm = 'b'\nLLM(m)", "needs `m`"),
        ("o = {}\no['dtype'] = 'half'\nLLM('m', **o)", "needs `o`"),
        ("LLM(dtype='half')", "names no model"),
        ("llm = LLM(model='m'", "not valid Python"),
        ("a = a\nLLM(a)", "nested too deeply"),
    ],
)
def test_what_is_unclear_is_refused_with_its_cause(text, cause):
    with pytest.raises(BadInput, match=cause):
        read_line([text])


VALUES = {"A": ["x y"], "E": [""], "L": ["p q", "r"], "N": []}
PIECES = [
    *("a", "-b=", " ", " ", "\\ ", "\\\n", "''", '""', "'$A \"'", '"\\$\\a\'"', "$'\\t'", "${A}"),
    *(
        '"$A"',
        "${E}",
        '"$E"',
        '"${L[@]}"',
        "${L[@]}",
        '"${N[@]}"',
        "${L}",
        "${U:-d}",
        '"${E:-d e}"',
    ),
    *("${E-d}", "${A:+f}", "${U:+f}", '"${U:-"g h"}"', "${U:-i j}", '${A:+--k "$A"}'),
]


@given(st.lists(st.sampled_from(PIECES), max_size=6).map("".join))
def test_words_are_those_of_bash(text):
    arrays = "".join(f"{name}=({shlex.join(values)}); " for name, values in VALUES.items())
    script = f"{arrays}printf '%s\\0' first {text} last"
    printed = subprocess.run(["bash", "-c", script], capture_output=True, text=True, env={}).stdout
    found = [value for word in words_of(text, VALUES) for value in word.values]
    assert ["first", *found, "last", ""] == printed.split("\0")


@given(st.sampled_from(list(FORMS.values())), st.integers(0, 400), st.integers(0, 9), st.text())
def test_a_damaged_text_is_read_or_refused_without_its_secrets(text, place, cut, added):
    try:
        read_line([text[:place] + added[:3] + text[place + cut :]]).with_changes({"seed": 1})
    except BadInput as error:
        assert "s3cret" not in str(error)

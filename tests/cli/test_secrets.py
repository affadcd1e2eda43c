"""No secret reaches any output of any command, while the engine still gets it."""

import hashlib
import json
import random
import shlex
import string
import sys

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from cgcheck.planning.selection import Selection, Shard
from cgcheck.results.run import read_run
from tests.core.test_secrets import IN_A_URL, MARK, forgotten  # noqa: F401
from tests.diagnose.test_command import MODEL, ONE_RANK
from tests.processes import CGCHECK, call, environment
from tests.samples import case, run, saved
from tests.seeded import given

_SEEDED = random.Random(41)
TOKEN, PASSWORD, KEY, VARIABLE = (
    MARK + "".join(_SEEDED.choices(string.ascii_letters, k=12)) for _ in range(4)
)
URL = f"https://user:{PASSWORD}@store.invalid/x"
ENGINE = ["--backend=TRITON_ATTN", "--engine=llama/FULL_AND_PIECEWISE"]
ENGINE += ["--engine-arg=max_num_seqs=4", "--engine-arg=max_model_len=32"]
ENGINE += ["--engine-arg", f"hf_token={TOKEN}", f"--engine-arg=additional_config.store={URL}"]


def all_written(folder, *but):
    files = (file for file in folder.rglob("*") if file.is_file() and file.name not in but)
    return "\n".join(f"{file}\n{file.read_text(errors='replace')}" for file in files)


def digest(*values):
    return hashlib.sha256(" ".join(values).encode()).hexdigest()


def test_a_run_and_all_that_is_made_of_it_hold_no_secret(tmp_path, cgcheck):
    told = tmp_path / "told"
    variables = environment("engine-prints-its-secrets+engine-raises-its-secrets", TOLD=str(told))
    options = ["-n1", "-s", "--batch=3q1s20", "--results=out", "--junitxml=junit.xml"]
    status, printed = call([*CGCHECK, "run", *ENGINE, *options], tmp_path, variables)
    assert status == 1 and "cannot log in with *** https://user:***@store.invalid" in printed
    assert told.read_text().split() == [digest(TOKEN, URL)]
    out = tmp_path / "out"
    printed += cgcheck("report", out, "--markdown", out / "a.md", "--html", out / "a.html")[1]
    printed += cgcheck("known", out)[1]

    # Neither repro nor its script is given the password, and both work all the same.
    variables |= {"CGCHECK_SECRET_HF_TOKEN": TOKEN}
    status, output = call([*CGCHECK, "repro", "out", "-o", "repro"], tmp_path, variables)
    assert status == 0, output
    assert told.read_text().split()[-1] == digest(
        TOKEN, URL.replace(PASSWORD, "${CGCHECK_SECRET_PASSWORD}")
    )
    script = (tmp_path / "repro/repro.py").read_text()
    assert "os.path.expandvars('${CGCHECK_SECRET_HF_TOKEN}')" in script
    assert MARK not in printed + output + all_written(tmp_path)


def test_an_exploration_holds_no_secret_of_its_scenario_file(tmp_path):
    (tmp_path / "mine.toml").write_text(
        f'[[scenario]]\nname = "a"\nabout = "From {URL}"\nsteps = ["q1s2"]\n[scenario.engine]\n'
        f'max_num_seqs = 2\nmax_model_len = 16\noptions.hf_token = "{TOKEN}"'
    )
    command = [*CGCHECK, "explore", "-n1", "--from=mine.toml", *ENGINE[:2]]
    status, printed = call(command, tmp_path, environment("engine-raises-its-secrets"))
    assert status == 1 and "cannot log in with ***" in printed
    assert "${CGCHECK_SECRET_HF_TOKEN}" in (written := all_written(tmp_path, "mine.toml"))
    assert MARK not in printed + written


def test_a_diagnosis_holds_no_secret_of_its_line_or_its_files(tmp_path):
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny/config.json").write_text(json.dumps(MODEL | {"_name_or_path": URL}))
    (tmp_path / "serve.yaml").write_text(f"additional-config:\n  password: {PASSWORD}\n")
    line = [f"HF_TOKEN={VARIABLE}", "vllm", "serve", "tiny", "--config", "serve.yaml", *ONE_RANK]
    line += ["--max-num-seqs=4", "-cc.mode=0", "--hf-token", TOKEN, "--api-key", KEY]
    line += ["--attention-backend=TRITON_ATTN"]
    told = tmp_path / "told"
    variables = environment("engine-prints-its-secrets+cloned-seq-lens", TOLD=str(told))
    command = [*CGCHECK, "diagnose", "--minutes=0", "--batch=3q1s5", "--", *line]
    status, printed = call(command, tmp_path, variables)
    assert status == 1 and '--api-key "${CGCHECK_SECRET_API_KEY:?}"' in printed, printed
    assert set(told.read_text().split()) == {digest(PASSWORD, VARIABLE)}
    assert MARK not in printed + all_written(tmp_path, "config.json", "serve.yaml")

    # Without torch.compile there are no pieces, so PIECEWISE would be a remedy in name only.
    advice = " ".join(read_run(tmp_path / "results/diagnose").advice)
    assert '"PIECEWISE"}: vLLM would capture no graph at all' in advice
    assert "The twin replayed FULL graphs in" in advice


def test_a_debugged_engine_prints_no_secret_to_the_terminal(tmp_path):
    variables = environment("engine-prints-its-secrets", TOLD=str(tmp_path / "told"))
    _, printed = call([*CGCHECK, "run", *ENGINE, "--batch=q1s2", "--debug"], tmp_path, variables)
    assert "The engine has ***" in printed and MARK not in printed


def test_a_watch_that_turns_itself_off_holds_no_secret(tmp_path):
    worker = "import os, tests.watch.test_worker as t; w = t.worker(os.environ['CGCHECK_WATCH'])"
    code = f"{worker}; w.turned_off(os.environ['HF_TOKEN'] + ' at {URL}')"
    command = [*CGCHECK, "watch", "--", sys.executable, "-c", code, "--api-key", KEY]
    _, printed = call(command, tmp_path, environment(HF_TOKEN=TOKEN))
    assert "off: *** at" in printed and MARK not in printed + all_written(tmp_path)


REFUSED = [
    "backends --api-key {0}",
    "doctor --hf-token={0}",
    "explore --hf-token {0}",
    "explore --engine-arg hf_token={0} --engine-arg hf_token=other{0}",
    "explore --engine-arg 'additional_config.a.b={1}'",
    "explore --model {1}",
    "explore --from broken.toml",
    "diagnose -- HF_TOKEN={0} sglang serve --api-key {0}",
    "diagnose --api-key={0} -- vllm serve m",
    "diagnose --batch {1} -- vllm serve m",
    "watch -- HF_TOKEN={0} vllm serve m",
    "report old --markdown a.md --html a.html",
    "report old old",
    "known old",
    "baseline old",
    "merge -o merged shard",
    "repro old {1} -o repro",
]


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(REFUSED), IN_A_URL)
def test_no_command_repeats_a_secret_of_bad_input_or_of_old_results(
    tmp_path_factory, monkeypatch, cgcheck, command, secret
):
    monkeypatch.chdir(folder := tmp_path_factory.mktemp("any"))
    url = f"https://user:{secret}@store.invalid/x"
    arguments = f"hf_token={secret}", f"additional_config.store={url}"
    repeat = tuple(f"--engine-arg={argument}" for argument in arguments)
    cases = case(), case("b", "fail", repeat=repeat, reason=f"It has {secret}")
    saved(folder / "old", run(*cases, selection=Selection(engine_args=arguments)))
    saved(
        folder / "shard", run(*cases, selection=Selection(engine_args=arguments, shard=Shard(0, 1)))
    )
    (folder / "broken.toml").write_text(f'[[scenario]]\nengine.options.hf_token = "{secret}\n')
    _, printed = cgcheck(*(word.format(secret, url) for word in shlex.split(command)))
    made = [path for path in folder.iterdir() if path.name not in ("old", "shard", "broken.toml")]
    written = "".join(all_written(path) if path.is_dir() else path.read_text() for path in made)
    assert printed and MARK not in printed + written

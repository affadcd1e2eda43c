"""The requests, the coverage and the blame of `diagnose --real`."""

import contextlib
import io
import wave
from collections import Counter
from random import Random

import psutil
import pytest
from msgspec.structs import replace

from cgcheck.core.finding import Finding
from cgcheck.core.live import GRAPH_IN_DOUBT, TOO_NOISY, Graph, Serving
from cgcheck.diagnose.real.coverage import describe_coverage
from cgcheck.diagnose.real.requests import Requests
from cgcheck.diagnose.real.server import on_standby
from cgcheck.diagnose.real.trial import Trial
from cgcheck.diagnose.real.verdict import culprit
from cgcheck.diagnose.verdict import Attempt
from cgcheck.results.run import FORMAT, Case, Run
from cgcheck.session.live.progress import Report
from tests.watch.test_worker import FACTS

NO_GRAPHS, EAGER = {"compilation_config": {"cudagraph_mode": "NONE"}}, {"enforce_eager": True}


def report(graphs=(), replayed=(), **compared):
    facts = replace(FACTS, serving=Serving(graphs=tuple(graphs)))
    return Report(facts, set(replayed), Counter(compared), Counter(), 1)


def server(compiler, graphs="PIECEWISE"):
    return replace(FACTS, graphs=graphs, setup=replace(FACTS.setup, compiler=compiler))


def requests(*tasks, media=()):
    return Requests(Serving("m", tasks, 1000, media), Random(0))


def test_a_completion_comes_back_as_one_prompt_that_no_cache_can_have():
    batched = requests("generate").plain([5, 6], 3)
    alone = batched.alone({"choices": [{"token_ids": [7, 8, 9]}]}, "salt").body
    assert (alone["prompt"], alone["max_tokens"], alone["cache_salt"]) == ([5, 6, 7, 8], 1, "salt")
    assert batched.body["prompt"] == [5, 6]


@pytest.mark.parametrize(
    ("made", "path", "others"),
    [
        (requests("generate"), "/v1/completions", []),
        (requests("generate", media=["image", "video"]), "/v1/completions", ["image"]),
        (requests("transcription", media=["audio"]), "/v1/audio/transcriptions", []),
        (requests("embed", "token_embed"), "/pooling", []),
        (requests("embed", media=["image", "audio"]), "/pooling", ["image", "audio"]),
        (requests("classify"), "/pooling", ["score"]),
    ],
)
def test_a_model_gets_the_requests_of_its_tasks(made, path, others):
    assert (made.plain([5], 2).path, list(made.others)) == (path, others)
    assert all(make(2).body for make in made.others.values())


def test_a_modality_that_no_request_has_is_named():
    assert requests("generate", media=["image", "video"]).unsent == ["video"]
    assert requests("transcription", media=["audio"]).unsent == []


def test_its_audio_is_a_wave_file():
    with wave.open(io.BytesIO(requests("transcription").speech(2).audio)) as sound:
        assert 0.5 < sound.getnframes() / sound.getframerate() < 3


def test_the_summary_names_each_size_that_was_missed_or_seen_only_one_way():
    one, two, four, eight, _ = graphs = [Graph(False, "full", 0, 1, n, n) for n in (1, 2, 4, 8, 16)]
    first = report(graphs, [(one, False), (two, False), (four, False)])
    second = report(graphs, [(eight, True)])
    assert list(describe_coverage([first, second])) == [
        "FULL graphs for decodes of 1 token: 4 of 5 replayed; not at 16 requests; "
        "only unpadded at 4 requests; only padded at 8 requests."
    ]


@pytest.mark.parametrize(
    ("mode", "reruns", "solo", "why"),
    [
        ("full", 1, 1, ""),
        ("full", 0, 1, "no FULL step could be rerun"),
        ("full", 1, 0, "no request could be compared"),
        ("eager", 0, 1, "none of its graphs"),
    ],
)
def test_a_pass_needs_a_rerun_and_a_request_alone(mode, reruns, solo, why):
    case = Case("a/b/c/d", "a", mode, "decode", False, "pass", (), steps=1, reruns=reruns)
    run = Run(format=FORMAT, environment=FACTS.environment, cases=[case])
    said = Trial(run, [report(solo=solo)]).why_no_verdict
    assert why in said and bool(said) == bool(why)


@pytest.mark.parametrize(("why", "said"), [(TOO_NOISY, ""), (GRAPH_IN_DOUBT, GRAPH_IN_DOUBT)])
def test_a_graph_step_that_differed_and_was_not_judged_forbids_a_pass(why, said):
    (seen := report(solo=1)).skipped[why] += 1
    case = Case("a/b/c/d", "a", "full", "decode", False, "pass", (), steps=2, reruns=1)
    run = Run(format=FORMAT, environment=FACTS.environment, cases=[case])
    assert Trial(run, [seen]).why_no_verdict == said


@pytest.mark.parametrize(
    ("attempts", "said"),
    [
        ([], "Whether the graph or torch.compile"),
        ([Attempt(NO_GRAPHS, "", "line")], "The CUDA graph is"),
        ([Attempt(NO_GRAPHS, "", failed=True), Attempt(EAGER, "", "line")], "torch.compile is"),
        ([Attempt(NO_GRAPHS, "no start"), Attempt(EAGER, "", "line")], "Whether the graph"),
        ([Attempt(NO_GRAPHS, "", failed=True), Attempt(EAGER, "", failed=True)], "Neither"),
    ],
)
def test_a_crash_is_blamed_only_by_what_other_lines_have_shown(attempts, said):
    assert culprit([Finding("crash", "it died")], attempts, server("inductor")).startswith(said)


@pytest.mark.parametrize(
    ("facts", "said"),
    [
        (server("none"), "The CUDA graph is"),
        (server("inductor", "NONE"), "torch.compile is"),
        (server("inductor"), "Whether the graph"),
    ],
)
def test_a_wrong_request_is_not_blamed_on_its_metadata_once_eager_execution_passes(facts, said):
    findings = [Finding("reference-mismatch", "it is off", check="solo")]
    assert culprit(findings, [], facts).startswith("Neither")
    assert culprit(findings, [Attempt(EAGER, "", "line")], facts).startswith(said)


def test_no_key_is_on_the_server_s_command_line():
    with on_standby(emulated=True) as server:
        server.start([".", "--hf-token", "hunter2"])
        shown = " ".join(psutil.Process(server.process.pid).cmdline())
    assert "vllm" in shown and server.key not in shown and "hunter2" not in shown


def test_a_server_ends_while_the_next_one_is_on_standby():
    with contextlib.ExitStack() as later:
        with on_standby(emulated=True) as first:
            second = later.enter_context(on_standby(emulated=True))
        assert first.process.poll() is not None and second.process.poll() is None

"""Scenario, known-failure and result files, as people save them and as they break."""

import json

import msgspec
import pytest
from hypothesis import strategies as st

from cgcheck.core.errors import BadInput
from cgcheck.core.files import MAX_JSON_BYTES, write_atomically
from cgcheck.results.known_files import read_known
from cgcheck.results.run import read_run
from cgcheck.scenarios.file import read_scenarios
from tests.samples import case, run, saved
from tests.seeded import given

SCENARIOS = """[[scenario]]
name = "wide then narrow"
steps = ["8q1s40", "3q1s41", "idle", "2q1s42_q17"]
"""
KNOWN = """[[known]]
backend = "ANY"
mode = "full"
finding = "moved-pointer"
reason = "It moves."
link = "https://example.org/1"
vllm = ">=0.35,<0.36"
"""
NEW = KNOWN.replace('finding = "moved-pointer"', 'findings = ["moved-pointer: seq_lens of *"]')
RESULTS = """{"format": 1,
 "environment": {"device": "NVIDIA H200", "vllm": "0.35.0", "torch": "2.11.0"},
 "cases": [{"id": "x", "backend": "FLASH_ATTN", "mode": "full", "batch": "decode", "padded": true,
            "verdict": "fail", "findings": [{"kind": "moved-pointer", "message": "..."}]}]}
"""
FILES = pytest.mark.parametrize(
    ("read", "text"),
    [(read_scenarios, SCENARIOS), (read_known, KNOWN), (read_known, NEW), (read_run, RESULTS)],
    ids=["scenarios", "released known", "known", "results"],
)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "their file"

    def call(read, content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read(path)

    return call


def shouted(text):
    for word in ("steps", "[scenario]", "idle", "8q1s40", "finding", "mode", "full", "verdict"):
        text = text.replace(word, word.upper())
    return text.replace('"moved-pointer"', '" Moved-Pointer "').replace('"3q1s41"', '" 3q1s41 "')


@FILES
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.replace("\n", " \r\n"),
        lambda text: "\n\n" + text.rstrip(),
        lambda text: text.replace(" = ", " =\xa0").replace(": ", ":\xa0"),
        shouted,
    ],
    ids=[
        "bom",
        "utf-16",
        "le without bom",
        "be without bom",
        "crlf",
        "blank lines",
        "no-break spaces",
        "letter case",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, read, text, save):
    assert load(read, save(text)) == load(read, text)


@FILES
def test_a_truncated_file_is_refused_with_its_name(load, read, text):
    with pytest.raises(BadInput, match=r"their file: not valid .*cut short"):
        load(read, text[:-9])


@FILES
@given(data=st.data())
def test_a_damaged_file_is_read_or_refused_and_never_crashes(load, read, text, data):
    start = data.draw(st.integers(0, len(text)))
    end = data.draw(st.integers(start, start + 12))
    patch = data.draw(st.binary(max_size=3) | st.text('[]{}"=,:1 \n', max_size=4).map(str.encode))
    try:
        assert load(read, text[:start].encode() + patch + text[end:].encode()) is not None
    except BadInput as error:
        assert "their file" in str(error)


@pytest.mark.parametrize(
    ("read", "text", "cause"),
    [
        (read_scenarios, SCENARIOS + "stepz = 1", r"scenario\[0\].*'stepz'.*Did you mean steps"),
        (read_scenarios, SCENARIOS.replace("3q1s41", "3q"), "scenario 1 .*malformed batch '3q'"),
        (read_scenarios, "format = 2\nnovel = 1", "`format` is 2.*upgrade"),
        (read_scenarios, "", r"has 0 \[\[scenario\]\]"),
        (read_known, KNOWN.replace("moved-", "move-"), r"failure 1: .*finding.*moved-pointer"),
        (read_known, KNOWN.replace("https://example.org/1", "later"), "failure 1: `link`"),
        (read_known, KNOWN + "trigger = {}", "failure 1: `trigger` needs"),
        (read_known, KNOWN + "trigger.chunk = [9, 2]", r"`trigger.chunk` must be \[least, most"),
        (read_known, KNOWN + "trigger.chunks = [2, 9]", "failure 1: .*trigger.*'chunks'"),
        (read_known, KNOWN + "trigger.chunk = [2]", "failure 1: .*trigger.chunk"),
        (read_known, KNOWN.replace(">=0.35,<0.36", "new"), "failure 1: `vllm`"),
        (read_known, KNOWN.replace('reason = "It moves."', ""), "missing required field `reason`"),
        (read_run, RESULTS.replace('"format": 1', '"format": 9'), "`format` is 9.*upgrade"),
        (read_run, RESULTS.replace('"fail"', '"ok"'), r"cases\[0\].verdict.*Choices: .*pass"),
        (read_run, RESULTS.replace('"padded"', '"paded"'), r"cases\[0\].*'paded'"),
        (read_run, RESULTS.replace("...", "\\ud800"), "surrogates"),
        (
            read_run,
            RESULTS.replace("]}]}", '], "verdict": "pass"}]}'),
            "'verdict' is given twice in 'x'",
        ),
        (read_known, NEW.replace("moved-", "move-"), "failure 1: .*Did you mean moved-pointer"),
        (read_known, NEW + "step.all = {}", "`step.all` needs one of"),
        (read_known, NEW + "request.length = [2, 9]", "failure 1: .*request.length"),
        (read_known, NEW + "request.tokens = { min = 9, max = 2 }", "`min` above its `max`"),
        (read_known, NEW + 'patch = "absent.patch"', "absent.patch: cannot be read"),
        (read_known, KNOWN + "step.length = [0, 2]", r"`step.length` must be \[least, most"),
        (read_run, "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_the_place_and_the_cause(load, read, text, cause):
    with pytest.raises(BadInput, match=f"their file: .*{cause}"):
        load(read, text)


def test_a_file_beyond_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "results.json").open("wb") as file:
        file.truncate(MAX_JSON_BYTES + 1)
    with pytest.raises(BadInput, match="limit of 256 MiB"):
        read_run(tmp_path)


def test_two_cases_with_one_id_are_refused(tmp_path):
    with pytest.raises(BadInput, match="has the id of"):
        read_run(saved(tmp_path, run(case("a"), case("A"))))


def test_a_written_run_reads_back_and_has_the_promised_keys(tmp_path):
    written = run(case("a"), case("b", "fail"))
    assert read_run(saved(tmp_path, written)) == written
    plain = json.loads((tmp_path / "results.json").read_text())
    assert set(plain["cases"][0]) == set(msgspec.json.decode(RESULTS)["cases"][0])


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    write_atomically(tmp_path / "file", b"old")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(BadInput, match="No space left"):
        write_atomically(tmp_path / "file", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_no_break_space_inside_a_string_stays(load):
    text = KNOWN.replace(" = ", "\xa0= ").replace("It moves", 'It\xa0\\"moves\xa0')
    assert load(read_known, text)[0].reason == 'It\xa0"moves\xa0.'

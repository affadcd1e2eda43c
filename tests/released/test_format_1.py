"""Files that the first release, commit a0aebef, read or wrote. They are never edited."""

import json
import tomllib
from pathlib import Path

import msgspec

from cgcheck.core.evidence import TensorField
from cgcheck.core.known import Bounds, RequestFilter, StepFilter
from cgcheck.planning.assignment import assign_scenarios
from cgcheck.planning.matrix import read_matrix
from cgcheck.results.known_files import read_known
from cgcheck.results.pointers import pointer_lines
from cgcheck.results.run import read_run, write_run
from cgcheck.scenarios.file import read_scenarios
from tests.samples import evidence, view

FOLDER = Path(__file__).parent / "format-1"


def holds(whole, part):
    """Every key and value of `part` is in `whole`."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_a_result_file_loses_nothing_when_it_is_read_and_written_again(tmp_path):
    write_run(tmp_path, read_run(FOLDER))
    again, released = (json.loads((f / "results.json").read_text()) for f in (tmp_path, FOLDER))
    assert holds(again, released)


def test_it_is_reported_and_merged(cgcheck, tmp_path):
    assert cgcheck("merge", "-o", tmp_path, FOLDER)[0] == 0
    status, text = cgcheck("report", FOLDER, tmp_path, "--html", tmp_path / "page.html")
    assert status == 0 and "3 cases: 1 pass, 1 fail, 1 known" in text


def test_a_scenario_file_gives_the_cases_that_it_gave():
    entries = assign_scenarios(read_matrix(True).entries, read_scenarios(FOLDER / "scenarios.toml"))
    ids = {
        f"TRITON_ATTN/{entry.setup.name}/{graphs}/{scenario.slug}"
        for entry in entries
        for graphs in entry.graphs
        for scenario in entry.scenarios
    }
    assert {case.id for case in read_run(FOLDER).cases} < ids


def test_a_known_failure_keeps_every_key():
    file = FOLDER / "known-failures.toml"
    (bug,), (keys,) = read_known(file), tomllib.loads(file.read_text())["known"]
    decodes, explored = bug.triggers[:2]
    translated = {key: keys.pop(key) for key in ("finding", "decodes_within", "trigger")}
    assert holds(msgspec.to_builtins(bug) | msgspec.to_builtins(decodes), keys)
    assert decodes.findings == tuple(f"{kind}: *" for kind in translated["finding"])
    assert decodes.step == StepFilter(uniform=True, all=RequestFilter(length=Bounds(1, 10)))
    assert explored.step.any[0].tokens == Bounds(2, 5) and not explored.must_fail


def test_a_line_of_addresses_still_has_its_keys():
    released = json.loads((FOLDER / "pointers.jsonl").read_text().splitlines()[0])
    fields = (TensorField("layer", "seq_lens", view(), view()),)
    assert set(json.loads(pointer_lines("case", evidence(fields=fields)))) >= set(released)

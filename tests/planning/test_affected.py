"""Which engines a diff can affect."""

import pytest

from cgcheck.core.errors import BadInput
from cgcheck.planning.changed.affected import affected
from cgcheck.planning.changed.diff import Diff, diff_of
from cgcheck.planning.changed.footprints import imports_of, read_footprints, remember_footprints
from cgcheck.planning.selection import Changed, Selection
from cgcheck.report.content import make_report
from tests.plugin.test_changed import git
from tests.samples import case, run

ENGINES = ["A/x/FULL", "B/x/FULL", "NEW/x/FULL"]


@pytest.fixture
def package(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (package := tmp_path / "vllm").mkdir()
    for name in ("__init__", "runner", "a", "b"):
        (package / f"{name}.py").write_text("import torch\n")
    loaded = {"A/x/FULL": ["runner.py", "a.py"], "B/x/FULL": ["runner.py", "a.py", "b.py"]}
    remember_footprints("Some GPU", package, loaded)
    return package


def skipped(package, *files):
    imports_of.cache_clear()
    diff = Diff("main", package.parent, [package.parent / file for file in files])
    return affected(diff, package, ENGINES, read_footprints("Some GPU")).skipped


@pytest.mark.parametrize(
    ("file", "left_out"),
    [
        ("vllm/b.py", ENGINES[:1]),
        ("vllm/a.py", []),
        ("vllm/unused.py", ENGINES[:2]),
        *((file, ENGINES) for file in ("README.md", "tests/test_a.py", ".github/x.yml")),
        *((file, []) for file in ("csrc/a.cu", "setup.py", "vllm/configs/a.json")),
    ],
)
def test_an_engine_runs_if_it_loads_a_changed_file_or_nothing_says_that_it_does_not(
    package, file, left_out
):
    assert list(skipped(package, file)) == left_out


def test_a_footprint_outlives_other_edits_but_no_new_import(package):
    (package / "a.py").write_text("import torch\nVALUE = 2\n")
    assert skipped(package, "vllm/b.py") == ("A/x/FULL",)
    (package / "a.py").write_text("import torch\nfrom vllm import b\n")
    assert not skipped(package, "vllm/b.py")


def test_outside_a_checkout_all_run_and_a_wrong_ref_is_refused(package):
    git(package.parent, "init")
    assert affected(diff_of(package, ""), package, ENGINES, {}) == Changed(
        "an unknown commit", why=("all run, as vLLM is not in a git checkout",)
    )
    git(package.parent, "add", "vllm")
    git(package.parent, "commit", "-m", "All")
    for ref in ("absent", "--output=x"):
        with pytest.raises(BadInput, match="no commit in common"):
            diff_of(package, ref)


def branched(package, trunk):
    """A repository whose branch `mine` has one commit more than its trunk."""
    for command in (["init", "-b", trunk], ["add", "."], ["commit", "-m", "All"]):
        git(package.parent, *command)
    git(package.parent, "checkout", "-b", "mine")
    (package / "b.py").write_text("import torch\nCHANGED = True\n")
    git(package.parent, "commit", "-am", "Mine")


@pytest.mark.parametrize("trunk", ["main", "master"])
def test_a_branch_is_compared_with_its_trunk_by_either_name(package, trunk):
    branched(package, trunk)
    assert diff_of(package, "") == Diff(trunk, package.parent, [package / "b.py"])


@pytest.mark.parametrize(
    ("options", "ref", "why"),
    [
        (["--depth=1", "--branch=mine"], "", "the clone is shallow"),
        (["--depth=1", "--branch=mine"], "origin/master", "the clone is shallow"),
        (["--depth=1", "--branch=mine", "--no-single-branch"], "", "the clone is shallow"),
        (["--single-branch", "--branch=mine"], "", "name one, as --changed REF"),
        (["--depth=1", "--branch=master"], "", "HEAD is origin/master itself"),
    ],
)
def test_all_run_in_a_clone_that_lacks_the_base(package, options, ref, why):
    branched(package, "master")
    git(package.parent, "clone", *options, package.parent.as_uri(), "clone")
    clone = package.parent / "clone/vllm"
    changed = affected(diff_of(clone, ref), clone, ENGINES, read_footprints("Some GPU"))
    assert not changed.skipped and why in changed.why[0]


def test_commits_on_the_trunk_itself_are_not_taken_for_no_change(package):
    branched(package, "old")
    git(package.parent, "branch", "-m", "main")
    assert "no commit in common with another main" in diff_of(package, "")


def test_an_engine_that_a_change_has_done_away_with_is_a_regression():
    old = case("a")
    for left_out, status in (((old.engine,), 0), (("OTHER/x/FULL",), 1)):
        new = run(selection=Selection(changed=Changed("main", left_out)))
        assert make_report(run(old), new).status == status

"""Unified diffs, against those that difflib writes."""

import difflib

import pytest
from hypothesis import strategies as st

from cgcheck.bugs.patches import is_applied, parse_patch, patched_sources
from cgcheck.core.errors import BadInput
from tests.seeded import given

FILE = "vllm/a/b.py"
LINES = st.lists(st.sampled_from(["", "x", "-- y", "++ b/z", "@@ -1 +1 @@", "\\ w"]), max_size=12)


def diff(old, new, file=FILE):
    return "\n".join(difflib.unified_diff(old, new, f"a/{file}", f"b/{file}", lineterm="")) + "\n"


def installed(folder, lines):
    (folder / FILE).parent.mkdir(parents=True, exist_ok=True)
    (folder / FILE).write_text("\n".join(lines))
    return folder / "vllm"


@given(LINES, LINES, st.integers(0, 3))
def test_a_diff_gives_the_new_text_wherever_its_lines_have_moved(tmp_path_factory, old, new, moved):
    before = ["import a"] * moved
    old, new = ["first", *old, "last"], ["first", *new, "changed", "last"]
    numbered = [f"{line} # {n}" if line == "x" else line for n, line in enumerate(old)]
    package = installed(tmp_path_factory.getbasetemp(), before + numbered)
    ((name, text),) = patched_sources(package, [diff(numbered, new)])
    assert (name, text.split("\n")) == (FILE, before + new)
    assert (package.parent / FILE).read_text().split("\n") == before + numbered


@given(
    st.lists(
        st.sampled_from([f"+++ b/{FILE}", "@@ -1,2 +1 @@", "@@ -1 +1 @@", " a", "-a", "+", "?"])
    )
)
def test_any_text_is_a_patch_or_is_refused(lines):
    try:
        assert all(hunk.file == FILE for hunk in parse_patch("\n".join(lines)))
    except BadInput as error:
        assert str(error)


def test_a_patch_applies_is_applied_already_or_does_not_fit(tmp_path):
    patch = diff(["a", "b", "c"], ["a", "B", "c"])
    packages = (installed(tmp_path / text, list(text)) for text in ("abc", "aBc", "axc"))
    states = [(bool(patched_sources(p, [patch])), is_applied(p, patch)) for p in packages]
    assert states == [(True, False), (False, True), (False, False)]


def test_a_change_that_two_patches_share_is_made_once(tmp_path):
    old = list("abcdefghijkl")
    one, both = diff(old, list("aBcdefghijkl")), diff(old, list("aBcdefghijKl"))
    ((_, text),) = patched_sources(installed(tmp_path, old), [one, both])
    assert text.split("\n") == list("aBcdefghijKl")


@pytest.mark.parametrize("file", ["vllm/../../etc/x.py", "torch/a.py", "vllm/kernel.cu"])
def test_a_patch_may_change_only_python_files_of_vllm(file):
    with pytest.raises(BadInput, match="may change only"):
        parse_patch(diff(["a"], ["b"], file))

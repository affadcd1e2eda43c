"""Small files that stand for much, and files that do not parse."""

import pytest

from cgcheck.core.errors import BadInput
from cgcheck.results.run import read_run
from cgcheck.scenarios.file import read_scenarios
from tests.processes import CGCHECK, call

ONE = '[[scenario]]\nname = "s"\nsteps = ["q1s2"]\n'
WIDE = [f"4096q1s{n}" for n in range(2, 1002)]
GROUP = f"requests.a = {[1] * 4096}\nsteps = [" + '{a = "decode"},' * 40 + "]\n"
FILES = {
    "wide scenarios": "".join(
        f'[[scenario]]\nname="s{n}"\nsteps=["4096q1s2"]\n' for n in range(5000)
    ),
    "wide steps": f'[[scenario]]\nname="s"\nsteps={WIDE}\n',
    "wide groups": "".join(f'[[scenario]]\nname="s{n}"\n{GROUP}' for n in range(100)),
    "dotted key": "a." * 20000 + "a=1",
    "quoted key": "[" + '"a" . ' * 20000 + "a]",
    "deep option": f"{ONE}engine.options.{'a.' * 3000}a=1",
    "deep table": f"{ONE}engine.options.a={'{a=' * 100}1{'}' * 100}",
}


@pytest.mark.parametrize("name", FILES)
def test_it_is_refused_within_500_mb_and_before_vllm_is_imported(tmp_path, name):
    (tmp_path / "file.toml").write_text(FILES[name])
    command = ["prlimit", "--as=500000000", *CGCHECK, "run", "--collect-only"]
    status, output = call([*command, "--scenarios=file.toml"], tmp_path)
    assert status == 4 and "the limit is" in output and "importing vLLM" not in output, output


@pytest.mark.parametrize("text", ['about = "%s"', "about = '''\n%s'''", "# %s"])
def test_dots_in_a_string_or_a_comment_are_no_key(tmp_path, text):
    (file := tmp_path / "file.toml").write_text(ONE + text % ("a." * 100))
    assert len(read_scenarios(file)) == 1


@pytest.mark.parametrize(
    ("read", "text", "shown"),
    [
        (read_scenarios, "[[scenario]]\nname = “a”", "name = “a”\n         ^ U+201C LEFT DOUBLE"),
        (read_scenarios, "a = 1\n<<<<<<< HEAD\n", "line 2, column 1"),
        (read_scenarios, "a = \x1b[2J", "a = \\x1b[2J"),
        (read_run, "version https://git-lfs.github.com/spec/v1\nsize 12\n", "git lfs pull"),
        (read_run, '{"cases": [' + "1, " * 9000 + "oops]}", "1, oops]}"),
        (read_run, "", "it is empty"),
    ],
    ids=["smart quotes", "conflict", "escape", "lfs", "long line", "empty"],
)
def test_a_file_that_does_not_parse_shows_the_place(tmp_path, read, text, shown):
    (file := tmp_path / "file").write_text(text)
    with pytest.raises(BadInput) as refusal:
        read(file)
    assert shown in str(refusal.value) and len(str(refusal.value)) < 400

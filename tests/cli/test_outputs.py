"""Where `--markdown` and `--html` may point."""

import os
import shlex
import stat
from unittest import mock

import pytest

from tests.processes import CGCHECK, call, environment
from tests.samples import case, run, saved


@pytest.fixture
def shell(tmp_path):
    saved(tmp_path / "results/latest", run(case()))

    def report(options, **variables):
        command = ["bash", "-c", f"{shlex.join(CGCHECK)} report {options}"]
        status, output = call(command, tmp_path, environment(HOME=str(tmp_path), **variables))
        assert "Traceback" not in output and "Exception ignored" not in output
        return status, output

    return report


def test_a_link_and_a_pipe_stay_what_they_are(shell, tmp_path):
    (tmp_path / "link").symlink_to("target")
    os.mkfifo(tmp_path / "pipe")
    assert shell("--markdown link --html pipe & cat pipe > piped; wait $!")[0] == 0
    assert (tmp_path / "link").is_symlink() and stat.S_ISFIFO((tmp_path / "pipe").stat().st_mode)
    assert "No failures" in (tmp_path / "target").read_text()
    assert "</html>" in (tmp_path / "piped").read_text()


def test_a_command_and_the_home_folder_take_a_report(shell, tmp_path):
    status, output = shell("--markdown=~/report.md --html >(tail -1)")
    assert status == 0 and "</html>" in output
    assert (tmp_path / "report.md").exists() and not (tmp_path / "~").exists()


@pytest.mark.parametrize("redirection", ["> out", "| cat > out"])
def test_standard_output_holds_only_the_form_that_was_asked_for(shell, tmp_path, redirection):
    shell("--markdown report.md")
    assert "No failures" in shell(f"--markdown /dev/stdout {redirection}")[1]
    assert (tmp_path / "out").read_text() == (tmp_path / "report.md").read_text()


def test_a_step_summary_keeps_what_it_has(shell, tmp_path):
    (summary := tmp_path / "summary").write_text("earlier\n")
    assert shell('--markdown "$GITHUB_STEP_SUMMARY"', GITHUB_STEP_SUMMARY=str(summary))[0] == 0
    assert summary.read_text().startswith("earlier\n") and "No failures" in summary.read_text()


@pytest.mark.parametrize(
    ("options", "expected", "cause"),
    [
        ("--markdown ''", 2, "the path is empty"),
        ("--markdown x --html .", 2, "is a folder"),
        ("--markdown x --html ./x", 2, "both name"),
        ("--html /dev/full", 2, "No space left"),
        ("> /dev/full", 3, "No space left"),
    ],
)
def test_what_cannot_take_a_report_is_named(shell, tmp_path, options, expected, cause):
    status, output = shell(options)
    assert status == expected and cause in output and not (tmp_path / "x").exists()


@pytest.mark.parametrize(
    ("error", "said"), [(MemoryError, "cgcheck: out of memory"), (ZeroDivisionError, "Traceback")]
)
def test_trouble_in_a_report_does_not_pass_for_a_regression(cgcheck, monkeypatch, error, said):
    monkeypatch.setattr("cgcheck.cli.report.read_run", mock.Mock(side_effect=error))
    status, output = cgcheck("report", "old", "new")
    assert status == 3 and said in output

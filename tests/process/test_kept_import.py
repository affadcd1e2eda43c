"""A run may fork an earlier run's import, but never one that is stale or someone else's."""

import json
import os
import signal
import sys
import time

import psutil
import pytest

from cgcheck.core.errors import BadInput
from cgcheck.process.kept_import import KEEP
from cgcheck.process.variables import engine_variables
from tests.processes import environment, finish, marked, start, until

PROGRAM = """
import json, os, sys, time
from cgcheck.process import import_state, kept_import
import_state._NANOSECONDS_OF_DOUBT = 20_000_000
kept_import._SECONDS_KEPT = int(os.environ["SECONDS_KEPT"])

def preload():
    import package

code, (given,) = kept_import.KeptImport("a test").run(preload, sys.argv[1], [os.dup(1)])
from package import IMPORTER, OPTIONAL, WORD, later
exec(code)
seen = IMPORTER != os.getpid(), WORD, OPTIONAL, later.WORD, os.getcwd(), os.getenv("MAX_JOBS")
os.write(given, json.dumps(seen).encode())
"""
PACKAGE = """
import os
IMPORTER = os.getpid()
from word import WORD
try:
    from optional import OPTIONAL
except ImportError:
    OPTIONAL = None
"""


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.variables = environment(
            CGCHECK_KEEP_IMPORT="1", CGCHECK_CACHE=str(folder / ("long" * 30)), SECONDS_KEPT="60"
        )
        self.variables["PYTHONPATH"] += f":{folder}/first:{folder}/second"
        self.variables["PYTHONDONTWRITEBYTECODE"] = "1"
        self.write("first/package/__init__.py", PACKAGE)
        self.write("first/package/later.py", "WORD = 'old'")
        self.write("second/word.py", "WORD = 'old'")

    def write(self, name, text):
        """As many editors do, through a second file."""
        (file := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (draft := file.with_name(f"{file.name}~")).write_text(text)
        draft.replace(file)
        time.sleep(0.05)

    def start(self, code="", folder=None, **more):
        command = [sys.executable, "-P", "-c", PROGRAM, code]
        return start(command, folder or self.folder, self.variables | more)

    def run(self, *arguments, **more):
        status, output = finish(self.start(*arguments, **more))
        assert status == 0, output
        return json.loads(output)

    @property
    def sockets(self):
        return list(self.folder.glob("*/cgcheck/kept-imports-*/*"))

    def warm_up(self):
        assert not self.run()[0]
        until(lambda: self.sockets)

    def end_the_templates(self):
        for socket in self.sockets:
            socket.unlink(missing_ok=True)
        return not marked(self.variables)


@pytest.fixture
def project(tmp_path):
    yield (made := Project(tmp_path))
    until(made.end_the_templates)


def test_a_second_run_is_a_fork_with_its_own_folder_variables_and_later_modules(project, tmp_path):
    project.warm_up()
    project.write("first/package/later.py", "WORD = 'new'")
    seen = project.run("", tmp_path / "second", MAX_JOBS="7")
    assert seen == [True, "old", None, "new", str(tmp_path / "second"), "7"]


@pytest.mark.parametrize(
    ("file", "text", "words"),
    [
        ("second/word.py", "WORD = 'new'", ["new", None]),
        ("first/word.py", "WORD = 'new'", ["new", None]),
        ("second/optional.py", "OPTIONAL = 'new'", ["old", "new"]),
        ("second/mine-1.dist-info/METADATA", "", ["old", None]),
    ],
    ids=["edited", "hidden by a new module", "an optional module", "an installation"],
)
def test_a_change_that_the_import_could_see_ends_the_template(project, file, text, words):
    project.warm_up()
    project.write(file, text)
    assert project.run()[:3] == [False, *words]


def test_a_module_that_could_not_be_imported_is_tried_again_after_its_repair(project):
    project.write("second/optional.py", "import absent")
    project.warm_up()
    project.write("second/optional.py", "OPTIONAL = 'new'")
    assert project.run()[:3] == [False, "old", "new"]


def test_an_import_is_not_kept_if_a_file_was_saved_while_it_ran(project):
    project.write("second/word.py", "WORD = 'old'; open(__file__, 'w').write('WORD = \"new\"')")
    assert project.run()[1] == "old"
    until(lambda: not marked(project.variables))
    assert project.run()[:2] == [False, "new"]


def test_other_variables_get_their_own_import_and_only_three_are_kept(project):
    assert not any(project.run(VLLM_SOMETHING=str(number))[0] for number in range(5))
    until(lambda: len(marked(project.variables)) == 3)


def test_a_run_on_other_cores_gets_its_own_import(project):
    if len(cores := os.sched_getaffinity(0)) < 2:
        pytest.skip("it needs two cores")
    project.warm_up()
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert not project.run()[0]
    finally:
        os.sched_setaffinity(0, cores)


def test_a_folder_that_others_can_enter_is_not_used(project):
    project.warm_up()
    project.sockets[0].parent.chmod(0o755)
    assert not project.run()[0]


def test_a_template_ends_when_it_has_not_been_used_for_a_while(project):
    project.run(SECONDS_KEPT="0")
    until(lambda: not marked(project.variables))
    assert not project.sockets


def test_a_killed_template_is_replaced(project):
    project.warm_up()
    until(lambda: len(marked(project.variables)) == 1)
    marked(project.variables)[0].kill()
    until(lambda: not marked(project.variables))
    assert not project.run()[0]
    until(lambda: project.run()[0])


@pytest.mark.parametrize(
    ("code", "status"), [("sys.exit(3)", 3), ("os.kill(os.getpid(), 9)", -signal.SIGKILL)]
)
def test_a_run_ends_as_its_fork_does(project, code, status):
    project.warm_up()
    assert finish(project.start(f"assert IMPORTER != os.getpid(); {code}"))[0] == status


def test_a_fork_ends_when_its_run_is_killed(project):
    project.warm_up()
    process = project.start("print(os.getpid(), flush=True); time.sleep(600)")
    fork = psutil.Process(int(process.stdout.readline()))
    assert fork.pid != process.pid
    process.kill()
    finish(process)
    until(lambda: fork not in marked(project.variables))


@pytest.mark.parametrize(
    ("given", "terminal", "kept"), [("", True, "1"), ("", False, "0"), ("0", True, "0")]
)
def test_by_default_an_import_is_kept_only_at_a_terminal(monkeypatch, given, terminal, kept):
    monkeypatch.setenv(KEEP, given)
    monkeypatch.setattr(os, "isatty", lambda _: terminal)
    assert engine_variables()[KEEP] == kept


def test_another_word_is_refused(monkeypatch):
    monkeypatch.setenv(KEEP, "never")
    with pytest.raises(BadInput, match=f"{KEEP} 'never'.*0, 1"):
        engine_variables()

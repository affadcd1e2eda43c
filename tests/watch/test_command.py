"""`cgcheck watch` around commands that start no vLLM, and its plugin where it is off."""

import signal
import sys

import pytest

from tests.processes import CGCHECK, call, environment, finish, marked, start

WATCH = [*CGCHECK, "watch", "--"]


def python(code):
    return [sys.executable, "-c", code]


@pytest.mark.parametrize(
    ("code", "status"), [("exit(7)", 7), ("import os; os.kill(os.getpid(), 9)", 137), ("pass", 3)]
)
def test_it_fails_as_its_command_does_and_never_passes_if_nothing_was_watched(
    tmp_path, code, status
):
    ended, output = call([*WATCH, *python(code)], tmp_path)
    assert ended == status and "no vLLM worker was watched" in output
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_reaches_the_command(tmp_path, number):
    code = (
        f"import signal as s; s.signal({number}, lambda *_: exit(42)); print(flush=True); s.pause()"
    )
    process = start([*WATCH, *python(code)], tmp_path)
    process.stdout.readline()
    process.send_signal(number)
    assert finish(process)[0] == 42


def test_a_watch_that_is_killed_takes_its_command_and_that_one_s_children_along(tmp_path):
    variables = environment(cold=True)
    stubborn = "trap '' TERM; setsid sleep 900 & echo; sleep 1; sleep 900"
    process = start([*WATCH, "sh", "-c", stubborn], tmp_path, variables)
    process.stdout.readline()
    process.kill()
    process.communicate(timeout=60)  # Its output ends once they have all gone.
    assert not [each for each in marked(variables) if each.name() in ("sh", "sleep")]


@pytest.mark.parametrize(
    ("then", "status", "said"),
    [
        ("w.stepped(t.decodes(1), True); w.save(True)", 0, "0 findings in 1 step"),
        ("pass", 3, "error: no step ran"),
        ("w.stepped(t.decodes(1), True); w.turned_off('no')", 3, "error: watch turned itself off"),
    ],
)
def test_it_passes_only_if_a_worker_was_watched_to_its_end(tmp_path, then, status, said):
    worker = "import os, tests.watch.test_worker as t; w = t.worker(os.environ['CGCHECK_WATCH'])"
    ended, output = call([*WATCH, *python(f"{worker}; {then}")], tmp_path)
    assert ended == status and said in output


def test_the_command_gets_its_own_options_and_a_list_of_plugins_gets_this_one(tmp_path):
    code = "import os, sys; print(sys.argv[1:], os.environ['VLLM_PLUGINS'])"
    command = [*WATCH, *python(code), "--results", "--"]
    _, output = call(command, tmp_path, environment(VLLM_PLUGINS="mine"))
    assert "['--results', '--'] mine,cgcheck_watch" in output


@pytest.mark.parametrize(
    ("words", "cause"), [([], "name the command"), (["vlm"], "no command 'vlm'")]
)
def test_a_missing_command_is_refused(tmp_path, words, cause):
    status, output = call([*WATCH, *words], tmp_path)
    assert status == 2 and cause in output


def test_the_plugin_imports_nothing_else_while_it_is_off(tmp_path):
    code = (
        "import importlib, os, sys, typing; before = set(sys.modules); "
        "from cgcheck.watch.plugin import register; register(); "
        "print(sorted(set(sys.modules) - before))"
    )
    light = "core", "core.watching", "watch", "watch.plugin"
    assert (
        call(python(code), tmp_path)[1]
        == f"{['cgcheck', *(f'cgcheck.{name}' for name in light)]}\n"
    )


@pytest.mark.parametrize("number", ["0", "-1", "often", "diagnose", "9" * 5000])
def test_a_bad_number_of_steps_is_refused_before_the_command_runs(tmp_path, number):
    command = [*WATCH[:-1], f"--outputs={number}", "--", "touch", "ran"]
    status, output = call(command, tmp_path)
    assert status == 2 and "--outputs is" in output and not (tmp_path / "ran").exists()


def test_the_server_keeps_its_compile_cache_and_ray_s_actors_are_watched_too(tmp_path):
    code = (
        "from cgcheck.watch.plugin import register; register(); "
        "from vllm import envs; from vllm.ray.ray_env import get_env_vars_to_copy as copied; "
        "print('factors', envs.compile_factors()); "
        "print('copied', *sorted(name for name in copied() if 'CGCHECK' in name))"
    )
    variables = environment(cold=True)
    plain, watched = (call([*w, *python(code)], tmp_path, variables)[1] for w in ([], WATCH))
    (factors,) = (line for line in plain.splitlines() if line.startswith("factors {'"))
    assert {factors, "copied CGCHECK_WATCH CGCHECK_WATCH_OUTPUTS"} <= set(watched.splitlines())

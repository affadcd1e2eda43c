import shutil
import sys
import zipfile

import pytest

from cgcheck.process.kept_import import templates_folder
from tests.engines import launcher, start  # noqa: F401
from tests.processes import CHECKOUT
from tests.processes import call as call_process


def pytest_unconfigure(config):
    if not hasattr(config, "workerinput"):
        shutil.rmtree(templates_folder(), ignore_errors=True)


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A folder with the wheel installed."""
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    status, output = call_process(build, CHECKOUT)
    assert status == 0, output
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder / "site")
    return folder / "site"


@pytest.fixture
def cgcheck(capsys):
    """Runs a subcommand in this process, and gives its status and all that it printed."""
    from cgcheck.cli import main

    def call(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, "".join(capsys.readouterr())

    return call

import pytest

from tests.engines import launcher, start  # noqa: F401


@pytest.fixture
def cgcheck(capsys):
    """Runs a subcommand in this process, and gives its status and all that it printed."""
    from harness.cli import main

    def call(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, "".join(capsys.readouterr())

    return call

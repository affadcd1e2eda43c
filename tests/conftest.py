import pytest
from hypothesis import settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=200
)
settings.load_profile("seeded")


@pytest.fixture
def cgcheck(capsys):
    """Runs a subcommand in this process, and gives its status and all that it printed."""
    from harness.cli import main

    def call(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, "".join(capsys.readouterr())

    return call

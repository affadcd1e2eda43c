"""Makes `pytest --results /elsewhere` work in the checkout. Only editable installs load this."""

import os
import sys
from collections.abc import Generator
from pathlib import Path

import pytest

from cgcheck.planning.arguments import attach_paths

_CHECKOUT = Path(__file__).resolve().parents[2]


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    """By now pytest has chosen its root folder by the option's value, so it has to start over."""
    given = early_config.invocation_params
    attached = attach_paths(given.args)
    if given.dir.resolve() == _CHECKOUT != early_config.rootpath and attached != given.args:
        os.execv(sys.executable, [sys.executable, "-m", "pytest", *attached])
    return (yield)

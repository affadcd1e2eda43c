"""The pytest fixture."""

import pytest

from cgcheck.api.checks import Checker

_SHARED = pytest.StashKey[Checker]()


@pytest.fixture(scope="session")
def checker(pytestconfig: pytest.Config) -> Checker:
    """One `Checker` for all tests of this process, whichever modules import the fixture."""
    if _SHARED not in pytestconfig.stash:
        pytestconfig.stash[_SHARED] = shared = Checker()
        pytestconfig.add_cleanup(shared.close)
    return pytestconfig.stash[_SHARED]

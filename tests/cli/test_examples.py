import shutil

import pytest

from tests.processes import CHECKOUT, call


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed")
def test_the_example_workflow_passes_its_linter():
    assert call(["actionlint", "examples/ci/github-actions.yml"], CHECKOUT) == (0, "")

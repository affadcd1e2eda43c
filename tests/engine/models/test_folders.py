"""The cache of generated models."""

import pytest

from harness.engine.models.folders import model_folder
from tests.engines import SETUPS


@pytest.mark.parametrize("damage", [lambda file: file.write_bytes(b"12"), lambda f: f.unlink()])
def test_a_model_that_is_cut_short_or_lost_is_built_again(damage, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    weights = model_folder(SETUPS["llama"].model) / "model.safetensors"
    whole, made = weights.read_bytes(), weights.stat().st_mtime_ns
    assert (model_folder(SETUPS["llama"].model) / weights.name).stat().st_mtime_ns == made
    damage(weights)
    assert (model_folder(SETUPS["llama"].model) / weights.name).read_bytes() == whole

"""The cache of generated models."""

from pathlib import Path

import pytest

from cgcheck.engine.models.folders import model_folder
from tests.engines import SETUPS


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-100] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("damage", [lambda f: f.write_bytes(b"12"), Path.unlink, flip_a_bit])
def test_a_model_that_is_cut_short_lost_or_changed_is_built_again(damage, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    weights = model_folder(SETUPS["llama"].model) / "model.safetensors"
    whole, made = weights.read_bytes(), weights.stat().st_mtime_ns
    assert (model_folder(SETUPS["llama"].model) / weights.name).stat().st_mtime_ns == made
    damage(weights)
    assert (model_folder(SETUPS["llama"].model) / weights.name).read_bytes() == whole

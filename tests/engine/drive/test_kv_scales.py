from types import SimpleNamespace

import torch

from cgcheck.engine.drive.checkpoints import Checkpoints, Pauses
from cgcheck.engine.drive.kv_scales import set_kv_scales


def layer(cache_type):
    tensors = {
        f"_{name}": torch.ones(()) for name in ("k_scale", "v_scale", "k_scale_cpu", "v_scale_cpu")
    }
    return SimpleNamespace(
        kv_cache_dtype=cache_type, _k_scale_float=1.0, _v_scale_float=1.0, **tensors
    )


def test_every_other_fp8_layer_gets_scales_of_its_own_on_the_device_and_on_the_host():
    layers = [layer(cache_type) for cache_type in ("auto", "fp8", "fp8", "fp8_e4m3")]
    config = SimpleNamespace(static_forward_context=dict(enumerate(layers)))
    set_kv_scales(SimpleNamespace(compilation_config=config))
    assert [each._k_scale_float == each._v_scale_float == 1 for each in layers] == [True, False] * 2
    assert len({float(scale) for each in layers for scale in (each._k_scale, each._v_scale)}) == 5
    for each in layers:
        assert each._k_scale == each._k_scale_cpu == each._k_scale_float
        assert each._v_scale == each._v_scale_cpu == each._v_scale_float


def test_the_scales_come_back_after_a_reload_has_reset_them():
    only = layer("fp8")
    runner = SimpleNamespace(compilation_config=SimpleNamespace(static_forward_context={0: only}))
    set_kv_scales(runner)
    before = float(only._k_scale), only._v_scale_float

    def reload(*_, **__):
        vars(only).update(vars(layer("fp8")))

    core = SimpleNamespace(collective_rpc=reload, reset_prefix_cache=lambda: None)
    Pauses(core, runner, Checkpoints(("first", "second"))).go_through(["reload"])
    assert (float(only._k_scale), only._v_scale_float) == before

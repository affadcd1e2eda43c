"""Patches for the tests of `cgcheck watch`."""

from .catalogue import patch
from .tools import after_triton_build, capturing, change_triton_launch


@patch
def graph_gives_nan():
    def spoil(arguments):
        return {"q": arguments["q"] * float("nan")} if capturing() else {}

    change_triton_launch(spoil)


@patch
def metadata_that_cannot_be_walked():
    class Unreadable(dict):
        def items(self):
            return 1 / 0

    after_triton_build(lambda built: setattr(built, "extra", Unreadable()))


@patch
def drawn_weights():
    """Lets a server load a model that has no checkpoint, with `--load-format cgcheck`."""
    import cgcheck.engine.models.loading  # noqa: F401


@patch
def ranks_share_a_gpu():
    from vllm.config import ParallelConfig

    ParallelConfig.get_local_gpu_index = lambda *args, **kwargs: 0

"""Puts the KV cache into a known state that no request has a use for."""

import torch


class Cache:
    def __init__(self, layers: list[torch.Tensor]) -> None:
        self._layers = layers
        self._null_blocks = [layer[0].clone() for layer in layers]

    @torch.inference_mode()
    def scramble(self, seed: int) -> None:
        """Fills it as long-gone requests would have.

        Zeros would hide a read beyond a request's end, and the last pass's keys a missing write.
        The null block gets back what the start left there, so no case inherits another's fault.
        """
        seeded = torch.Generator(self._layers[0].device).manual_seed(seed)
        for layer, null_block in zip(self._layers, self._null_blocks, strict=True):
            layer.normal_(generator=seeded)
            layer[0] = null_block

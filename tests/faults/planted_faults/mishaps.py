"""Ways for an engine to die on one batch."""

import ctypes
import time

from .catalogue import patch
from .tools import after_triton_build

UNLUCKY_LENGTH = 13


def on_unlucky_decode(action):
    def check(metadata):
        if metadata.max_query_len == 1 and UNLUCKY_LENGTH in metadata.seq_lens.tolist():
            action()

    after_triton_build(check)


@patch
def segfault_on_one_batch():
    on_unlucky_decode(lambda: ctypes.string_at(0))


@patch
def exception_on_one_batch():
    on_unlucky_decode(lambda: [][0])


@patch
def endless_wait_on_one_batch():
    on_unlucky_decode(lambda: time.sleep(3600))

"""Holding a stream, with a driver that runs the host's function at once."""

import ctypes
from types import SimpleNamespace

import pytest
import torch

from cgcheck.core.errors import BrokenRun
from cgcheck.engine.drive import waiting


def test_a_stream_is_held_by_a_sleep_of_the_host_and_by_no_kernel(monkeypatch):
    launched, statuses, libc = [], [0, 1], ctypes.CDLL(None)

    def launch(stream, function, argument):
        launched.append((stream.value, function, argument.value, function(argument)))
        return statuses.pop(0)

    driver = SimpleNamespace(cuLaunchHostFunc=launch)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver if name else libc)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=7))
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda: None)
    waiting.hold_the_stream(0.002)
    assert launched == [(7, libc.usleep, 2000, 0)]
    with pytest.raises(BrokenRun, match="status 1"):
        waiting.hold_the_stream(0.002)

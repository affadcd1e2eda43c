"""Hypothesis, made quick and repeatable. Not in conftest.py, which the matrix may load too."""

from hypothesis import given, settings

__all__ = ["given"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=200)
settings.load_profile("seeded")

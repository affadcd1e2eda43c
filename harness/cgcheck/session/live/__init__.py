"""Judges the steps of a server that vLLM itself drives, for `watch` and `diagnose --real`."""

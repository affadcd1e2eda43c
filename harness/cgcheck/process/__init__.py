"""Starts, forks, times and ends child processes. It knows nothing of vLLM."""

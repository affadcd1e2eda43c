"""Runs in a child process, and holds all knowledge of vLLM's internals."""

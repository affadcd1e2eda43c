"""Reruns the steps of a worker that serves real requests, and leaves it as it was."""

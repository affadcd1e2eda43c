"""Observes a worker that serves real requests: cheaply, and without keeping any tensor."""

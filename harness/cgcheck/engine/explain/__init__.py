"""Runs a failed scenario again, to find the cause of its first wrong step and to save it."""

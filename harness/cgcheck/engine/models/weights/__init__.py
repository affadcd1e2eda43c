"""Random weights, such that a small attention error is a large one."""

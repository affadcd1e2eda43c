"""Shows a run, or the difference between two. Imports neither torch nor vLLM."""

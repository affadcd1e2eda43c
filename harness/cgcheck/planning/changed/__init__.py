"""`--changed`: which engines a diff of vLLM can affect."""

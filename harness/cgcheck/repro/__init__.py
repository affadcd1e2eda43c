"""`cgcheck repro`: a failure as a script that needs only vLLM, and as the text of an issue."""

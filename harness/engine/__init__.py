"""The engine's process, and all knowledge of vLLM's internals.

`launcher`, `client` and `messages` run in pytest's processes, and import neither torch nor vLLM.
"""

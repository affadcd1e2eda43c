"""Asks vLLM what a `vllm serve` line means."""

"""Runs vLLM's GPU runner and Triton kernels on CPU tensors. Only the device differs."""

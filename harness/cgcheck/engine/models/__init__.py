"""Tiny models with random weights, and what Transformers computes with them."""

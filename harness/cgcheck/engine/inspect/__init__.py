"""Looks inside a step: audits the cache, and reruns the step with poison."""

"""The evidence of the deep checks: audits of the cache, and reruns of a step."""

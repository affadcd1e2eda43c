"""`cgcheck diagnose`: checks a shrunk twin of a deployment, and looks for flags that pass."""

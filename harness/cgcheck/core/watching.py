"""The variables that turn cgcheck's plugin on in a server. Every vLLM process imports this."""

PLUGIN = "cgcheck_watch"
FOLDER = "CGCHECK_WATCH"
"""The folder for the results. Without it, the plugin does nothing."""
OUTPUTS = "CGCHECK_WATCH_OUTPUTS"
"""N, to rerun one graph step in N."""
THOROUGH = "diagnose"
"""In place of N, for the server of `diagnose --real`, which gets every check at every step."""
DEFAULT_OUTPUTS = 1000
MOST_OUTPUTS = 1_000_000_000

"""`cgcheck watch`: checks the replays of a real server as they happen."""

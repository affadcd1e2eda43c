"""Plain data that every other folder shares, and the files that hold it."""

"""What a case runs: the batch grammar, the short and the long form, and their files."""

"""The result file, known failures, and what is done with both."""

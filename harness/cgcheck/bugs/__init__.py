"""The records of known bugs, and the one matcher that says what they excuse."""

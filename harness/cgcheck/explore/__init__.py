"""`cgcheck explore`: generates scenarios, and shrinks those that fail."""

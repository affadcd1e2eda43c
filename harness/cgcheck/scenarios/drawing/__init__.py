"""Draws scenarios at random, for whoever explores an engine."""

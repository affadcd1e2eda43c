"""Turns the options, the matrix and the machine into engines and their cases."""

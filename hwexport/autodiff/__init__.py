"""Adds gradients to a float graph."""

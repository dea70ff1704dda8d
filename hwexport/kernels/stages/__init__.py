"""Kernel stages: the code generators for each kind of fusion group."""

"""Measurements of speed, size and accuracy. docs/benchmarks.md has the method and the figures."""

"""Differential testing on seeded random models. See docs/testing.md."""

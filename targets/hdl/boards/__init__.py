"""Whole designs for boards: what surrounds the core, how it is built, and the host's drivers."""

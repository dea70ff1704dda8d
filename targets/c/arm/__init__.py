"""Arm: the layers for NEON and the Cortex-M4, and an emulator that runs them anywhere."""

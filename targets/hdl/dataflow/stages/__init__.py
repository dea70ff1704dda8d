"""The stages of a pipeline. Each states its timing and its cost, and builds its own logic."""

"""Designs that keep their weights in external memory, and share one engine between layers."""

"""Designs that take a whole sample every cycle, with their weights wired in as shifts and adds."""

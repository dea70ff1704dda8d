"""A folded design: streaming stages, the network that joins them, and its timing model."""

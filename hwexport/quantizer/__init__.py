"""From the real graph to the integer graph."""

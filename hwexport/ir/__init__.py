"""The real and the integer graph: structure, operators, meaning and file format."""

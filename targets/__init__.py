"""The back ends. Each compiles the integer graph to an export folder, and runs that folder."""

"""The two back ends. Each reads the integer graph, and nothing else of the compiler."""

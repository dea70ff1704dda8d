"""The graph IR, shared by the float graph and the integer graph.

It holds the data structures, the operators, a verifier, a NumPy interpreter and the `.hwx` file.
"""

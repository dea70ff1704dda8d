"""Turns the integer graph into compute kernels, for any target that runs them.

The graph is cut into fusion groups. Each group gets a schedule, and each stored tensor a place in
memory. `codegen` then writes the kernel IR, which a target renders in its own language.
"""

"""Compiles the integer graph to compute kernels, in an IR that knows no target.

`program.build_program` runs these phases:

1. `fusion` cuts the graph into fusion groups, each of which stores one tensor.
   `layer_fusion` can then join adjacent groups, for a GPU.
2. `storage` gives each stored tensor its offset in the arena.
3. `choices` picks a schedule for each group, and makes the group's kernel stage (`stages`).
4. `dispatches` has the stages emit the kernel IR (`codegen`), which a target's renderer translates.
"""

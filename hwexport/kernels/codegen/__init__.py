"""The kernel IR (`ir`), its builder, and the code for integers, indices, memory and elements."""

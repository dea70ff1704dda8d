"""SPIR-V compute kernels for an integer graph, and a Vulkan runtime for them."""

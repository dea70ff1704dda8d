"""Runs SPIR-V kernels through Vulkan."""

"""FPGA families and parts, and what logic and memory cost on them."""

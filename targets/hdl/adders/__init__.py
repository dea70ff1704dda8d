"""Adder graphs and compressor trees, as bit-level circuits that are pipelined afterwards."""

"""A streaming pipeline for an integer graph: its plan, its timing and its Verilog."""

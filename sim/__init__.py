"""Runs exported Verilog, as it is on disk, in a simulator."""

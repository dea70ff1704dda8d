"""Yosys and nextpnr: writes Verilog, synthesises it, and routes it."""

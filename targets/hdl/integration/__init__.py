"""What a hardware engineer needs beside the Verilog: benches, scripts, host code and a guide."""

"""conifer's VHDL for a binary classifier, as Verilog from GHDL. It runs in its own process:

python -m benchmarks.conifer_design MODEL.onnx FOLDER BITS INTEGER_BITS
"""

import math
import subprocess
import sys
from pathlib import Path

import conifer
import onnx

path, folder = sys.argv[1:3]
bits, whole = map(int, sys.argv[3:])


class Truncating:
    """Rounds as ap_fixed does. conifer's own class needs AMD's C++ headers for that."""

    width = bits
    integer_bits = whole
    fractional_bits = bits - whole

    def __init__(self, precision):
        pass

    def to_int(self, x):
        return math.floor(x * 2 ** (bits - whole))


conifer.backends.vhdl.writer.FixedPointConverter = Truncating
settings = {"OutputDir": folder, "Precision": f"ap_fixed<{bits},{whole}>"}
config = conifer.backends.vhdl.auto_config() | settings
conifer.converters.convert_from_onnx(onnx.load(path), config).write()
units = "Constants", "Split", "Types", "Tree", "AddReduce", "Arrays0", "BDT", "BDTTop"
sources = (f"firmware/{unit}.vhd" for unit in units)
command = "ghdl", "--synth", "--std=08", "--work=BDT", "--out=verilog", *sources, "-e", "BDTTop"
verilog = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout
# GHDL 2.0 leaves the unassigned part of a signal floating, where VHDL keeps its initial zeros.
(Path(folder) / "peer.v").write_text(verilog.replace("'bZ}", "'b0}"))

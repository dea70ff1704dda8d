"""alkaid's Verilog for a model of dense layers, through its public API. It runs in its own process:

python -m benchmarks.alkaid_design MODEL.hwx FOLDER LATENCY DELAY_CONSTRAINT
"""

import sys
from pathlib import Path

import numpy as np
from alkaid.codegen import RTLModel
from alkaid.trace import FVArray, HWConfig, trace

from hwexport.bundle.folder import read_hwx
from hwexport.ir.ops.reductions import Conv

path, folder, latency, constraint = sys.argv[1:]
graph = read_hwx(Path(path)).graph
(port,) = graph.inputs
signed = int(port.bounds.signed)
ones = np.ones(port.size, int)
settings = {"hwconf": HWConfig(1, -1, -1), "solver_options": {"hard_dc": int(constraint)}}
x = y = FVArray.from_kif(signed * ones, (port.bounds.bits - signed) * ones, 0 * ones, **settings)
for node in graph.nodes:
    op = node.op
    if isinstance(op, Conv):
        y = y @ op.weights[:, 0].T.astype(np.float64)
    else:  # it has no rounding to even, so it gets the cheaper half-up
        y = (y * op.multipliers[0] + op.bias.astype(np.float64)) * 2.0 ** -int(op.shift)
        if op.shift:
            y = y.relu().quantize(0, node.output.bounds.bits, 0, "SAT", "RND")
logic = trace(x, y)
RTLModel(logic, folder, "peer", n_stages=int(latency) - 1, ternary_fuse=False).write()

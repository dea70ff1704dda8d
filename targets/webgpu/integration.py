"""The files of a WebGPU export that a browser needs besides the kernels, and the README's guide."""

from importlib import resources

import numpy as np

from hwexport.bundle.folder import Files
from hwexport.io.samples import npz_bytes
from hwexport.ir.cost import macs
from hwexport.ir.graph import Array
from hwexport.ir.model import Model
from hwexport.ir.stimuli import stimuli
from hwexport.kernels.plans import FOLDER
from hwexport.targets.base import ReferenceRunner

CHECK_FILE = "demo/check.npz"
DOT_FILE = f"{FOLDER}/dot.wgsl"
_PLACES = {
    "index.html": "index.html",
    "model.js": "model.js",
    "model.d.ts": "model.d.ts",
    "ports.js": "ports.js",
    "dot.wgsl": DOT_FILE,
    **{name: f"demo/{name}" for name in ("page.js", "samples.js", "images.js", "results.js")},
}
_MOST_CHECKS = 8
_CHECK_ELEMENTS = 1 << 19
_CHECK_MACS = 1 << 30
"""Visitors download the check, and the export computes it. So a large model has fewer samples."""

_GUIDE = """\
## The demo page

Serve this folder, and open <http://localhost:8000>. Browsers offer WebGPU only to pages from
`localhost` or over HTTPS.

```sh
python -m http.server --bind 127.0.0.1 8000
```

The page takes an image or a file of samples, and checks the bits on the visitor's GPU.

## In your own page

`model.js` is an ES module with no dependency, and `model.d.ts` describes it. It needs `ports.js`,
`manifest.json` and `kernels/` beside it. Nothing else has to be published.

```js
import { load } from "./model.js";

const model = await load();
const [input] = model.inputs;
const outputs = await model.run({ [input.name]: new Float32Array(input.size) });
model.close();
```

Inputs and outputs are flat arrays of real values, row-major in the ONNX shapes, with any number of
samples one after another.

If a bundler moves the module away from the other files, pass their folder: `load({ url })`.
With no WebGPU, or after the device is lost, you get a `ModelError` whose `reason` says so.
"""

_STATE_GUIDE = """
This export keeps a state from each sample to the next, so give it the samples in order.
`model.reset()` starts afresh.
"""


def _narrowed(codes: Array) -> Array:
    limits = (np.iinfo(np.dtype(kind)) for kind in ("i1", "u1", "<i2", "<u2", "<i4", "<i8"))
    return codes.astype(
        next(x.dtype for x in limits if x.min <= codes.min() <= codes.max() <= x.max)
    )


def _check(model: Model) -> bytes:
    """Input codes and the reference's output codes, by the ports' numbers."""
    elements = sum(x.size for x in model.port_values)
    work = sum(map(macs, model.graph.nodes)) + 1
    count = min(_CHECK_ELEMENTS // elements, _CHECK_MACS // work, _MOST_CHECKS)
    inputs = stimuli(model, max(count, 2 if model.states else 1))
    outputs = ReferenceRunner(model).run(inputs)
    arrays = {}
    for side, ports, codes in ("input", model.inputs, inputs), ("output", model.outputs, outputs):
        for number, (port, array) in enumerate(zip(ports, codes)):
            arrays[f"{side}{number}"] = np.ascontiguousarray(_narrowed(port.restore(array)))
    return npz_bytes(arrays)


def web_files(model: Model) -> Files:
    """The scripts and the page are the same for every model. They read its names as data."""
    folder = resources.files("hwexport.targets.webgpu") / "web"
    files = {place: (folder / name).read_text("utf-8").encode() for name, place in _PLACES.items()}
    return files | {CHECK_FILE: _check(model)}


def guide(model: Model) -> str:
    return _GUIDE + _STATE_GUIDE if model.states else _GUIDE

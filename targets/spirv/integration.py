"""The integration files of a SPIR-V export: the C host, and the README's part on using it."""

import re
from importlib import resources

from hwexport.targets.spirv.plan import Plan

_HOST = "hwexport.h", "hwexport.c", "example.c"

_GUIDE = """\
## Running it from C or C++

Profile `{profile}` needs {needs}. A run takes {batch}.

`host/` has a C99 host that needs only Vulkan's loader and headers. `hwexport.h` describes its
functions, which take and give real values in the ONNX shapes.

```sh
cc -std=c99 -O2 host/example.c host/hwexport.c -lvulkan -lm -o example
./example .
```

With Homebrew's Vulkan on macOS, add `-I$(brew --prefix)/include -L$(brew --prefix)/lib`.

## Writing a host of your own

`kernels/plan.json` has the sizes, the device `features` to enable, and the dispatches.

1. Make the arena, a buffer of `arena_bytes`, and load `kernels/weights.bin` into a second buffer.
2. Make a compute pipeline from each dispatch's `file`. The entry point is `main`. If the dispatch
   has a `subgroup_size`, require full subgroups, and that size unless the device has no other.
   Dispatches that name the same file can share a pipeline.
3. Push three 64-bit constants: with `device_addresses` the weights' address and the arena's, or
   else two zeros, and then the iteration, which starts as zero.
4. Record the dispatches in order with their `groups`, and a memory barrier after each. A dispatch's
   `bindings` are the storage buffers of set 0, in order. One with a `repeat` starts a run of
   `dispatches` that is recorded `times` times over, with iterations 0, 1, 2 and so on.
5. For a run, write the inputs into the arena, submit, wait, and read the outputs.

A GPU's driver resets it if one submission takes too long, on some after half a second. You can end
a submission after any dispatch, and cut a dispatch anywhere with `vkCmdDispatchBase`.

A port is a matrix of `rows` by `channels` codes of `bits` each, little-endian, from the 32-bit word
`offset_words` on. With `lanes = max(32 / bits, 1)` and `planes = ceil(channels / lanes)`, the code
at (row, channel) is element `cell * lanes + channel % lanes`. The cell is
`(channel / lanes) * rows + row`, or `row * planes + channel / lanes` if the port is `interleaved`.
Input codes must lie in their range.
"""

_STATE_GUIDE = """
## The state

This export keeps a state from each run to the next, so give it the samples in order.
`hwexport_reset` starts afresh.

For a host of your own: the plan's `states` has an initial code for each state, and its `inputs` and
`outputs` each end with a region for each. At the start, fill a state's input with its code. After
the last dispatch of a run, copy the bytes of its output to its input.
"""


def _amalgamated(name: str) -> str:
    """The source with its `.inc` parts pasted in, so that users compile a single file."""
    text = (resources.files("hwexport.targets.spirv") / "host" / name).read_text("utf-8")
    return re.sub(r'#include "(\w+\.inc)"\n', lambda found: _amalgamated(found[1]), text)


def host_files() -> dict[str, bytes]:
    return {f"host/{name}": _amalgamated(name).encode() for name in _HOST}


def guide(plan: Plan) -> str:
    features = ", ".join(f"`{name}`" for name in sorted(plan.needs))
    text = _GUIDE + _STATE_GUIDE if plan.states else _GUIDE
    return text.format(
        profile=plan.profile,
        needs=f"the Vulkan features {features}" if features else "only Vulkan 1.1",
        batch="one sample" if plan.batch == 1 else f"{plan.batch} samples, one after another",
    )

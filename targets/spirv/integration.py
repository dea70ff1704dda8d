"""The integration files of a SPIR-V export: the C host, and the README's part on using it."""

import re
import struct
import textwrap
from functools import cache
from importlib import resources

from hwexport.kernels import ports
from hwexport.targets.spirv.plan import Plan
from hwexport.targets.spirv.renderer import render
from hwexport.targets.training import c_source
from hwexport.tools.locate import tool_folder

_HOST = "hwexport.h", "hwexport.c", "example.c", "CMakeLists.txt", "examples/camera.c"
"""`host/*.c` must stay one program, since users build it so."""

_GUIDE = """\
## Running it from C or C++

Profile `{profile}` needs {needs}. A run takes {batch}.

`host/` has a C99 host that needs only Vulkan's loader and headers. `hwexport.h` describes its
functions, which take and give real values in the ONNX shapes. `example.c` runs files of floats, and
`examples/camera.c` runs a camera's bytes, with frames that overlap.

If the system has no Vulkan, these lines use the one from `hwexport tools install`:

```sh
export VULKAN_SDK="${{VULKAN_SDK:-${{XDG_CACHE_HOME:-$HOME/.cache}}/hwexport/{tools}}}"
export VK_ADD_DRIVER_FILES="$VULKAN_SDK/share/vulkan/icd.d"
```

On macOS, that folder is in `~/Library/Caches`. For Homebrew's Vulkan, set `VULKAN_SDK` to
`$(brew --prefix)`. Then build with the compiler alone. Your program can replace `example.c`:

```sh
cc -std=c99 -O2 -Ihost -I"$VULKAN_SDK/include" host/example.c host/hwexport.c -o example \\
    -L"$VULKAN_SDK/lib" -Wl,-rpath,"$VULKAN_SDK/lib" -lvulkan -lm
./example .
```

Or use CMake. The top of `host/CMakeLists.txt` shows how to add it to your own project.

```sh
cmake -S host -B build -DCMAKE_BUILD_TYPE=Release
cmake --build build
./build/example .
```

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

_TRAINING_GUIDE = """
## Training

The weights stay on the device, and `hwexport_run` uses them as they are now.

```c
hwexport_restore_file(model, "model.ckpt");  /* if there is one */
if (!hwexport_train(model, count, inputs, labels, hwexport_training_of(model)->rate, &loss))
    hwexport_save_file(model, "model.ckpt");
```

For a host of your own: `kernels/variables.bin` is a checkpoint, whose codes go to the regions in
the plan's `training.variables`. `training.step` adds one sample to the batch, and `training.update`
ends it. Each has its own ports and dispatches, and then `copies` of words within the arena.
"""


def _words(name: str, code: bytes) -> str:
    numbers = ", ".join(str(word) for (word,) in struct.iter_unpack("<I", code))
    lines = textwrap.fill(numbers, 110, initial_indent="    ", subsequent_indent="    ")
    return f"static const uint32_t {name}[] = {{\n{lines}\n}};\n"


@cache
def _port_kernels() -> str:
    """The port kernels as SPIR-V in C arrays, with the declarations that must agree with them."""
    numbers = "WORKGROUP_SIZE", "GRID_WIDTH", "MAX_AXES", "MAX_LEVEL_BITS"
    constants = ", ".join(f"{name} = {getattr(ports, name)}" for name in numbers)
    methods = ", ".join(f"{method.name} = {method.value}" for method in ports.ConversionMethod)
    fields = *ports.PortArguments._fields, "sizes[MAX_AXES]", "strides[MAX_AXES]"
    members = "".join(f"    uint32_t {field};\n" for field in fields)
    return (
        "/* Generated from hwexport/kernels/ports.py, which describes them. */\n"
        f"enum {{ {constants} }};\nenum {{ {methods} }};\n"
        f"typedef struct {{\n{members}}} PortArguments;\n"
        + _words("pack_kernel", render(ports.pack_kernel(), specialized=True).code)
        + _words("unpack_kernel", render(ports.unpack_kernel(), specialized=True).code)
    )


def _amalgamated(name: str) -> str:
    """The source with its `.inc` parts pasted in, so that users compile a single file."""
    if name == "port_kernels.inc":
        return _port_kernels()
    if name in ("storage.inc", "crc32.inc", "checkpoint.inc"):
        return c_source(name)
    text = (resources.files("hwexport.targets.spirv") / "host" / name).read_text("utf-8")
    return re.sub(r'#include "(\w+\.inc)"\n', lambda found: _amalgamated(found[1]), text)


def host_files() -> dict[str, bytes]:
    return {f"host/{path}": _amalgamated(path.split("/")[-1]).encode() for path in _HOST}


def guide(plan: Plan) -> str:
    features = ", ".join(f"`{name}`" for name in sorted(plan.needs))
    text = _GUIDE + _STATE_GUIDE if plan.states else _GUIDE
    text += _TRAINING_GUIDE if plan.training else ""
    return text.format(
        profile=plan.profile,
        tools=tool_folder().name,
        needs=f"the Vulkan features {features}" if features else "only Vulkan 1.1",
        batch="one sample" if plan.batch == 1 else f"{plan.batch} samples, one after another",
    )

"""Builds C exports as programs of their own, under the address and undefined-behaviour sanitizers.

`python -m tests.support.native FIRST COUNT` checks that many random graphs on every path.
"""

import atexit
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from hwexport.io.swap import write_files
from hwexport.ir.stimuli import stimuli
from hwexport.targets.base import ReferenceRunner
from hwexport.targets.c.cpus import CPUS, runs_here
from hwexport.targets.c.export import export_c
from hwexport.targets.c.figures import WEIGHTS_FILE, source_files
from hwexport.targets.c.ports import value_dtype
from tests.support.random_graphs import random_graph
from tests.support.random_scans import random_scan
from tests.support.targets import plain_model

WARNINGS = "-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Werror"
STRICT = "-std=c99", *WARNINGS
SANITIZED = "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"
PATHS = "portable", "avx2", "avx512"

# Each buffer has its exact size, and the arena starts as garbage. Codes come first, then values.
_DRIVER = """
#include <stdio.h>
#include <stdlib.h>
#include "src/hwx_net.h"
static void *take(size_t size) {{
    void *p = malloc(size);
    if (fread(p, 1, size, stdin) != size) exit(3);
    return p;
}}
int main(void) {{
    const size_t sizes[] = {{{sizes}}}, offsets[] = {{{offsets}}};
    const size_t value_sizes[] = {{{value_sizes}}};
    void *p[{ports}];
    char *arena = malloc(NET_ARENA_BYTES);
    void *weights = take({weights});
    memset(arena, 0xA5, NET_ARENA_BYTES);
    {init};
    for (int n = 0; n < {samples}; n++) {{
        for (int i = 0; i < {inputs}; i++)
            if (fread(arena + offsets[i], 1, sizes[i], stdin) != sizes[i]) return 3;
        net_run(arena);
        for (int i = {inputs}; i < {ports}; i++) fwrite(arena + offsets[i], 1, sizes[i], stdout);
    }}
    net_reset(arena);
    for (int n = 0; n < {samples}; n++) {{
        for (int i = 0; i < {ports}; i++) p[i] = (i < {inputs} ? take : malloc)(value_sizes[i]);
        net_infer(arena, {pointers});
        for (int i = {inputs}; i < {ports}; i++) fwrite(p[i], 1, value_sizes[i], stdout);
        for (int i = 0; i < {ports}; i++) free(p[i]);
    }}
    free(weights);
    free(arena);
    return 0;
}}
"""


@cache
def _precompiled(flags):
    """immintrin.h takes longer to parse than a small model takes to compile."""
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    (header := Path(folder.name, "intrinsics.h")).write_text("#include <immintrin.h>\n")
    subprocess.run(["cc", *flags, header], check=True)
    return "-include", header


def _sanitizing_compiler(cpu, tuned):
    flags = *SANITIZED, *CPUS[cpu].flags * tuned
    header = _precompiled((*STRICT, *flags)) if tuned and cpu.startswith("avx") else ()
    return "cc", *flags, *header


def _value_dtype(port):
    return np.dtype(value_dtype(port))


def _values(model, codes):
    """Values on, between and beyond the codes, as the ports' C types."""
    generator = np.random.default_rng(0)
    values = {}
    for port, x in zip(model.inputs, codes):
        if port.dtype.startswith("float"):
            moved = x + generator.choice([0, 0.5, -0.5, 0.3, 3, -3], x.shape)
            real = port.real(moved).astype(_value_dtype(port))
        else:
            real = port.decode(x).astype(_value_dtype(port))
        values[port.name] = np.ascontiguousarray(port.restore(real))
    return values


def _by_sample(arrays):
    return b"".join(x.tobytes() for sample in zip(*arrays) for x in sample)


def _encoded(model, values):
    """`Port.encode` goes through doubles, which cannot hold every integer that a port can."""
    codes = model.encode(values)
    for n, (port, x) in enumerate(zip(model.inputs, model.arrange(values))):
        if port.dtype.endswith("int64") and (port.scale, port.zero_point) == (1, 0):
            codes[n] = x
    return codes


def _decoded(port, codes):
    real = port.real(codes) if port.dtype == "float16" else port.decode(codes)
    return np.ascontiguousarray(port.restore(real.astype(_value_dtype(port))))


def check_c(model, cpu, inputs=None, tuned=True, compiler=None, emulator=()):
    """The codes of `net_run` and the values of `net_infer` must be the reference's.

    Without `tuned`, or on a machine that lacks the instructions, the fallback runs. A `compiler`
    for another processor is a command with its flags, and its program runs in the `emulator`.
    """
    tuned = tuned and runs_here(CPUS[cpu])
    inputs = stimuli(model, 7) if inputs is None else inputs
    exported = export_c(model, CPUS[cpu], "net")
    count = len(model.inputs)
    tensors = model.port_values
    ports = (*model.inputs, *model.outputs)
    weights = exported.files.get(WEIGHTS_FILE, b"")
    driver = _DRIVER.format(
        sizes=",".join(str(x.size * x.bounds.dtype.itemsize) for x in tensors),
        offsets=",".join(str(packing["offset_bytes"]) for packing in exported.packings),
        value_sizes=",".join(
            str(x.size * _value_dtype(port).itemsize) for port, x in zip(ports, tensors)
        ),
        ports=len(ports),
        inputs=count,
        samples=len(inputs[0]),
        weights=len(weights),
        init=f"if (net_init(arena, weights, {len(weights)})) return 4"
        if weights
        else "net_init(arena)",
        pointers=", ".join(f"p[{n}]" for n in range(len(ports))),
    )
    values = _values(model, inputs)
    codes = [*inputs, *ReferenceRunner(model).run(inputs)]
    codes = [array.astype(x.bounds.dtype) for array, x in zip(codes, tensors)]
    with np.errstate(over="ignore"):
        outputs = ReferenceRunner(model).run(_encoded(model, values))
        results = list(map(_decoded, model.outputs, outputs))
    with tempfile.TemporaryDirectory() as work:
        units = ["driver.c", *source_files("net", bool(weights))]
        whole = "".join(f'#include "{unit}"\n' for unit in units)  # one unit compiles faster
        write_files(
            Path(work), exported.files | {"driver.c": driver.encode(), "all.c": whole.encode()}
        )
        command = *(compiler or _sanitizing_compiler(cpu, tuned)), *STRICT, "all.c"
        built = subprocess.run(command, cwd=work, capture_output=True, text=True)
        assert built.returncode == 0, built.stderr[:3000]
        given = weights + _by_sample(codes[:count]) + _by_sample(values.values())
        done = subprocess.run([*emulator, Path(work, "a.out")], input=given, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[:3000]
    expected = _by_sample(codes[count:])
    assert done.stdout[: len(expected)] == expected, f"{cpu} gives other codes"
    assert done.stdout[len(expected) :] == _by_sample(results), f"{cpu} gives other values"
    return exported


def main(first, count):
    for seed in range(first, first + count):
        graph = random_scan(seed) if seed % 5 == 0 else random_graph(seed)
        for cpu in PATHS:
            print(seed, cpu, flush=True)
            check_c(plain_model(graph), cpu)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

"""Compares what an export's files compute with the reference, bit for bit."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hwexport import engines
from hwexport.bundle.folder import MODEL, Export
from hwexport.bundle.manifest import digest
from hwexport.commands import exporting
from hwexport.config.gathering import restored
from hwexport.errors import TargetError, ToolError
from hwexport.ir.graph import Array
from hwexport.ir.model import Model
from hwexport.stored import read_plan
from hwexport.targets.spirv.vulkan import instance
from hwexport.tools.locate import find

DEFAULT_SAMPLES = {"vulkan": 64, "verilator": 8, "cocotb": 4, "icarus": 4}
_TIMED_SAMPLES = {"verilator": 6, "cocotb": 3, "icarus": 3}
_DATA_SUFFIXES = ".bin", ".hex", ".hwx"


def _compare(
    model: Model, expected: Sequence[Array], runs: dict[str, Sequence[Array]]
) -> dict[str, Any]:
    count = len(expected[0])
    truths = model.restore(expected)
    wrong = np.zeros(count, bool)
    first = None
    for condition, outputs in runs.items():
        for name, found in model.restore(outputs).items():
            differs = found[:count] != truths[name]
            wrong |= differs.reshape(count, -1).any(1)
            if differs.any():
                at = tuple(np.argwhere(differs)[0].tolist())
                if first is None or at[0] < first["sample"]:
                    place = {
                        "output": name,
                        "sample": at[0],
                        "index": list(at[1:]),
                        "run": condition,
                    }
                    first = {**place, "expected": int(truths[name][at]), "found": int(found[at])}
    return {"samples": count, "mismatches": int(wrong.sum()), "first_difference": first}


def _on_vulkan(
    export: Export, inputs: Sequence[Array], device: str | None
) -> tuple[list[Array], dict[str, Any]]:
    checks = []
    try:
        find("spirv-val")
    except ToolError:
        pass  # the comparison stands without it
    else:
        engines.validate_kernels(export, list(export.manifest.files))
        checks.append("spirv-val")
    validate = instance.can_validate()
    instance.complaints.clear()
    with engines.vulkan(export, device, validate) as runtime:
        outputs = engines.run_vulkan(runtime, inputs)
    if instance.complaints:
        raise TargetError(
            f"The Vulkan validation layer objects to {export.path}:\n{instance.complaints[0]}"
        )
    return outputs, {
        "device": runtime.device.name,
        "checks": checks + ["validation layer"] * validate,
    }


def _altered_data(export: Export) -> list[str]:
    """A changed weight may not show on these samples, so the data files are checked as well."""
    changed = [name for name in export.changed_files() if name.endswith(_DATA_SUFFIXES)]
    if not changed or MODEL in changed:
        return [f"{name} is not the file that was exported" for name in changed]
    manifest = export.manifest
    notes = []
    if manifest.target == "spirv":
        from hwexport.targets.spirv.compiler import compile_kernels

        plan = read_plan(export)
        _, files = compile_kernels(export.model.graph, plan.made_for, plan.batch, plan.tuning)
    else:
        options = restored(manifest.options, export.path)
        _, files = exporting.verilog_files(export.model, options, str(manifest.top), {}, {})
    for name in changed:
        if digest(files.get(name, b"")) != manifest.files[name]:  # another version wrote it
            notes.append(f"{name} is not the file that was exported")
            continue
        found = (export.path / name).read_bytes()
        expected = files.get(name, b"")
        unit = "line" if name.endswith(".hex") else "byte"
        ours, theirs = (d.lower().split() if unit == "line" else [*d] for d in (expected, found))
        pairs = enumerate(zip([*ours, "the end"], [*theirs, "the end"]), unit == "line")
        for at, (a, b) in pairs:
            if a != b:
                a, b = (x.decode(errors="replace") if isinstance(x, bytes) else x for x in (a, b))
                notes.append(f"{name}, {unit} {at}: expected {a}, found {b}")
                break
    return notes


def verify(
    export: Export, engine: str, inputs: Sequence[Array], device: str | None
) -> dict[str, Any]:
    if engine == "vulkan":
        outputs, figures = _on_vulkan(export, inputs, device)
        runs = {"vulkan": outputs}
    else:
        # The interval is that of a pipeline that has filled, which takes a few samples.
        order = np.arange(max(len(inputs[0]), _TIMED_SAMPLES[engine])) % len(inputs[0])
        full = engines.simulate(export, engine, [codes[order] for codes in inputs])
        runs = {
            "full rate": full.outputs,
            "stalls": engines.simulate(export, engine, inputs, seed=1).outputs,
        }
        figures = {
            "ii_cycles": int(full.finished[-1] - full.finished[-2]),
            "latency_cycles": int(full.finished[0] - full.started),
        }
    report = {
        "engine": engine,
        **_compare(export.model, engines.run_reference(export.model, inputs), dict(runs)),
        **figures,
    }
    altered = _altered_data(export)
    return {**report, "altered": altered, "passed": not (report["mismatches"] or altered)}

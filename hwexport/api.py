"""The commands as functions. Each returns what its command prints with `--json`."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hwexport import engines, timing
from hwexport.bundle import folder
from hwexport.bundle.manifest import Manifest, read_manifest
from hwexport.commands import exporting, recording, verification
from hwexport.commands.inspection import describe, list_nodes
from hwexport.config.gathering import gather, recorded, restored
from hwexport.config.options import (
    SPIRV_OPTIONS,
    VERILOG_OPTIONS,
    HardwareOptions,
    ModelOptions,
    Options,
    flag,
)
from hwexport.errors import InputError, Refusal
from hwexport.io.samples import input_codes, npz_bytes
from hwexport.io.swap import write_file
from hwexport.ir import hwx
from hwexport.ir.graph import Array
from hwexport.ir.model import Model
from hwexport.ir.names import identifier
from hwexport.ir.stimuli import stimuli
from hwexport.ir.text import format_graph
from hwexport.progress import working
from hwexport.stored import core_of
from hwexport.targets.spirv.vulkan.devices import choose_profile

AnyPath = str | os.PathLike[str]
Report = dict[str, Any]

_Made = tuple[Manifest, exporting.Files]
_WIDTHS = "widths.toml"
_log = logging.getLogger("hwexport")


def _logged(warnings: Sequence[str]) -> Sequence[str]:
    for warning in warnings:
        _log.warning(warning)
    return warnings


def _load(path: Path, options: Options, given: Mapping[str, Any]) -> tuple[Model, Report, str]:
    """The integer model, its description, and the config that `--min-sqnr` chose."""
    if path.suffix.lower() == ".hwx":
        _refuse_model_options(path, given)
        model = folder.read_hwx(path)
        config = ""
        found = {}
    else:
        from hwexport.compiler import compile_onnx  # it brings in onnx, which is slow to load

        compiled = compile_onnx(path, options)
        model = compiled.model
        config = compiled.config
        found = {"cross_validated_sqnr_db": compiled.choice.sqnr_db} if compiled.choice else {}
    _logged(model.warnings)
    return model, describe(model) | found, config


def _refuse_model_options(path: Path, given: Mapping[str, Any]) -> None:
    tables = gather({"layers": given.get("layers")}).layers.values()
    only_hardware = all(x.model_fields_set <= HardwareOptions.model_fields.keys() for x in tables)
    for name in ModelOptions.model_fields:
        if given.get(name) is not None and not (name == "layers" and only_hardware):
            raise InputError(
                f"{path} is quantized already, so {flag(name)} cannot apply. Use the ONNX file."
            )


def quantize(model: AnyPath, output: AnyPath, **options: Any) -> Report:
    """Save a model's integer graph as an `.hwx` file, which either target can export."""
    path = Path(output)
    if path.suffix.lower() != ".hwx":
        raise InputError(f"-o {path} must end in .hwx, which is how the other commands know it.")
    quantized, report, config = _load(Path(model), gather(options), options)
    if config:
        report["config"] = str(path.with_suffix(f".{_WIDTHS}"))
        write_file(Path(report["config"]), config.encode())
    write_file(path, hwx.dumps(quantized))
    return {"output": str(path), **report}


def _export(
    target: str,
    source: Path,
    output: AnyPath | None,
    options: Options,
    given: Mapping[str, Any],
    make: Callable[[Model, Report, exporting.Files], _Made],
) -> Report:
    path = Path(f"{source.stem}_{target}" if output is None else output)
    folder.earlier_files(path)  # refuse before the work, not after it
    model, report, config = _load(source, options, given)
    manifest, files = make(model, recorded(options), {_WIDTHS: config.encode()} if config else {})
    with working("Writing the export"):
        notes = folder.write_folder(path, files)
    report = {"output": str(path), "target": target, **report, **manifest.design}
    report["warnings"] += _logged(manifest.warnings)
    if notes:
        report["notes"] = notes
    if config:
        report["config"] = str(path / _WIDTHS)
    if options.verify:
        report["verify"] = verify(path, device=options.device)
    return report


def spirv(model: AnyPath, output: AnyPath | None = None, **options: Any) -> Report:
    """Export SPIR-V kernels, their weights, a dispatch plan and a C host to a folder."""
    from hwexport.targets.spirv.compiler import compile_kernels

    chosen = gather(options, SPIRV_OPTIONS)
    profile = choose_profile(chosen.profile, chosen.device)

    def make(quantized: Model, given: Report, extra: exporting.Files) -> _Made:
        kernels = compile_kernels(quantized.graph, profile, chosen.batch)
        return exporting.spirv_files(quantized, kernels, given, extra)

    return _export("spirv", Path(model), output, chosen, options, make)


def verilog(model: AnyPath, output: AnyPath | None = None, **options: Any) -> Report:
    """Export a Verilog pipeline to a folder."""
    from hwexport import fpga
    from hwexport.targets.hdl.toolchain.verilog import check_top, is_module_name

    chosen = gather(options, VERILOG_OPTIONS)
    stem = identifier(Path(model).stem)
    top = (
        chosen.top if chosen.top is not None else stem if is_module_name(stem) else f"model_{stem}"
    )
    check_top(top)
    fpga.request(chosen)  # refuse a part before the work, not after it

    def make(quantized: Model, given: Report, extra: exporting.Files) -> _Made:
        return exporting.verilog_files(quantized, chosen, top, given, extra)

    return {"top": top, **_export("verilog", Path(model), output, chosen, options, make)}


def inspect(path: AnyPath, *, ir: bool = False, **options: Any) -> Report:
    """Describe a model or an export. `unsupported` lists the nodes that cannot be compiled."""
    source = Path(path)
    design = {}
    warnings = []
    if source.is_dir():
        _refuse_model_options(source, options)
        manifest = read_manifest(source)
        warnings = manifest.warnings
        source = source / folder.MODEL
        design = {"target": manifest.target, "top": manifest.top, **manifest.design}
    try:
        model, report, _ = _load(source, gather(options), options)
    except Refusal as refusal:
        return {
            "unsupported": [vars(p) for p in refusal.problems],
            "cut": refusal.cut,
            "error": str(refusal),
        }
    report["warnings"] += _logged(warnings)
    text = {"ir": format_graph(model.graph)} if ir else {}
    return {**report, **design, "nodes": list_nodes(model), "unsupported": [], **text}


def run(
    path: AnyPath,
    input: Any,
    output: AnyPath | None = None,
    *,
    on: str | None = None,
    raw: bool = False,
    device: str | None = None,
) -> dict[str, Array]:
    """Run an export or an `.hwx` file, and return the outputs by name.

    `input` is a path, a mapping of arrays, or one array. With `raw`, both sides are integer codes.
    """
    source = Path(path)
    if output is not None and Path(output).suffix.lower() not in (".npz", ""):
        raise InputError(f"-o {output} must end in .npz, which is the form that results have.")
    if source.suffix.lower() == ".hwx" and not source.is_dir():
        engines.choose_engine("hwx", on, device)
        model = folder.read_hwx(source)
        samples, codes = input_codes(model, input, raw)
        results = engines.run_reference(model, codes)
    else:
        export = folder.Export.open(source)
        engine = engines.choose_engine(export.manifest.target, on, device)
        model = export.model
        samples, codes = input_codes(model, input, raw)
        results = engines.run_export(export, engine, codes, device)
    named = model.restore(results) if raw else model.decode(results)
    arrays = {name: np.ascontiguousarray(samples.like(array)) for name, array in named.items()}
    if output is not None:
        write_file(Path(output), npz_bytes(arrays))
    return arrays


def verify(
    path: AnyPath,
    input: Any = None,
    *,
    samples: int | None = None,
    on: str | None = None,
    device: str | None = None,
) -> Report:
    """Compare an export's files with the reference, bit for bit. The verdict is under `passed`."""
    if samples is not None and samples < 1:
        raise InputError(f"--samples cannot be {samples}: it must be at least 1.")
    export = folder.Export.open(Path(path))
    engine = engines.choose_engine(export.manifest.target, on, device)
    if engine == "reference":
        raise InputError("The reference cannot be verified against itself. Leave --on out.")
    if input is None:
        codes = stimuli(export.model, samples or verification.DEFAULT_SAMPLES[engine])
    else:
        codes = [array[:samples] for array in input_codes(export.model, input, raw=False)[1]]
    return recording.record(export, "verify", verification.verify(export, engine, codes, device))


def synth(path: AnyPath, *, part: str | None = None, route: bool = False) -> Report:
    """Synthesise a Verilog export with Yosys. With `route`, place and time it with nextpnr too.

    `passed` is false if it does not fit, or misses a clock that the export was asked for.
    """
    from hwexport import fpga

    export = folder.Export.open(Path(path))
    if export.manifest.target != "verilog":
        raise InputError(f"{path} is a SPIR-V export. Make a core with `hwexport verilog`.")
    given = export.manifest.options | ({} if part is None else {"part": part})
    found = fpga.synth(export, core_of(export), restored(given, export.path), route)
    return recording.record(export, "synth", found)


def _kernels(path: AnyPath, instead: str) -> folder.Export:
    export = folder.Export.open(Path(path))
    if export.manifest.target != "spirv":
        raise InputError(f"{path} is a Verilog export. {instead}")
    return export


def bench(path: AnyPath, *, device: str | None = None) -> Report:
    """Time a SPIR-V export from host array to host array, and kernel by kernel."""
    export = _kernels(path, "`hwexport verify` measures its cycles.")
    return recording.record(export, "bench", timing.bench(export, device))


def tune(path: AnyPath, *, tries: int = 8, device: str | None = None) -> Report:
    """Time `tries` schedules of each layer on a device, and keep the fastest in the export."""
    if tries < 1:
        raise InputError(f"--tries cannot be {tries}: it must be at least 1.")
    return timing.tune(_kernels(path, "Export it again with a lower --ii."), tries, device)

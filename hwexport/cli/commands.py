"""Each command's flags and help, and the function that it calls."""

import json
import sys
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import hwexport
from hwexport.cli import summary
from hwexport.cli.output import after_verify, show, show_export
from hwexport.cli.parameters import (
    DeviceOption,
    FolderArgument,
    JsonOption,
    ModelArgument,
    OutputOption,
    PartOption,
    VerifyOption,
    takes_model_options,
)
from hwexport.errors import InputError, ToolError


def _examples(*lines: str) -> str:
    """Click leaves a paragraph as it is if it starts with a backspace."""
    return "\b\nExamples:\n" + "\n".join(f"  hwexport {line}" for line in lines)


app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # plain help starts twice as fast
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=_examples(
        "spirv model.onnx --calib samples.npz",
        "verilog model.onnx --calib samples.npz --part xc7z020",
        "verify model_verilog",
    ),
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"hwexport {version('hwexport')}")
        raise typer.Exit


@app.callback()
def _main(
    _: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Compile ONNX models to bit-exact SPIR-V kernels and Verilog pipelines."""


@app.command(
    epilog=_examples(
        "spirv model.onnx --calib samples.npz --verify",
        "spirv model.hwx --profile mobile --batch 8 -o kernels",
    )
)
@takes_model_options
def spirv(
    model: ModelArgument,
    output: OutputOption = None,
    profile: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="auto (for the best local device, the default), portable, cpu, gpu or mobile.",
        ),
    ] = None,
    batch: Annotated[
        int | None, Option(metavar="N", help="Independent samples in one submission (default 1).")
    ] = None,
    device: DeviceOption = None,
    verify: VerifyOption = False,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Export SPIR-V kernels, weights, a dispatch plan and a C host."""
    report = hwexport.spirv(
        model, output, profile=profile, batch=batch, device=device, verify=verify or None, **options
    )
    show_export(report, as_json)


@app.command(
    epilog=_examples(
        "verilog model.onnx --calib samples.npz --part xc7z020",
        "verilog model.hwx --fps 1000 --clock 150 -o core",
        "verilog small.onnx --ii 1 --interface plain",
    )
)
@takes_model_options
def verilog(
    model: ModelArgument,
    output: OutputOption = None,
    ii: Annotated[
        int | None,
        Option(
            metavar="CYCLES",
            help="At most this many cycles between samples (default: the fastest that fits "
            "--part, or about 64 multipliers).",
        ),
    ] = None,
    fps: Annotated[
        float | None, Option(metavar="N", help="At least this many samples a second at --clock.")
    ] = None,
    part: PartOption = None,
    clock: Annotated[
        float | None, Option(metavar="MHZ", help="Pipeline for this clock (default 100).")
    ] = None,
    latency: Annotated[
        int | None,
        Option(
            metavar="CYCLES",
            help="At most this many cycles for a lone sample; with --ii 1, exactly.",
        ),
    ] = None,
    interface: Annotated[
        str | None,
        Option(
            metavar="axis|plain", help="AXI4-Stream (default), or with --ii 1, valid-only ports."
        ),
    ] = None,
    top: Annotated[
        str | None,
        Option(metavar="NAME", help="The top module's name, and the prefix of all others."),
    ] = None,
    verify: VerifyOption = False,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Export a Verilog pipeline with AXI4-Stream ports."""
    options |= {"ii": ii, "fps": fps, "part": part, "clock": clock, "latency": latency}
    options |= {"interface": interface, "top": top}
    show_export(hwexport.verilog(model, output, verify=verify or None, **options), as_json)


@app.command(epilog=_examples("synth core", "synth core --part lfe5u-85f-8 --route"))
def synth(
    path: FolderArgument,
    part: PartOption = None,
    route: Annotated[
        bool, Option("--route", help="Place, route and time it too (ECP5 and iCE40).")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Synthesise a Verilog export with Yosys, and see whether it fits."""
    report = hwexport.synth(path, part=part, route=route)
    again = ["--part", part] if part else []
    routable = not route and report["part"] and report["family"] in ("ecp5", "ice40")
    rest = ["--route", *again] if routable else ["--input", "samples.npz", "-o", "results.npz"]
    show(report, summary.synthesis, as_json, ("synth" if routable else "run", path, *rest))


@app.command(
    epilog=_examples(
        "quantize model.onnx --calib samples.npz --weight-bits 4 -o model.hwx",
        "quantize model.onnx --calib samples.npz --min-sqnr 35 -o model.hwx",
    )
)
@takes_model_options
def quantize(
    model: ModelArgument,
    output: Annotated[
        Path, Option("-o", "--output", metavar="FILE.hwx", help="The file to write.")
    ],
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Save the integer graph, to export one model to both targets."""
    show(hwexport.quantize(model, output, **options), summary.model, as_json, ("spirv", output))


@app.command(
    epilog=_examples("inspect model.onnx --dim sequence_length=64", "inspect model.hwx --ir")
)
@takes_model_options
def inspect(
    path: Annotated[Path, Argument(metavar="MODEL|DIR", help="A model or an export folder.")],
    ir: Annotated[bool, Option("--ir", help="Print the integer graph too.")] = False,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Show ports, layers, formats, costs, and every node that is unsupported."""
    report = hwexport.inspect(path, ir=ir, **options)
    if report["unsupported"]:
        print(json.dumps(report, indent=1) if as_json else report["error"])
        print(f"error: {path} cannot be exported as it is.", file=sys.stderr)
        raise typer.Exit(InputError.exit_code)
    show(report, summary.model, as_json)


@app.command(
    epilog=_examples(
        "run kernels --input test.npz -o results.npz",
        "run core --input test.csv -o results.npz --on icarus",
    )
)
def run(
    path: Annotated[Path, Argument(metavar="DIR|FILE.hwx", help="What to run.")],
    data: Annotated[Path, Option("--input", metavar="DATA", help="The samples.")],
    output: Annotated[
        Path, Option("-o", "--output", metavar="FILE.npz", help="The file to write.")
    ],
    on: Annotated[
        str | None, Option(metavar="ENGINE", help="reference, vulkan, verilator, cocotb or icarus.")
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Take and give integer codes.")] = False,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run on your data."""
    arrays = hwexport.run(path, data, output, on=on, raw=raw, device=device)
    outputs = {name: {"shape": x.shape, "dtype": x.dtype.name} for name, x in arrays.items()}
    count = len(next(iter(arrays.values())))
    show({"output": str(output), "samples": count, "outputs": outputs}, summary.results, as_json)


@app.command(epilog=_examples("verify kernels", "verify core --input test.npz --samples 4"))
def verify(
    path: FolderArgument,
    data: Annotated[
        Path | None,
        Option("--input", metavar="DATA", help="Samples (default: random and extreme ones)."),
    ] = None,
    samples: Annotated[int | None, Option(metavar="N", help="How many samples to run.")] = None,
    on: Annotated[
        str | None, Option(metavar="ENGINE", help="vulkan, verilator, cocotb or icarus.")
    ] = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare the exported files' output with the reference, bit for bit."""
    report = hwexport.verify(path, data, samples=samples, on=on, device=device)
    show(report, summary.verdict, as_json, after_verify(path, report))


@app.command(epilog=_examples("bench kernels --device 0"))
def bench(path: FolderArgument, device: DeviceOption = None, as_json: JsonOption = False) -> None:
    """Time a SPIR-V export, in total and per kernel."""
    show(hwexport.bench(path, device=device), summary.timing, as_json, ("tune", path))


@app.command(epilog=_examples("tune kernels --tries 16"))
def tune(
    path: FolderArgument,
    tries: Annotated[int, Option(metavar="N", help="Schedules to try for each layer.")] = 8,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Search schedules on the local device, and keep the fastest in a SPIR-V export."""
    show(hwexport.tune(path, tries=tries, device=device), summary.tuning, as_json, ("verify", path))


class _Action(StrEnum):
    install = "install"


@app.command(epilog=_examples("tools", "tools install"))
def tools(
    action: Annotated[
        _Action | None, Argument(metavar="[install]", help="Install them first.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List the tools and Vulkan devices found, or install the tools."""
    from hwexport.tools import libraries, locate

    if action:
        from hwexport.tools.install import install

        install()
        libraries.load_cxx_runtime()
    from hwexport.targets.spirv.vulkan.devices import devices

    report: dict[str, Any] = {"tools": dict.fromkeys(locate.PROGRAMS), "devices": []}
    for name in locate.PROGRAMS:
        with suppress(ToolError):
            report["tools"][name] = dict(zip(("path", "version"), locate.find(name)))
    with suppress(ToolError):
        report["devices"] = [{"index": d.index, "kind": d.kind, "name": d.name} for d in devices()]
    show(report, summary.tools, as_json)

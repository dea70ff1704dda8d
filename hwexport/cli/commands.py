"""Each command's flags and help. `actions` is imported late, so that `--help` is quick."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from hwexport.cli.parameters import (
    DeviceOption,
    FolderArgument,
    JsonOption,
    ModelArgument,
    OutputOption,
    PartOption,
    SerialOption,
    VerifyOption,
    takes_model_options,
)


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
    """Compile ONNX models to bit-exact SPIR-V and WGSL kernels and Verilog pipelines."""


@app.command(
    epilog=_examples(
        "spirv model.onnx --calib samples.npz --verify",
        "spirv model.hwx --profile mobile --batch 8 -o kernels",
        "spirv model.hwx --tuning laptop.json",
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
        int | None, Option(metavar="N", help="Independent samples in one run (default 1).")
    ] = None,
    tuning: Annotated[
        Path | None,
        Option(metavar="FILE", help="Use the profile and schedules that `tune --keep` stored."),
    ] = None,
    device: DeviceOption = None,
    verify: VerifyOption = False,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Export SPIR-V kernels, weights, a dispatch plan and a C host."""
    from hwexport.cli import actions

    options |= {"profile": profile, "batch": batch, "tuning": tuning}
    options |= {"device": device, "verify": verify or None}
    actions.export("spirv", model, output, options, as_json)


@app.command(
    epilog=_examples(
        "webgpu model.onnx --calib samples.npz --verify",
        "webgpu model.hwx --profile gpu --batch 8 -o site",
    )
)
@takes_model_options
def webgpu(
    model: ModelArgument,
    output: OutputOption = None,
    profile: Annotated[
        str | None,
        Option(metavar="NAME", help="mobile (for any GPU, the default), gpu or portable."),
    ] = None,
    batch: Annotated[
        int | None, Option(metavar="N", help="Independent samples in one run (default 1).")
    ] = None,
    device: DeviceOption = None,
    verify: VerifyOption = False,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Export WGSL kernels, a JavaScript module and a demo page."""
    from hwexport.cli import actions

    options |= {"profile": profile, "batch": batch, "device": device, "verify": verify or None}
    actions.export("webgpu", model, output, options, as_json)


@app.command(
    epilog=_examples(
        "c model.onnx --calib samples.npz --verify",
        "c model.hwx --cpu cortex-m4 --name wake_word -o firmware/model",
    )
)
@takes_model_options
def c(
    model: ModelArgument,
    output: OutputOption = None,
    cpu: Annotated[
        str | None,
        Option(
            "--cpu",
            metavar="CPU",
            help="native (this machine, the default), portable, avx2, avx512, neon or cortex-m4.",
        ),
    ] = None,
    name: Annotated[
        str | None,
        Option(
            "--name",
            metavar="NAME",
            help="The prefix of the C files and functions (default: from the model's file name).",
        ),
    ] = None,
    verify: VerifyOption = False,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Export C source that needs no runtime, for a processor or a microcontroller."""
    from hwexport.cli import actions

    options |= {"cpu": cpu, "name": name, "verify": verify or None}
    actions.export("c", model, output, options, as_json)


@app.command(
    epilog=_examples(
        "verilog model.onnx --calib samples.npz --part xc7z020",
        "verilog model.hwx --fps 1000 --clock 150 -o core",
        "verilog small.onnx --ii 1 --interface plain",
        "verilog model.onnx --calib samples.npz --board icebreaker",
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
    board: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="A whole design for icebreaker, ulx3s-85f, tangnano9k, pynq-z2 or kv260.",
        ),
    ] = None,
    baud: Annotated[
        int | None, Option(metavar="N", help="The rate of a board's serial link.")
    ] = None,
    clock: Annotated[
        float | None,
        Option(metavar="MHZ", help="Pipeline for this clock (default 100, or the board's)."),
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
        Option(metavar="axis|plain", help="AXI4-Stream (default), or valid-only ports."),
    ] = None,
    port_bits: Annotated[
        int | None,
        Option(metavar="N", help="The width of every tdata, a power of two. It adds tkeep."),
    ] = None,
    resync: Annotated[
        str | None,
        Option(
            metavar="tlast|tuser",
            help="Align the inputs to this signal, and flag short and long frames.",
        ),
    ] = None,
    dram: Annotated[
        float | None,
        Option(
            metavar="BYTES",
            help="External memory may be used through AXI4, at up to this many bytes a cycle.",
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
    from hwexport.cli import actions

    options |= {"ii": ii, "fps": fps, "part": part, "clock": clock, "latency": latency}
    options |= {"board": board, "baud": baud, "port_bits": port_bits, "resync": resync}
    options |= {"dram": dram, "interface": interface, "top": top, "verify": verify or None}
    actions.export("verilog", model, output, options, as_json)


@app.command(
    epilog=_examples(
        "ladder model.onnx --calib samples.npz --part xc7z020",
        "ladder model.hwx --part xcvu9p --clock 300 --ii 1,2,4,8,16 -o speeds.svg",
    )
)
@takes_model_options
def ladder(
    model: ModelArgument,
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="FILE", help="The plot (default: MODEL_ladder.svg)."),
    ] = None,
    ii: Annotated[
        str | None,
        Option(
            metavar="CYCLES,...",
            help="The intervals (default: from the fastest that fits to the smallest).",
        ),
    ] = None,
    part: PartOption = None,
    clock: Annotated[
        float | None, Option(metavar="MHZ", help="Pipeline for this clock (default 100).")
    ] = None,
    interface: Annotated[
        str | None, Option(metavar="axis|plain", help="AXI4-Stream (default), or valid-only ports.")
    ] = None,
    port_bits: Annotated[int | None, Option(metavar="N", help="The width of every tdata.")] = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Plan Verilog designs for a range of speeds, and show what each costs."""
    from hwexport.cli import actions

    options |= {"part": part, "clock": clock, "interface": interface, "port_bits": port_bits}
    actions.ladder(model, output, ii, options, as_json)


@app.command(epilog=_examples("weights core retrained.onnx --calib samples.npz -o core2"))
@takes_model_options
def weights(
    path: FolderArgument,
    model: ModelArgument,
    output: Annotated[
        Path, Option("-o", "--output", metavar="NEW_DIR", help="The export with the new weights.")
    ],
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Put a retrained model's weights into a --reloadable export."""
    from hwexport.cli import actions

    actions.weights(path, model, output, options, as_json)


@app.command(
    epilog=_examples(
        "train device --input samples.npz --labels labels.npy --epochs 20 -o adapted",
        "train device --checkpoint from_the_field.ckpt -o adapted",
    )
)
def train(
    path: FolderArgument,
    output: Annotated[
        Path, Option("-o", "--output", metavar="NEW_DIR", help="The export with the new weights.")
    ],
    data: Annotated[Path | None, Option("--input", metavar="DATA", help="The samples.")] = None,
    labels: Annotated[
        Path | None,
        Option(metavar="FILE", help="Class numbers, or arrays in the output's shape."),
    ] = None,
    epochs: Annotated[int, Option(metavar="N", help="Passes over the samples.")] = 10,
    batch: Annotated[int, Option(metavar="N", help="Samples in a step.")] = 16,
    rate: Annotated[
        float | None,
        Option(
            metavar="X",
            help="The learning rate (default: the export's own, less for a batch under 16).",
        ),
    ] = None,
    held_out: Annotated[
        float, Option(metavar="SHARE", help="The share of the samples that is only scored.")
    ] = 0.1,
    held_out_input: Annotated[
        Path | None, Option(metavar="DATA", help="Score these samples, and train on all others.")
    ] = None,
    held_out_labels: Annotated[Path | None, Option(metavar="FILE", help="Their labels.")] = None,
    seed: Annotated[int, Option(metavar="N", help="Seeds the order of the samples.")] = 0,
    checkpoint: Annotated[
        Path | None, Option(metavar="FILE", help="Start from this checkpoint.")
    ] = None,
    on: Annotated[str | None, Option(metavar="ENGINE", help="c, vulkan or reference.")] = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train a --train export on its own target."""
    from hwexport.cli import actions
    from hwexport.commands.training import TrainRequest

    request = TrainRequest(
        data=data,
        labels=labels,
        epochs=epochs,
        batch=batch,
        rate=rate,
        held_out=held_out,
        held_out_data=held_out_input,
        held_out_labels=held_out_labels,
        seed=seed,
        checkpoint=checkpoint,
        on=on,
        device=device,
    )
    actions.train(path, output, request, as_json)


@app.command(epilog=_examples("synth core", "synth core --part lfe5u-85f-8 --route"))
def synth(
    path: FolderArgument,
    part: PartOption = None,
    route: Annotated[
        bool, Option("--route", help="Place, route and time it too, with nextpnr.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Synthesise a Verilog export with Yosys, and see whether it fits."""
    from hwexport.cli import actions

    actions.synth(path, part, route, as_json)


@app.command(epilog=_examples("bitstream design"))
def bitstream(path: FolderArgument, as_json: JsonOption = False) -> None:
    """Build the bitstream of a Verilog export that has a --board."""
    from hwexport.cli import actions

    actions.bitstream(path, as_json)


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
    """Save the integer graph, to export one model to several targets."""
    from hwexport.cli import actions

    actions.quantize(model, output, options, as_json)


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
    from hwexport.cli import actions

    actions.inspect(path, ir, options, as_json)


@app.command(
    epilog=_examples(
        "run kernels --input test.npz -o results.npz",
        "run core --input test.csv -o results.npz --on icarus",
        "run design --input test.npz -o results.npz --on board --serial /dev/ttyUSB1",
    )
)
def run(
    path: Annotated[Path, Argument(metavar="DIR|FILE.hwx", help="What to run.")],
    data: Annotated[Path, Option("--input", metavar="DATA", help="The samples.")],
    output: Annotated[
        Path, Option("-o", "--output", metavar="FILE.npz", help="The file to write.")
    ],
    on: Annotated[
        str | None,
        Option(
            metavar="ENGINE",
            help="reference, vulkan, webgpu, c, verilator, cocotb, icarus, board or board-sim.",
        ),
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Take and give integer codes.")] = False,
    seed: Annotated[
        int, Option(metavar="N", help="Seeds the noise ports that the data has no array for.")
    ] = 0,
    device: DeviceOption = None,
    serial: SerialOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run on your data."""
    from hwexport.cli import actions

    actions.run(path, data, output, on, raw, device, seed, serial, as_json)


@app.command(epilog=_examples("verify kernels", "verify core --input test.npz --samples 4"))
def verify(
    path: FolderArgument,
    data: Annotated[
        Path | None,
        Option("--input", metavar="DATA", help="Samples (default: random and extreme ones)."),
    ] = None,
    samples: Annotated[int | None, Option(metavar="N", help="How many samples to run.")] = None,
    on: Annotated[
        str | None,
        Option(
            metavar="ENGINE",
            help="vulkan, webgpu, c, verilator, cocotb, icarus, board or board-sim.",
        ),
    ] = None,
    device: DeviceOption = None,
    serial: SerialOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare the exported files' output with the reference, bit for bit."""
    from hwexport.cli import actions

    actions.verify(path, data, samples, on, device, serial, as_json)


@app.command(epilog=_examples("bench kernels --device 0"))
def bench(path: FolderArgument, device: DeviceOption = None, as_json: JsonOption = False) -> None:
    """Time a SPIR-V, WebGPU or C export, in total and per kernel."""
    from hwexport.cli import actions

    actions.bench(path, device, as_json)


@app.command(
    epilog=_examples("tune kernels --tries 16", "tune kernels --seconds 60 --keep laptop.json")
)
def tune(
    path: FolderArgument,
    tries: Annotated[int, Option(metavar="N", help="Schedules to try for each layer.")] = 8,
    seconds: Annotated[
        float | None, Option(metavar="N", help="Stop the search then. Large layers come first.")
    ] = None,
    keep: Annotated[
        Path | None,
        Option(metavar="FILE", help="Add the results to this file, and reuse those that it has."),
    ] = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Search schedules on the local device, and keep the fastest in a SPIR-V export."""
    from hwexport.cli import actions

    actions.tune(path, tries, device, seconds, keep, as_json)


class _Action(StrEnum):
    install = "install"
    download = "download"


@app.command(
    epilog=_examples(
        "tools", "tools install", "tools download packages", "tools install --from packages"
    )
)
def tools(
    action: Annotated[
        _Action | None,
        Argument(
            metavar="[install|download]",
            help="Install them first, or only download their packages for another machine.",
        ),
    ] = None,
    folder: Annotated[
        Path | None, Argument(metavar="[FOLDER]", help="Where `download` puts the packages.")
    ] = None,
    origin: Annotated[
        str | None,
        Option(
            "--from",
            metavar="URL|FOLDER",
            envvar="HWEXPORT_TOOLS_FROM",
            help="A mirror of conda-forge, or a folder of packages.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List the tools and Vulkan devices found, or install the tools."""
    if (folder is None) == (action == _Action.download):
        raise typer.BadParameter("`download` takes a FOLDER. To install from one, give --from.")
    if folder is not None:
        from hwexport.cli import output
        from hwexport.tools.install import download

        count = download(folder, origin)
        lines = [f"Wrote {count} packages to {folder}. Take it to the other machine."]
        following = "tools", "install", "--from", folder
        output.show({"output": str(folder), "packages": count}, lines, as_json, following)
        return
    if action:
        from hwexport.tools.install import install
        from hwexport.tools.libraries import load_cxx_runtime

        install(origin)
        load_cxx_runtime()
    from hwexport.cli import actions

    actions.tools(as_json)

"""The commands' results, as text for a terminal or a notebook."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from hwexport.bundle.folder import REPORT, TRAINED_CHECKPOINT, TRAINED_ONNX
from hwexport.bundle.results import (
    BenchResult,
    BitstreamResult,
    EpochScore,
    LadderResult,
    PathSegment,
    SynthResult,
    TrainResult,
    TuneResult,
    VerifyResult,
)
from hwexport.commands.description import ModelDescription, TrainingDescription
from hwexport.commands.listing import ToolListing
from hwexport.ir.graph import Array
from hwexport.report.terminal import cell, layer_table, table
from hwexport.targets.table import TARGETS
from hwexport.wording import against, counted, format_scale, format_shape, resource_names, shortened

_BAR = 20


def _ports(found: ModelDescription) -> Iterator[str]:
    rows = [
        [
            f"{port.noise} noise" if port.noise else side,
            port.name,
            f"{port.dtype}[{format_shape(port.shape)}]",
            port.format,
            format_scale(port.scale),
            f"{port.zero_point:g}",
        ]
        for side, ports in (("input", found.inputs), ("output", found.outputs))
        for port in ports
    ]
    return table(["port", "name", "type", "codes", "scale", "zero point"], rows, 4)


def _nodes(found: ModelDescription) -> Iterator[str]:
    rows = [
        [
            node.primitive,
            format_shape(node.shape),
            node.format,
            cell(node.weight_bits, "d"),
            cell(node.macs or None, ","),
            ", ".join(node.names),
        ]
        for node in found.nodes or ()
    ]
    return table(["primitive", "shape", "codes", "weight bits", "MACs", "from"], rows, 6)


def _accuracy(found: ModelDescription, brief: bool) -> Iterator[str]:
    errors = found.error_report
    rows = [
        [
            shortened(layer.name),
            layer.format,
            cell(layer.weight_bits, "d"),
            cell(layer.macs or None, ","),
            cell(layer.sqnr_db, ".1f"),
            cell(layer.clipped, ".3%"),
            cell(layer.error_share, ".0%"),
        ]
        for layer in errors.layers
    ]
    header = ["layer", "format", "weight bits", "MACs", "SQNR dB", "clipped", "of error"]
    ranks = [(layer.error_share or 0, layer.macs) for layer in errors.layers]
    yield from layer_table(header, rows, ranks, brief)
    for output in errors.outputs:
        line = f"{output.name}: {output.sqnr_db:.1f} dB SQNR"
        if output.worst_channel_db is not None:
            line += f", worst channel {output.worst_channel_db:.1f} dB"
        if output.top1_agreement is not None:
            line += f", top-1 agreement {output.top1_agreement:.1%}"
        yield line
    if errors.outputs:
        yield f"Measured {against(errors.reference)}, on {errors.held_out_samples} held-out samples"
    elif errors.reference == "onnxruntime":
        yield f"The float graph was checked {against(errors.reference)}"
    if found.cross_validated_sqnr_db is not None:
        level = found.cross_validated_sqnr_db
        yield f"The chosen widths reach {level:.1f} dB, cross-validated on all samples"


def _training(found: TrainingDescription, inference_macs: int) -> Iterator[str]:
    slowed = sum(x.rate_factor < 1 for x in found.tensors)
    yield (
        f"Trains {found.weights:,} weights in {len(found.tensors)} tensor(s) for {found.loss}, at "
        f"a default rate of {found.rate:g}" + f" ({slowed} at a share of it)" * bool(slowed)
    )
    rows = [
        [name, f"{work:,}", f"{size:,}", f"{found.variable_bytes:,}" if is_step else ""]
        for name, work, size, is_step in (
            ("inference", inference_macs, found.inference_activation_bytes, False),
            ("training step", found.step_macs, found.step_activation_bytes, True),
        )
    ]
    yield from table(["one sample", "MACs", "activation bytes", "trained state bytes"], rows, 1)


def model(found: ModelDescription) -> Iterator[str]:
    """`inspect` shows every layer, and the other commands only those that matter most."""
    brief = found.nodes is None
    yield from _ports(found)
    if found.states:
        size = sum(state.elements for state in found.states)
        yield f"It keeps {size:,} values in {len(found.states)} state(s), so samples run in order"
    yield from _nodes(found)
    if found.ir is not None:
        yield found.ir
        yield ""
    yield from _accuracy(found, brief)
    yield f"{found.macs:,} MACs a sample, {found.weights:,} weights"
    if found.training:
        yield from _training(found.training, found.macs)
    if found.manifest:
        yield from TARGETS[found.manifest.target].summary(found.manifest, brief)
    yield from (f"Wrote {path}" for path in (found.config, found.output) if path)
    yield from found.notes or ()
    if found.output and found.manifest:
        yield f"Report: {Path(found.output, REPORT)}"
    if found.verify:
        yield from verdict(found.verify)


def verdict(found: VerifyResult) -> Iterator[str]:
    count = found.samples
    where = found.device or found.engine
    if first := found.first_difference:
        yield f"MISMATCH: {found.mismatches} of {count} samples are wrong on {where}"
        yield (
            f"First difference: sample {first.sample}, output {first.output!r} at {first.index}: "
            f"expected code {first.expected}, found {first.found} ({first.run})"
        )
    elif found.training_difference:
        yield f"MISMATCH: training on {where} differs in {found.training_difference}"
    elif found.altered:
        yield f"MISMATCH: the data files were changed, though {count} samples did not show it"
    else:
        stalls = "" if found.ii_cycles is None else ", at full rate and under stalls"
        yield f"Bit-exact: {count} samples equal the reference on {where}{stalls}"
        if found.training_steps:
            yield f"So do the losses and the weights of {found.training_steps} training steps"
    yield from (f"First difference in {note}" for note in found.altered)
    if found.instructions is not None:
        yield (
            f"Measured: {found.instructions:,} instructions a sample, {found.flash_bytes:,} bytes "
            f"of flash, {found.stack_bytes:,} bytes of stack"
        )
    if found.ii_cycles is not None:
        yield f"Measured: interval {found.ii_cycles:,} cycles, latency {found.latency_cycles:,}"
    if found.dram_read_bytes is not None:
        moved = f"{found.dram_read_bytes:,} bytes read and {found.dram_written_bytes:,} written"
        yield f"External memory: {moved} for each sample"
    if found.checks:
        yield f"No complaint from: {', '.join(found.checks)}"


def epoch(found: EpochScore) -> str:
    figures = {
        "loss": cell(found.loss, ".4g"),
        "held-out loss": cell(found.held_out_loss, ".4g"),
        "held-out accuracy": cell(found.held_out_accuracy, ".1%"),
    }
    title = f"Epoch {found.epoch}" if found.epoch else "At first"
    cells = (f"{name} {text:9}" for name, text in figures.items() if text)
    return f"{title:10} {' '.join(cells)}".rstrip() if any(figures.values()) else ""


def trained(found: TrainResult, with_epochs: bool = True) -> Iterator[str]:
    if with_epochs:
        yield from filter(None, map(epoch, found.epochs))
    if found.steps:
        yield (
            f"{counted(found.steps, 'step')} on {found.engine}, at a rate of {found.rate:g}: "
            f"{counted(found.samples, 'sample')} in batches of {found.batch}, and "
            f"{found.held_out_samples:,} held out"
        )
        yield f"{counted(found.saturated, 'number')} saturated"
    yield f"Wrote {found.output}, with {TRAINED_ONNX} and {TRAINED_CHECKPOINT}"
    yield from found.notes
    yield f"Report: {Path(found.output, REPORT)}"


def outputs(arrays: Mapping[str, Array], path: Path) -> Iterator[str]:
    yield from (f"{name}: {x.dtype.name}[{format_shape(x.shape)}]" for name, x in arrays.items())
    yield f"Wrote {path}"


def _routed(fmax_mhz: float, clock_mhz: float, path: Sequence[PathSegment]) -> Iterator[str]:
    outcome = "meets" if fmax_mhz >= clock_mhz else "MISSES"
    yield f"Routed at {fmax_mhz:.1f} MHz, which {outcome} {clock_mhz:g} MHz"
    if path:
        segments = (f"{x.layer} ({x.stage}, {x.ns:.1f} ns)" for x in path)
        yield f"Critical path: {' -> '.join(segments)}"


def bitstream(found: BitstreamResult) -> Iterator[str]:
    if found.used and found.capacity:
        rows = [
            [name, *(f"{getattr(column, key):,}" for column in (found.used, found.capacity))]
            for key, name in resource_names(found.used.huge_ram_kbit).items()
        ]
        yield from table(["resource", "used", "available"], rows, 1)
    if found.fmax_mhz is None:
        yield f"It DOES NOT FIT {found.board}. Export again with a longer --ii."
        return
    yield from _routed(found.fmax_mhz, found.clock_mhz, found.critical_path)
    if not found.passed:
        lower = int(0.9 * min(found.fmax_mhz, found.clock_mhz))
        yield f"There is no bitstream. Export again with --clock {lower}."
    yield from (f"Wrote {name} in the export" for name in found.files)
    if found.program:
        yield f"Program the board: {found.program}"


def synthesis(found: SynthResult) -> Iterator[str]:
    columns = found, found.estimate, found.capacity
    rows = [
        [name, *(cell(getattr(column, key, None), ",") for column in columns)]
        for key, name in resource_names(found.huge_ram_kbit).items()
    ]
    if found.logic_cells != found.lut:
        available = cell(found.capacity.lut if found.capacity else None, ",")
        rows.append(["logic cells", f"{found.logic_cells:,}", "", available])
    yield from table(["resource", "used", "estimate", "available"], rows, 1)
    if found.part is None:
        yield "Mapped to the Xilinx 7 series. Give --part to see whether it fits."
    elif found.fits:
        yield f"It fits {found.part}"
    else:
        yield f"It DOES NOT FIT {found.part}, for want of: {', '.join(found.short)}"
        yield f"Export again with --part {found.part}, or with a lower speed."
    if found.fmax_mhz and found.clock_mhz:
        yield from _routed(found.fmax_mhz, found.clock_mhz, found.critical_path)
    if found.untimed:
        yield f"The router does not time {found.untimed}."


def timing(found: BenchResult) -> Iterator[str]:
    style = ".3f" if found.latency_ms >= 0.1 else ".4f"
    rows = [[k.file, cell(k.ms, style), cell(k.gmacs_per_second, ".1f")] for k in found.kernels]
    yield from table(["kernel", "ms", "GMAC/s"], rows, 1)
    yield f"{found.device}, profile {found.profile}"
    times = f"Median {found.latency_ms:{style}} ms, minimum {found.min_ms:{style}} ms"
    yield f"{times} over {found.runs} runs"
    if found.batch > 1:
        yield f"That is for {found.batch} samples: {found.samples_per_second:,.0f} a second"


def tuning(found: TuneResult) -> Iterator[str]:
    rows = [
        [shortened(x.name), x.schedule, str(x.tried), f"{x.default_ms:.3f}", f"{x.ms:.3f}"]
        for x in found.layers
    ]
    yield from table(["layer", "fastest schedule", "tried", "default ms", "ms"], rows, 2)
    for layer in found.layers:
        for schedule in layer.wrong:
            yield f"Left out, since the device got it wrong: {schedule} for {layer.name}"
    if not found.complete:
        yield "The time ran out before every layer was searched"
    if found.kept:
        yield f"Kept the results in {found.kept}, for `hwexport spirv --tuning`"
    if found.changed:
        change = f"From {found.before_ms:.3f} to {found.after_ms:.3f} ms"
        yield f"{change} a run on {found.device}"
        yield f"Wrote {found.output}"
    else:
        yield f"Nothing beat {found.before_ms:.3f} ms on {found.device}, so the export stays"


def tools(found: ToolListing) -> Iterator[str]:
    rows = [
        [name, tool.version, tool.path] if tool else [name, "", "missing"]
        for name, tool in found.tools.items()
    ]
    yield from table(["tool", "version", "path"], rows, 3)
    rows = [[str(device.index), device.kind, device.name] for device in found.devices]
    yield from table(["device", "kind", "name"], rows, 3) if rows else ["No Vulkan device"]
    if not found.devices or not all(found.tools.values()):
        yield "Run `hwexport tools install` to get what is missing."


def ladder(result: LadderResult) -> Iterator[str]:
    estimates = [step.estimate for step in result.steps if step.estimate]
    names = resource_names(sum(estimate.huge_ram_kbit for estimate in estimates))
    dearest = max(step.cost or 1 for step in result.steps)
    rows = []
    for step in result.steps:
        amounts = (getattr(step.estimate, key, 0) or None for key in names)
        numbers = step.ii_cycles, step.fps, step.latency_cycles, *amounts, step.cost
        bar = "#" * math.ceil(_BAR * (step.cost or 0) / dearest)
        cells = (cell(number, ",.0f") for number in numbers)
        rows.append([f"{step.ii:,}", *cells, (bar if step.estimate else "refused").ljust(_BAR)])
    header = ["--ii", "cycles", "a second", "latency", *names.values(), "cost", ""]
    yield f"Estimates for {result.part or 'the Xilinx 7 series'} at {result.clock_mhz:g} MHz"
    yield ""
    yield from table(header, rows, 0)
    for step in result.steps:
        if step.clock_mhz not in (None, result.clock_mhz):
            yield f"--ii {step.ii:,} needs the board's DRAM, and runs at {step.clock_mhz:g} MHz."
    yield from (step.refusal for step in result.steps if step.refusal)
    if result.plot:
        yield f"Plot: {result.plot}"

"""What the terminal and `report.html` say about a Verilog export."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from hwexport.bundle.manifest import Manifest
from hwexport.bundle.results import BitstreamResult, RecordedResults, Resources, SynthResult
from hwexport.report import terminal
from hwexport.report.section import Card, Column, LayerCosts, ReportTable, TargetSection
from hwexport.targets.hdl.figures import DramFigures, VerilogFigures
from hwexport.wording import RESOURCES, counted, resource_names, shortened


def _layer_totals(figures: VerilogFigures) -> dict[str, Counter[str]]:
    """For each layer, its cycles and the sum of its stages' resources.

    Stages run at once, so the slowest counts. With external memory they take turns.
    """
    totals = defaultdict[str, Counter[str]](Counter)
    for stage in figures.stages:
        layer = totals[stage.label]
        cycles = layer["cycles"], stage.cycles
        layer["cycles"] = sum(cycles) if figures.dram else max(cycles)
        layer.update({key: getattr(stage, key) for key in ("multipliers", *RESOURCES)})
    return totals


def clock_warnings(manifest: Manifest[VerilogFigures]) -> list[str]:
    figures = manifest.design
    if not 0 < figures.expected_mhz < figures.clock_mhz:
        return []
    reach = f"is expected to reach about {figures.expected_mhz:.0f} MHz, not {figures.clock_mhz:g}"
    latency = manifest.options.get("latency")
    if latency and figures.adders is not None:
        return [f"With --latency {latency}, the design {reach}. Give a longer --latency, or none."]
    return [
        f"The design is pipelined as deeply as it can be, and {reach}. Give a lower --clock "
        "for a smaller design and a true sample rate."
    ]


def _host_link(figures: VerilogFigures) -> str:
    if not (link := figures.link):
        return "The processor reaches the core through AXI DMA."
    return f"Its serial link of {link.baud:,} baud carries up to {link.fps:,.0f} samples a second."


def _traffic(dram: DramFigures) -> str:
    return (
        f"External memory: {dram.read_bytes:,} bytes read and {dram.written_bytes:,} written for "
        f"each sample, at {dram.bytes_per_cycle:g} a cycle. The limit is {dram.limit}."
    )


def summary(manifest: Manifest[VerilogFigures], brief: bool) -> Iterator[str]:
    figures = manifest.design
    rows = []
    ranks = []
    for name, layer in _layer_totals(figures).items():
        is_bottleneck = name == figures.bottleneck
        amounts = (layer[key] or None for key in ("cycles", "multipliers", *RESOURCES))
        cells = (terminal.cell(amount, ",") for amount in amounts)
        rows.append([shortened(name), "bottleneck" if is_bottleneck else "", *cells])
        ranks.append((is_bottleneck, layer["lut"]))
    header = ["layer", "", "cycles", "multipliers", *RESOURCES.values()]
    yield ""
    yield from terminal.layer_table(header, rows, ranks, brief)
    rate = f", {figures.fps:,.1f} a second at {figures.clock_mhz:g} MHz" if figures.fps else ""
    yield f"Module {manifest.top}: a sample every {figures.ii_cycles:,} cycles{rate}"
    units = f"{figures.multipliers:,} multipliers"
    if figures.adders is not None:
        units = f"{figures.adders:,} adders"
    peak_macs = figures.multipliers * figures.ii_cycles
    busy = f", {figures.macs / peak_macs:.0%} busy" if peak_macs else ""
    if figures.adders is None and figures.unrolled_macs:
        wired = f"{figures.unrolled_macs:,} MACs in adder graphs"
        units, busy = (units, f"{busy}, and {wired}") if peak_macs else (wired, "")
    yield f"Latency {figures.latency_cycles:,} cycles, {units}{busy}"
    room = {key: f" of {amount:,}" for key, amount in figures.capacity or ()}
    names = resource_names(figures.estimate.huge_ram_kbit)
    sizes = (
        f"{n:,}{room.get(key, '')} {names[key]}" for key, n in figures.estimate if key in names
    )
    yield f"Estimate for {figures.part or 'the Xilinx 7 series'}: {', '.join(sizes)}"
    if figures.dram:
        yield _traffic(figures.dram)
    if figures.weights_file:
        yield f"After a reset it takes the {figures.weights_file.bytes:,} bytes of weights.bin"
    if figures.board:
        yield f"A whole design for {figures.board}. {_host_link(figures)}"


def _speed_card(figures: VerilogFigures, results: RecordedResults) -> Card:
    mhz = figures.clock_mhz
    cycles = f"A sample every {counted(figures.ii_cycles, 'cycle')} at {mhz:g} MHz"
    notes = [f"{cycles}, with a latency of {figures.latency_cycles:,}."]
    if figures.dram:
        notes.append(_traffic(figures.dram))
    measured = results.verify
    if measured and measured.ii_cycles:
        notes.append(
            f"Simulated: every {measured.ii_cycles:,}, latency {measured.latency_cycles:,}."
        )
    synth = results.synth
    routed_mhz = synth.fmax_mhz if synth else None
    if synth and routed_mhz:
        notes.append(f"Routed at {routed_mhz:.1f} MHz.")
        if synth.untimed:
            notes.append(f"The router does not time {synth.untimed}.")
    elif figures.expected_mhz < mhz:
        notes.append(f"It is expected to reach only {figures.expected_mhz:.0f} MHz.")
    is_late = (routed_mhz or figures.expected_mhz) < mhz
    return Card("Speed", f"{figures.fps:,.0f} a second", notes, "bad" if is_late else "plain")


def _fit_card(figures: VerilogFigures, synth: SynthResult | None) -> Card:
    used = synth or figures.estimate
    names = resource_names(used.huge_ram_kbit)
    sizes = ", ".join(f"{getattr(used, key):,} {name}" for key, name in names.items())
    notes = [f"{'Synthesised' if synth else 'Estimated'}: {sizes}."]
    if synth and synth.fits is False:
        notes.append(f"Short of: {', '.join(synth.short)}.")
        return Card("Fit", f"Too large for {synth.part}", notes, "bad")
    if synth and synth.part:
        return Card("Fit", f"Fits {synth.part}", notes, "good")
    if figures.part:
        notes.append("Run hwexport synth on this folder.")
        return Card("Fit", f"Should fit {figures.part}", notes, "open")
    return Card("Fit", f"{used.lut:,} LUTs", [*notes, "Give --part to see whether it fits."])


def _board_card(figures: VerilogFigures, built: BitstreamResult | None) -> Card:
    link = _host_link(figures)
    if built is None:
        notes = [link, "Run hwexport bitstream on this folder."]
        return Card("Board", f"Not built for {figures.board} yet", notes, "open")
    if built.fmax_mhz is None:
        return Card("Board", f"Too large for {built.board}", [link], "bad")
    routed = f"Routed at {built.fmax_mhz:.1f} MHz, for a clock of {built.clock_mhz:g} MHz."
    if not built.passed:
        return Card("Board", "Misses its clock", [routed, link], "bad")
    return Card("Board", f"Built for {built.board}", [f"{built.file}.", routed, link], "good")


def _amounts(resources: Resources | None) -> list[int | None]:
    return [getattr(resources, key) if resources else None for key in RESOURCES]


def _core_table(figures: VerilogFigures, synth: SynthResult | None) -> ReportTable:
    # The estimate was made for the export's part, and synthesis may have been given another.
    estimate = figures.estimate if not synth or synth.part == figures.part else None
    room = _amounts(synth.capacity if synth else figures.capacity)
    used = _amounts(synth or figures.estimate)
    shares = [(amount or 0) / total if total else None for amount, total in zip(used, room)]
    columns = [
        Column("Resource", list(RESOURCES.values())),
        Column("Estimated", _amounts(estimate), ","),
        Column("Synthesised", _amounts(synth), ","),
        Column("Available", room, ","),
        Column("In use", shares, ".0%"),
    ]
    path = " → ".join(f"{x.layer} ({x.ns:.1f} ns)" for x in synth.critical_path) if synth else ""
    return ReportTable("The whole core", path and f"Critical path: {path}", columns)


def _layer_table(figures: VerilogFigures) -> ReportTable:
    totals = _layer_totals(figures)
    charts = {"lut": "Where the LUTs go"}
    if figures.ii_cycles > 1:
        charts["cycles"] = "Cycles a sample"
    columns = [Column("Layer", list(totals))]
    for key, title in {"cycles": "Cycles", "multipliers": "Multipliers", **RESOURCES}.items():
        cells = [layer[key] or None for layer in totals.values()]
        columns.append(Column(title, cells, ",", True, charts.get(key, "")))
    note = "The planner's estimates. All layers run at once, so the slowest sets the interval."
    if figures.dram:
        note = "The planner's estimates. The layers take turns, and their cycles include waiting."
    return ReportTable("Cycles and resources", note, columns)


def section(manifest: Manifest[VerilogFigures], results: RecordedResults) -> TargetSection:
    figures = manifest.design
    key, unit = ("cycles", "cycles") if figures.ii_cycles > 1 else ("lut", "LUTs")
    amounts = {name: layer[key] for name, layer in _layer_totals(figures).items()}
    cards = [_speed_card(figures, results), _fit_card(figures, results.synth)]
    if figures.board:
        cards.append(_board_card(figures, results.bitstream))
    return TargetSection(
        f"Verilog core {manifest.top}",
        cards,
        [_core_table(figures, results.synth), _layer_table(figures)],
        LayerCosts(unit, amounts, figures.bottleneck),
    )

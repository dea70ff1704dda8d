"""The part of an export's README that concerns the Verilog."""

from hwexport.targets.hdl.figures import ImageFigures
from hwexport.targets.hdl.integration.core import CorePort, ExportedCore, filled
from hwexport.targets.hdl.integration.memory import memory_guide

_BY_BEAT = "- A beat's first code is lowest, and `tdata` is padded to whole bytes."
_DENSE = """\
- A sample's codes lie back to back, the first one lowest, and each sample starts on a new beat."""
_KEEP = "- `tkeep` marks the bytes of a sample's last beat that hold codes."
_FRAMES = {
    None: """\
- `tlast` marks an output's last beat. Inputs are counted, and only their `tdata` is read. After a
  sample with too few or too many beats, all later ones are shifted, until a reset.""",
    "tlast": """\
- `tlast` marks the last beat of each frame, on inputs and on outputs.""",
    "tuser": """\
- `tuser` marks the first beat of an input's frame, and its `tlast` and `tkeep` are not read. Beats
  before the first `tuser` are dropped. `tlast` marks an output's last beat.""",
}
_FLAGS = """\
- Every frame gives one result. A short one is padded with zeros, and a long one is cut. For each,
  the input's output `_short` or `_long` is high for one cycle."""
_STALLS = """\
- Any port may stall for any time, but serve them all concurrently: the core need not take a whole
  input before it wants another, or before an output has to be read."""
_PLAIN = """\
- There is no `tready` and no `tlast`. A sample is taken in every cycle in which the `tvalid` of all
  inputs is high, and its results are offered for one cycle, after a fixed latency."""
_SPACED = """\
- **Samples must be at least {interval:,} cycle(s) apart,** and the first must come {waking} or more
  cycles after a reset. The core cannot stall. If a sample comes sooner, reset it."""
_RAGGED = """\
- A port with `tkeep` has a last beat that is only partly used, and `tkeep` marks its bytes."""

_STATE = """\
- The core keeps a state from each sample to the next. A stall does not change it, and a reset
  returns it to its start. After a lost or broken sample, reset the core."""


def _row(end: CorePort) -> str:
    stream = end.stream
    kind = f"{'signed' if stream.signed else 'unsigned'}, {stream.element_bits} bit(s)"
    cells = f"`{stream.prefix}`", "in" if end.is_input else "out", 8 * stream.beat_bytes
    return "| " + " | ".join(map(str, (*cells, stream.lanes, kind, f"{stream.beats:,}"))) + " |"


def _rules(core: ExportedCore) -> str:
    """All ports are alike, but for those whose beats do not divide a sample."""
    ports = [*core.inputs, *core.outputs]
    port = ports[0]
    is_dense = all(x.data_bits for x in ports)
    rules = [_DENSE if is_dense else _BY_BEAT, "- An input code outside its range saturates."]
    if any("tkeep" in x.pins for x in ports):
        rules.append(_KEEP if is_dense else _RAGGED)
    if not port.handshake:
        spaced = _SPACED.format(interval=core.figures.ii_cycles, waking=port.waking_cycles)
        return "\n".join([*rules, _PLAIN, *([spaced] if port.waking_cycles else [])])
    return "\n".join([*rules, _FRAMES[port.resync], *([_FLAGS] if port.resync else []), _STALLS])


def module_header(core: ExportedCore) -> list[str]:
    """The comment on the top module."""
    figures = core.figures
    lines = [
        f"A sample every {figures.ii_cycles} cycle(s), with a latency of {figures.latency_cycles}, "
        f"pipelined for {figures.clock_mhz:g} MHz.",
        "aresetn is synchronous and active low. The export's README.md describes the streams.",
    ]
    for end in core.ends:
        stream = end.stream
        lines.append(
            f"{stream.prefix}: {stream.size} code(s) from {end.lo} to {end.hi}, of "
            f"{stream.element_bits} bit(s) each, in {stream.beats} beat(s)."
        )
    if core.loads:
        lines.append(f"s_weights: {core.loads.weights.size} bytes, due after each reset.")
        lines.append("m_checksum: their CRC-32, which must be read.")
    return lines


def reload_guide(image: ImageFigures) -> str:
    return filled("reload_guide.md", size=f"{image.bytes:,}", crc=f"{image.crc32:08x}")


def guide(core: ExportedCore) -> str:
    figures = core.figures
    size = core.figures.estimate
    state = f"\n{_STATE}" if core.model.states else ""
    return filled(
        "guide.md",
        top=core.top,
        pins=", ".join(f"`_{pin}`" for pin in core.outputs[0].pins),
        rules=_rules(core) + state,
        sources=" ".join(core.sources),
        memory=memory_guide(core),
        ports="\n".join(map(_row, core.ends)),
        interval=f"{figures.ii_cycles:,}",
        latency=f"{figures.latency_cycles:,}",
        mhz=f"{figures.clock_mhz:g}",
        fps=f"{figures.fps:,.1f}",
        microseconds=f"{figures.latency_cycles / figures.clock_mhz:,.2f}",
        part=f"`{core.part.name}`" if core.part else "a Xilinx 7-series part, since none was named",
        **{name: f"{amount:,}" for name, amount in size},
    )

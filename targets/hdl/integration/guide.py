"""The part of an export's README that concerns the Verilog."""

from hwexport.targets.hdl.integration.core import CorePort, ExportedCore, filled

_HANDSHAKE = """\
- `tlast` marks an output's last beat. Inputs are counted, and their `tlast` is not read. After a
  sample with too few or too many beats, all later ones are shifted, until a reset.
- Any port may stall for any time, but serve them all concurrently: the core need not take a whole
  input before it wants another, or before an output has to be read."""
_PLAIN = """\
- There is no `tready` and no `tlast`. A sample is taken in every cycle in which the `tvalid` of all
  inputs is high, and its results are offered for one cycle, after a fixed latency."""


def _row(end: CorePort) -> str:
    stream = end.stream
    kind = f"{'signed' if stream.signed else 'unsigned'}, {stream.element_bits} bit(s)"
    cells = f"`{stream.prefix}`", "in" if end.is_input else "out", 8 * stream.beat_bytes
    return "| " + " | ".join(map(str, (*cells, stream.lanes, kind, f"{stream.beats:,}"))) + " |"


def guide(core: ExportedCore) -> str:
    figures = core.figures
    size = core.figures.estimate
    return filled(
        "guide.md",
        top=core.top,
        pins=", ".join(f"`_{pin}`" for pin in core.outputs[0].pins),
        rules=_HANDSHAKE if core.outputs[0].handshake else _PLAIN,
        sources=" ".join(core.sources),
        ports="\n".join(map(_row, core.ends)),
        interval=f"{figures.ii_cycles:,}",
        latency=f"{figures.latency_cycles:,}",
        mhz=f"{figures.clock_mhz:g}",
        fps=f"{figures.fps:,.1f}",
        microseconds=f"{figures.latency_cycles / figures.clock_mhz:,.2f}",
        part=f"`{core.part.name}`" if core.part else "a Xilinx 7-series part, since none was named",
        **{name: f"{amount:,}" for name, amount in size},
    )

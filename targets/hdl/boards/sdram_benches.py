"""A board's design with a model of its SDRAM on the pins, for the simulator."""

from dataclasses import replace
from importlib import resources

from hwexport.sim.job import SimulatedCore
from hwexport.sim.memory_port import BASE_PIN, PREFIX, axi_pins
from hwexport.sim.serial_port import SimulatedBoard
from hwexport.targets.hdl.boards.catalog import SerialBoard
from hwexport.targets.hdl.boards.image_loading import PAGE_BYTES
from hwexport.targets.hdl.boards.pins import sdram_widths
from hwexport.targets.hdl.boards.sdram import declared, joined, wires

_WHOLE = """\
module {top}_bench (input wire osc, input wire rx, output wire tx);
{chip}  {top}_board board (.osc(osc), .rx(rx), .tx(tx){pads});
endmodule
"""
_WITHOUT_LINK = """\
module {top}_bench (input wire aclk, input wire aresetn, {ports});
  wire ready;
{wires}{chip}  {top} core (.aclk(aclk), .aresetn(aresetn && ready), .{base}(32'd0){bus}{streams});
  {top}_sdram sdram (
      .clock(aclk), .shifted(!aclk), .reset(!aresetn), .ready(ready), .word_valid(1'b0){bus}{pads});
endmodule
"""
_CHIP = """\
  hwexport_sdram #(.MHZ({mhz}), .POWER_UP_NS({wait}), .BYTES({size}), .IMAGE("../{image}"),
      .PRELOADED({preloaded})) chip ({pads});
"""
_POWER_UP_NS = 100_000


def _chip(core: SimulatedCore, board: SerialBoard, mhz: float, preloaded: int, wait: int) -> str:
    assert core.memory
    pads = sdram_widths(board)
    return wires(pads) + _CHIP.format(
        mhz=mhz,
        wait=wait,
        size=core.memory.size_bytes + 1,
        image="/".join(core.memory.image.parts[-2:]),
        preloaded=preloaded,
        pads=joined(pads).lstrip(","),
    )


def _with_bench(design: SimulatedBoard, top: str, bench: str) -> SimulatedBoard:
    model = (resources.files("hwexport.sim") / "sdram.v").read_text("utf-8")
    controller = design.paths[-1].with_name(f"{top}_sdram.v")
    return replace(
        design,
        top=f"{top}_bench",
        paths=(*design.paths, controller),
        models={**design.models, "sdram_model.v": model, "sdram_bench.v": bench},
        memory=None,
    )


def whole_design(
    core: SimulatedCore, design: SimulatedBoard, board: SerialBoard, mhz: float
) -> SimulatedBoard:
    """A byte on the link takes hundreds of cycles, so only the image's last page is left to it."""
    assert core.memory
    preloaded = max(core.memory.image.stat().st_size - 1, 0) // PAGE_BYTES * PAGE_BYTES
    chip = _chip(core, board, mhz, preloaded, _POWER_UP_NS)
    bench = _WHOLE.format(top=core.top, chip=chip, pads=joined(sdram_widths(board)))
    return _with_bench(design, core.top, bench)


def without_link(
    core: SimulatedCore, design: SimulatedBoard, board: SerialBoard, mhz: float
) -> SimulatedBoard:
    """The core and the controller, with the core's own streams as ports and the image in place."""
    assert core.memory
    inputs: dict[str, int] = {}
    outputs: dict[str, int] = {}
    for port in (*core.inputs, *core.outputs):
        for pin, bits in port.pins.items():
            leaves = (port in core.outputs) != (pin == "tready")
            (outputs if leaves else inputs)[f"{port.prefix}_{pin}"] = bits
    bus = {f"{PREFIX}_{name}": pin.bits for name, pin in axi_pins(core.memory.data_bits).items()}
    bench = _WITHOUT_LINK.format(
        top=core.top,
        ports=", ".join(declared("input wire", inputs) + declared("output wire", outputs)),
        wires=wires(bus),
        chip=_chip(core, board, mhz, core.memory.image.stat().st_size, wait=0),
        base=BASE_PIN,
        bus=joined(bus),
        streams=joined(inputs | outputs),
        pads=joined(sdram_widths(board)),
    )
    return _with_bench(design, core.top, bench)

"""What the benches, the host code and the guide gain when the core has external memory."""

import zlib

from hwexport.sim.memory_port import ALIGNMENT, BASE_PIN, PREFIX, SIMULATED_BASE, memory_pins
from hwexport.targets.hdl.integration.core import ExportedCore, filled

_UNREAD = "arid", "arsize", "arburst", "awid", "awlen", "awsize", "awburst"
"""The signals for which the Verilog bench's memory has no port."""


def memory_host_files(core: ExportedCore) -> dict[str, str]:
    if not (dram := core.figures.dram):
        return {}
    assert core.image is not None
    values = {"top": core.top, "image": dram.image, "size": dram.size_bytes}
    values |= {"alignment": ALIGNMENT, "image_bytes": len(core.image)}
    values["checksum"] = f"0x{zlib.crc32(core.image):08X}"
    return {
        f"host/{core.top}_memory.h": filled("memory.h", **values),
        f"host/{core.top}_memory.py": filled("memory.py.in", **values),
    }


def memory_guide(core: ExportedCore) -> str:
    if not (dram := core.figures.dram):
        return ""
    return filled(
        "memory_guide.md",
        top=core.top,
        image=dram.image,
        bits=dram.data_bits,
        rate=f"{dram.bytes_per_cycle:g}",
        read=f"{dram.read_bytes:,}",
        written=f"{dram.written_bytes:,}",
        size=f"{dram.size_bytes:,}",
        alignment=f"{ALIGNMENT:,}",
    )


def memory_instance(core: ExportedCore) -> str:
    """For the Verilog bench: a wire for each of the core's pins, and the memory on them."""
    dram = core.figures.dram
    assert dram
    pins = memory_pins(dram.data_bits)
    lines = [f"  wire [{pin.bits - 1}:0] {name};" for name, pin in pins.items()]
    served = [x for x in pins if x.startswith(PREFIX) and x.rpartition("_")[2] not in _UNREAD]
    sizes = f"32'h{SIMULATED_BASE:x}, {dram.size_bytes}, {dram.data_bits // 8}"
    lines += [
        f"  assign {BASE_PIN} = 32'h{SIMULATED_BASE:x};",
        f'  {core.top}_tb_memory #({{VECTORS, "../{dram.image}"}}, {sizes}) memory (',
        ",\n".join(f"      .{name}({name})" for name in ("aclk", "aresetn", *served)),
        "  );\n",
    ]
    return "\n".join(lines)

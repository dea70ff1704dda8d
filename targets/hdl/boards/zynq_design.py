"""The Vivado scripts and the PYNQ driver of a core on a Zynq board, and its part of the README."""

from importlib import resources
from pprint import pformat

from hwexport.bundle.folder import Files
from hwexport.sim.memory_port import PREFIX
from hwexport.targets.hdl.boards.catalog import ZynqBoard
from hwexport.targets.hdl.boards.stored import FOLDER
from hwexport.targets.hdl.integration.core import ExportedCore, filled

_PROCESSORS = {"xc7": "zynq7.tcl", "xcup": "zynqmp.tcl"}


def zynq_files(core: ExportedCore, board: ZynqBoard) -> Files:
    assert core.part
    top = core.top
    mhz = f"{core.figures.clock_mhz:g}"
    shared = {
        "top": top,
        "title": board.title,
        "part": core.part.vivado_name,
        "inputs": " ".join(port.prefix for port in core.all_inputs),
        "outputs": " ".join(port.prefix for port in core.all_outputs),
        "master": f" {PREFIX}" if core.figures.dram else "",
    }
    build = filled(
        "build.tcl",
        __package__,
        **shared,
        board_part=board.board_part,
        processor=filled(_PROCESSORS[core.part.family.name], __package__, mhz=mhz).strip(),
        memory=filled("memory.tcl", __package__) if core.figures.dram else "",
        port_bits=core.inputs[0].data_bits,
        memory_bits=max(core.inputs[0].data_bits or 0, board.port_bits),
    )
    ports: dict[bool, dict[str, tuple[str, int]]] = {True: {}, False: {}}
    for end in core.ends:
        ports[end.is_input][end.port.name] = f"dma_{end.stream.prefix}", end.stream.sample_bytes
    weights = core.figures.weights_file
    driver = filled(
        "pynq.py.in",
        __package__,
        top=top,
        title=board.title,
        mhz=mhz,
        seconds=f"{1 + 4e-6 * core.figures.latency_cycles / core.figures.clock_mhz:.1f}",
        weight_bytes=weights.bytes if weights else 0,
        weights_crc=f"0x{weights.crc32:08x}" if weights else None,
        has_memory=core.figures.dram is not None,
        inputs=pformat(ports[True], sort_dicts=False),
        outputs=pformat(ports[False], sort_dicts=False),
    )
    texts = {
        f"{FOLDER}/package_ip.tcl": filled(
            "package_ip.tcl", __package__, **shared, sources=" ".join(core.sources)
        ),
        f"{FOLDER}/build.tcl": build,
        f"host/{top}_pynq.py": driver,
        f"host/{top}_dma.py": (resources.files(__package__) / "dma_driver.py").read_text("utf-8"),
    }
    return {name: text.encode() for name, text in texts.items()}


def zynq_guide(core: ExportedCore, board: ZynqBoard) -> str:
    text = filled("zynq_guide.md", __package__, top=core.top, title=board.title)
    if dram := core.figures.dram:
        size = f"{dram.size_bytes:,}"
        text += filled("zynq_memory_guide.md", __package__, image=dram.image, size=size)
    if core.figures.weights_file:
        text += "Copy `weights.bin` to that folder too. The driver checks it, and loads it.\n\n"
    return text

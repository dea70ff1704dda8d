"""`bitstream`: builds a board's design, with Yosys and nextpnr or with Vivado."""

import re
import shutil
import tempfile
from functools import partial
from pathlib import Path

from hwexport.bundle.folder import Files
from hwexport.bundle.results import BitstreamResult
from hwexport.errors import TargetError, ToolError
from hwexport.progress import phases, working
from hwexport.targets.hdl.boards.catalog import SerialBoard, ZynqBoard
from hwexport.targets.hdl.boards.flows import flow_of
from hwexport.targets.hdl.boards.stored import FOLDER, bitstream_name, board_of, program_command
from hwexport.targets.hdl.devices.parts import find_part
from hwexport.targets.hdl.figures import resources
from hwexport.targets.hdl.runner import VerilogExport, core_of
from hwexport.targets.hdl.toolchain import routing, synthesis
from hwexport.tools.locate import environment, follow, run, tail

_VIVADO_PHASES = {"^hwexport: block design": "the block design", "^hwexport: impl": "building"}


def _copy_design(export: VerilogExport, work: Path, flat: bool) -> None:
    """Tools run on copies of the export's own files, and so write nothing into it."""
    for name in export.manifest.files:
        if name.startswith(("rtl/", f"{FOLDER}/")):
            copy = work / (Path(name).name if flat else name)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(export.read(name))


def _with_nextpnr(
    export: VerilogExport, board: SerialBoard, result: BitstreamResult, work: Path
) -> Files:
    top = core_of(export).top
    part = find_part(board.part)
    flow = flow_of(board)
    file = bitstream_name(board, top)
    names = {"pins": f"{top}.{flow.constraint_suffix}", "bitstream": "packed", "die": part.die}
    routing.router(part)  # installs nextpnr if need be, before Yosys runs
    _copy_design(export, work, flat=True)
    module = f"{top}_board"
    with phases("Yosys") as say:
        mapped = synthesis.synthesise(work, module, part.family, say, part.dsp > 0, has_pins=True)
    result.used = resources(mapped[module].cost, part.family)
    result.capacity = resources(part.capacity, part.family)
    layers = {stage.name: stage.label for stage in export.manifest.design.stages}
    options = [option.format(**names) for option in flow.nextpnr_options]
    with phases("nextpnr") as say:
        attempt = partial(routing.route, work, part, result.clock_mhz, layers, say, options)
        routed = routing.best_of_seeds(attempt, result.clock_mhz)
    if routed:
        result.fmax_mhz = routed.fmax_mhz
        result.critical_path = routed.critical_path
    if (result.fmax_mhz or 0) < result.clock_mhz:
        return {}
    with working("Packing the bitstream"):
        done = run([word.format(**names) for word in flow.packer], cwd=work)
    if done.returncode:
        raise TargetError(f"{flow.packer[0]} cannot pack the design:\n{tail(done.stdout)}")
    result.program = program_command(board, str(export.path / file))
    return {file: (work / names["bitstream"]).read_bytes()}


def _with_vivado(
    export: VerilogExport, board: ZynqBoard, result: BitstreamResult, work: Path
) -> Files:
    script = f"{FOLDER}/build.tcl"
    if (vivado := shutil.which("vivado", path=environment()["PATH"])) is None:
        raise ToolError(
            f"A bitstream for the {board.title} needs Vivado, which is not on PATH. Where you have "
            f"it, run this in {export.path}: vivado -mode batch -source {script}"
        )
    _copy_design(export, work, flat=False)
    command = [vivado, "-mode", "batch", "-notrace", "-source", script]
    with phases("Vivado") as say:
        _, log = follow(command, work, _VIVADO_PHASES, say)
    if not (timing := re.search(r"^hwexport: reaches ([\d.]+) of ([\d.]+) MHz", log, re.MULTILINE)):
        raise TargetError(f"Vivado could not build the design:\n{log}")
    result.fmax_mhz, result.clock_mhz = map(float, timing.groups())
    file = bitstream_name(board, core_of(export).top)
    names = [file, file.removesuffix("bit") + "hwh"]
    return {name: (work / name).read_bytes() for name in names if (work / file).exists()}


def build_bitstream(export: VerilogExport) -> tuple[BitstreamResult, Files]:
    """There is a bitstream only if the design fits and meets its clock."""
    board = board_of(export, "A bitstream")
    figures = export.manifest.design
    result = BitstreamResult(
        board=str(figures.board),
        file=None,
        files=[],
        clock_mhz=figures.clock_mhz,
        fmax_mhz=None,
        passed=False,
    )
    with tempfile.TemporaryDirectory(prefix="hwexport-") as scratch:
        if isinstance(board, ZynqBoard):
            files = _with_vivado(export, board, result, Path(scratch))
        else:
            files = _with_nextpnr(export, board, result, Path(scratch))
    result.files = list(files)
    result.file = next(iter(files), None)
    result.passed = bool(files)
    return result, files

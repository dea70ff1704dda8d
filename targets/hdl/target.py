"""The Verilog target. It imports Amaranth late, so that running an export starts quickly."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from hwexport.bundle.folder import Files
from hwexport.bundle.manifest import Manifest
from hwexport.bundle.results import BitstreamResult, LadderResult, RecordedResults, SynthResult
from hwexport.config.gathering import restored
from hwexport.ir.graph import Array
from hwexport.ir.model import Model
from hwexport.ir.names import identifier
from hwexport.report.section import TargetSection
from hwexport.targets.base import Engine, Exported, Observation, Runner, Target
from hwexport.targets.hdl import report
from hwexport.targets.hdl.figures import VerilogFigures
from hwexport.targets.hdl.options import VerilogOptions
from hwexport.targets.hdl.runner import (
    TIMED_WITH_MEMORY,
    Simulation,
    SimulatorRunner,
    VerilogExport,
    intact_file,
)

BOARD = Engine("board", 64, takes_serial=True)
BOARD_SIM = Engine("board-sim", 8)


class VerilogTarget(Target[VerilogOptions, VerilogFigures]):
    name = "verilog"
    noun = "a Verilog export"
    engines = (Engine("verilator", 8), Engine("cocotb", 4), Engine("icarus", 4), BOARD, BOARD_SIM)
    holds_state = True
    after_verify = "synth"
    alternatives: ClassVar[Mapping[str, str]] = {
        "bench": "`hwexport verify` measures its cycles.",
        "tune": "Export it again with a lower --ii.",
    }
    options = VerilogOptions
    figures = VerilogFigures

    def resolve(self, options: VerilogOptions, source: Path) -> VerilogOptions:
        from hwexport.targets.hdl.toolchain.verilog import check_top, is_module_name

        top = options.top
        if top is None:
            stem = identifier(source.stem)
            top = stem if is_module_name(stem) else f"model_{stem}"
        check_top(top)
        options.request()  # refuses an unknown part
        return options.model_copy(update={"top": top})

    def export(self, model: Model, options: VerilogOptions) -> Exported[VerilogFigures]:
        from hwexport.targets.hdl.export import export

        return export(model, options)

    def ladder(
        self, model: Model, options: VerilogOptions, intervals: Sequence[int]
    ) -> LadderResult:
        from hwexport.targets.hdl.ladder import ladder

        return ladder(model, options, intervals)

    def is_data(self, name: str) -> bool:
        return name.endswith((".hex", ".bin"))

    def is_code(self, name: str) -> bool:
        return name.startswith(("rtl/", "board/"))

    def reload(self, export: VerilogExport, model: Model) -> Exported[VerilogFigures]:
        given = export.manifest.options | {"top": export.manifest.top}
        return self.export(model, restored(VerilogOptions, given, export.path))

    def open(self, export: VerilogExport, engine: Engine, device: str | None) -> Runner:
        for name in export.manifest.files:
            if name.endswith(".bin"):
                intact_file(export, name)
        if engine not in (BOARD, BOARD_SIM):
            return SimulatorRunner(export, engine.name)
        from hwexport.targets.hdl.boards.runners import open_board, open_simulated_board

        return open_board(export, device) if engine is BOARD else open_simulated_board(export)

    def default_samples(self, export: VerilogExport, engine: Engine) -> int:
        return TIMED_WITH_MEMORY if export.manifest.design.dram else engine.default_samples

    def observe(
        self, export: VerilogExport, engine: Engine, inputs: Sequence[Array], device: str | None
    ) -> Observation:
        if engine is BOARD:
            return super().observe(export, engine, inputs, device)
        if engine is BOARD_SIM:
            from hwexport.targets.hdl.boards.runners import observe_simulated_board

            return observe_simulated_board(export, inputs)
        return Simulation(export, engine.name).observe(inputs)

    def synth(self, export: VerilogExport, part: str | None, route: bool) -> SynthResult:
        from hwexport.targets.hdl.synth import synthesise

        given = export.manifest.options | ({} if part is None else {"part": part})
        if "board" in given:  # its clock is lower if the model turned out to need its DRAM
            given |= {"clock": export.manifest.design.clock_mhz}
        if part is not None and "board" in given:  # the core alone
            given |= {"board": None, "baud": None}
        return synthesise(export, restored(VerilogOptions, given, export.path).request(), route)

    def bitstream(self, export: VerilogExport) -> tuple[BitstreamResult, Files]:
        from hwexport.targets.hdl.boards.bitstream import build_bitstream

        return build_bitstream(export)

    def command_after_verify(self, export: VerilogExport, engine: Engine) -> str:
        if export.manifest.design.board is None:
            return self.after_verify
        return "" if engine is BOARD else "bitstream"

    def title(self, manifest: Manifest[VerilogFigures]) -> str:
        return f"Verilog core `{manifest.top}`"

    def warnings(self, manifest: Manifest[VerilogFigures]) -> list[str]:
        return report.clock_warnings(manifest)

    def summary(self, manifest: Manifest[VerilogFigures], brief: bool) -> Iterator[str]:
        return report.summary(manifest, brief)

    def report(
        self,
        manifest: Manifest[VerilogFigures],
        read: Callable[[str], bytes],
        results: RecordedResults,
    ) -> TargetSection:
        return report.section(manifest, results)


VERILOG = VerilogTarget()

"""An exported core, as its benches, scripts and helpers see it."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from string import Template

from hwexport.ir.model import Model, Port
from hwexport.sim.loading import CoreStreams, Loads
from hwexport.sim.ports import StreamPort
from hwexport.targets.hdl.devices.parts import Part
from hwexport.targets.hdl.figures import VerilogFigures


class _FileTemplate(Template):
    delimiter = "@@"  # both Verilog and Tcl are full of dollars


def filled(template: str, package: str = __package__, /, **values: object) -> str:
    """A file of the package's `templates` folder, with its `@@names` replaced."""
    text = (resources.files(package) / "templates" / template).read_text("utf-8")
    return _FileTemplate(text).substitute(values)


@dataclass(frozen=True)
class CorePort:
    """One of the model's ports, with the stream that carries it and the range of its codes."""

    port: Port
    stream: StreamPort
    lo: int
    hi: int
    is_input: bool

    @property
    def name(self) -> str:
        return self.stream.prefix.split("_", 2)[2]


@dataclass(frozen=True)
class ExportedCore(CoreStreams):
    top: str
    model: Model
    inputs: Sequence[StreamPort]
    outputs: Sequence[StreamPort]
    sources: Sequence[str]
    """The names of its Verilog files."""
    part: Part | None
    figures: VerilogFigures
    loads: Loads | None = None

    @property
    def ends(self) -> list[CorePort]:
        model = self.model
        streams = (*self.inputs, *self.outputs)
        return [
            CorePort(port, stream, x.bounds.min, x.bounds.max, index < len(self.inputs))
            for index, (port, stream, x) in enumerate(
                zip(model.inputs + model.outputs, streams, model.port_values)
            )
        ]

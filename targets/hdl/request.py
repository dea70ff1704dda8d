"""The user's request to the planner: speed, part, clock, latency and choices for layers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, Literal, Self

from hwexport.ir.graph import Node
from hwexport.ir.model import Model
from hwexport.sim.ports import Resync
from hwexport.targets.hdl.devices.families import XC7, Fabric
from hwexport.targets.hdl.devices.parts import Part

DEFAULT_CLOCK = 100.0

MemoryKind = Literal["block", "lut"]


@dataclass(frozen=True)
class Override:
    """Choices for the nodes that come from an ONNX node whose name matches `pattern`."""

    pattern: str
    ii: int | None = None
    output_lanes: int | None = None
    input_lanes: int | None = None
    multipliers: Literal["dsp", "fabric"] | None = None
    weight_memory: MemoryKind | None = None
    buffer_memory: MemoryKind | None = None

    def matches(self, node: Node) -> bool:
        return any(name == self.pattern or fnmatchcase(name, self.pattern) for name in node.origin)


@dataclass(frozen=True)
class Request:
    ii: int | None = None
    fps: float | None = None
    part: Part | None = None
    clock: float | None = None
    latency: int | None = None
    overrides: Sequence[Override] = ()
    plain: bool = False
    """Ports with no handshake."""
    port_bits: int | None = None
    resync: Resync | None = None
    board: str | None = None
    baud: int | None = None
    """Only for a board with a serial link."""
    dram: float | None = None
    """The bytes a cycle that external memory can move, reads and writes together."""
    dram_bits: int | None = None
    """The width of the memory's port, if a board fixes it."""
    shares_multipliers: bool = True
    """Whether layers may take turns on a multiplier, which the top level must then build."""
    states: tuple[int, ...] = ()
    """The initial code of each state. Their tensors are the graph's last inputs and outputs."""

    @property
    def mhz(self) -> float:
        return self.clock or DEFAULT_CLOCK

    @cached_property
    def fabric(self) -> Fabric:
        """With no part, the design is made for the 7 series."""
        return self.part.fabric(self.mhz) if self.part else Fabric(XC7, self.mhz)

    @property
    def interval(self) -> int | None:
        return self.ii if self.fps is None else int(min(self.mhz * 1e6 / self.fps, 1e15))

    @property
    def is_default(self) -> bool:
        """Whether it gives no speed, part or latency, so that no search is worth the wait."""
        return self.interval is None and not (self.part or self.latency)

    def with_states_of(self, model: Model) -> Self:
        return replace(self, states=tuple(state.initial for state in model.states))

    def chosen(self, node: Node | None, key: str) -> Any:
        """What the last override that matches the node says, or None."""
        for override in reversed(self.overrides):
            if node and getattr(override, key) is not None and override.matches(node):
                return getattr(override, key)
        return None

"""What a compiled graph does when it runs: calls of C functions, and loops of calls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hwexport.ir.graph import Value


class TensorArgument(NamedTuple):
    value: Value
    is_written: bool
    stride: int = 0
    """In a loop, the bytes by which the pointer advances with each iteration."""


@dataclass(frozen=True, eq=False)
class FunctionCall:
    """Its arguments are the tensors, the constants, and then the scratch memory if it has any."""

    function: str
    tensors: Sequence[TensorArgument]
    constants: Sequence[int]
    """Offsets in the weights."""
    scratch_bytes: int
    label: str
    macs: int = 0
    leads: Mapping[Value, int] = field(default_factory=dict)
    """The result may overwrite these operands, if it starts at least so many bytes before them."""

    @property
    def values(self) -> list[Value]:
        return [x.value for x in self.tensors]


@dataclass(frozen=True, eq=False)
class CallLoop:
    """A scan. All tensors that it touches are live throughout."""

    count: int
    calls: Sequence[FunctionCall]
    label: str
    macs: int

    @property
    def values(self) -> list[Value]:
        return [x for call in self.calls for x in call.values]

    @property
    def scratch_bytes(self) -> int:
        return max((call.scratch_bytes for call in self.calls), default=0)


RunStep = FunctionCall | CallLoop

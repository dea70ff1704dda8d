"""Trains a C export through its integer functions: in this process, or in the emulator."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hwexport.bundle.folder import Export
from hwexport.errors import InputError
from hwexport.ir.graph import Array, Shape
from hwexport.targets.c.figures import CFigures
from hwexport.targets.training.trainer import Trainer, sample_by_sample

if TYPE_CHECKING:
    from hwexport.targets.c.arm.runner import EmulatedRuntime
    from hwexport.targets.c.runner import NativeRuntime

ENTRIES = "accumulate_codes", "update_codes"
DECLARATIONS = """
int hwexport_update(void *arena, int32_t rate);
void hwexport_accumulate(void *arena, size_t count, int64_t *losses, void **codes);
"""

_Place = tuple[int, Shape, np.dtype[Any]]


def _size(place: _Place) -> int:
    return math.prod(place[1]) * place[2].itemsize


def _places(export: Export[CFigures]) -> tuple[list[_Place], dict[str, _Place]]:
    """Those of the step's ports, and those of the variables."""
    training = export.model.training
    figures = export.manifest.design.training_offsets
    assert training
    step = training.step
    graph = step.model.graph
    values = *graph.inputs[: len(step.inputs)], *graph.outputs[: len(step.outputs)]
    if figures:
        ports = [(at, x.shape, x.bounds.dtype) for at, x in zip(figures.step_ports, values)]
        variables = {
            x.name: (at, x.codes.shape, x.bounds.dtype)
            for at, x in zip(figures.variables, training.variables)
        }
        ends = [place[0] + _size(place) for place in (*ports, *variables.values())]
        is_whole = len(ends) == len(values) + len(training.variables)
        if is_whole and max(ends) <= export.manifest.design.arena_bytes:
            return ports, variables
    raise InputError(f"The manifest of {export.path} does not suit its code. Export again.")


def sample_spans(export: Export[CFigures]) -> list[tuple[int, int]]:
    """The offset and the size of each input of the step, if there is one."""
    if not (training := export.model.training):
        return []
    return [(x[0], _size(x)) for x in _places(export)[0][: len(training.step.inputs)]]


class ArenaTrainer(Trainer):
    """A subclass reaches the arena's bytes, and calls the export's functions."""

    def __init__(self, export: Export[CFigures]) -> None:
        self._ports, self._variables = _places(export)

    @abstractmethod
    def _bytes(self, offset: int, size: int) -> bytes: ...

    @abstractmethod
    def _put_bytes(self, offset: int, data: bytes) -> None: ...

    @abstractmethod
    def _call_update(self, rate: int) -> None: ...

    def _read(self, place: _Place) -> Array:
        offset, shape, dtype = place
        data = self._bytes(offset, _size(place))
        return np.frombuffer(data, dtype).reshape(shape).astype(np.int64)

    def _write(self, place: _Place, codes: Array) -> None:
        self._put_bytes(place[0], codes.astype(place[2]).tobytes())

    def update(self, rate: int) -> int:
        before = self._saturated()
        self._call_update(rate)
        return self._saturated() - before

    def _saturated(self) -> int:
        return int.from_bytes(self._bytes(0, 8), "little")

    def variables(self) -> dict[str, Array]:
        return {name: self._read(place) for name, place in self._variables.items()}

    def restore(self, codes: Mapping[str, Array]) -> None:
        for name, place in self._variables.items():
            self._write(place, codes[name])


class NativeTrainer(ArenaTrainer):
    def __init__(self, export: Export[CFigures], runtime: "NativeRuntime") -> None:
        super().__init__(export)
        self._runtime = runtime
        self._arena = runtime.ffi.buffer(runtime.arena)
        self._losses_type = runtime.ffi.typeof("int64_t[]")

    def _bytes(self, offset: int, size: int) -> bytes:
        return bytes(self._arena[offset : offset + size])

    def _put_bytes(self, offset: int, data: bytes) -> None:
        self._arena[offset : offset + len(data)] = data

    def _call_update(self, rate: int) -> None:
        self._runtime.library.hwexport_update(self._runtime.arena, rate)

    def accumulate(self, inputs: Sequence[Array]) -> tuple[Array, int]:
        """The loop is in C, since a sample can take less time than a call from Python."""
        runtime = self._runtime
        ffi = runtime.ffi
        arrays = [np.ascontiguousarray(x, place[2]) for x, place in zip(inputs, self._ports)]
        losses = np.empty(len(arrays[0]), np.int64)
        pointers = list(map(ffi.from_buffer, arrays))
        before = self._saturated()
        runtime.library.hwexport_accumulate(
            runtime.arena, len(losses), ffi.from_buffer(self._losses_type, losses), pointers
        )
        return losses, self._saturated() - before


class EmulatedTrainer(ArenaTrainer):
    """The runtime must have been built with `ENTRIES`."""

    def __init__(self, export: Export[CFigures], runtime: "EmulatedRuntime") -> None:
        super().__init__(export)
        self._runtime = runtime

    def _bytes(self, offset: int, size: int) -> bytes:
        return self._runtime.emulator.read(self._runtime.arena + offset, size)

    def _put_bytes(self, offset: int, data: bytes) -> None:
        self._runtime.emulator.write(self._runtime.arena + offset, data)

    def _step(self, inputs: Sequence[Array]) -> list[Array]:
        for place, codes in zip(self._ports, inputs):
            self._write(place, codes)
        self._runtime.call("accumulate_codes")
        return list(map(self._read, self._ports[len(inputs) :]))

    def accumulate(self, inputs: Sequence[Array]) -> tuple[Array, int]:
        return sample_by_sample(self._step, inputs)

    def _call_update(self, rate: int) -> None:
        self._runtime.call("update_codes", rate)

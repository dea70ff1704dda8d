"""Turns a `Circuit` and its `Pipeline` into Amaranth signals and registers."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
from amaranth import hdl

from hwexport.ir.bounds import width
from hwexport.ir.names import identifier
from hwexport.targets.hdl.adders.circuit import Bit, Cell, Circuit
from hwexport.targets.hdl.adders.pipeline import Pipeline
from hwexport.targets.hdl.rtl.logic import Logic, Wire, in_luts

_TRUTH_TABLE_BITS = 8
_WORDS = {
    "input": "input",
    "add": "sum",
    "count": "counts",
    "table": "entry",
    "leaf": "leaf",
    "other": "value",
    "state": "with_state",
}


class CircuitBuilder:
    """`register(wire, stage, name)` returns a wire of that pipeline stage, delayed to the next.

    `names` maps each layer to the name of its submodule. Icarus's time to compile a module grows
    with the square of its signals. Other layers are built in `logic` itself. `controls` has two
    wires for each stage, which a state needs: a sample leaves the stage, and the state is cleared.
    """

    def __init__(
        self,
        circuit: Circuit,
        pipeline: Pipeline,
        logic: Logic,
        register: Callable[[Wire, int, str], Wire],
        names: Mapping[str, str],
        controls: Sequence[tuple[Wire, Wire]] = (),
    ) -> None:
        self._controls = controls
        self._circuit = circuit
        self._pipeline = pipeline
        self._logic = logic
        self._register = register
        self._names = names
        self._places: list[dict[int, tuple[Wire, int]]] = [{} for _ in range(pipeline.stages)]
        """For each pipeline stage, the signal and the bit index that hold each net."""

    def build(self, inputs: Sequence[Wire]) -> None:
        """`inputs` has a wire for each input cell."""
        cells = self._circuit.cells
        given = dict(zip((i for i, cell in enumerate(cells) if cell.kind == "input"), inputs))
        for index, stage in self._pipeline.stage_of.items():
            layer = cells[index].layer
            with self._module_of(layer) if layer and layer in self._names else nullcontext():
                self._build(cells[index], stage, given.get(index))

    def _module_of(self, layer: str) -> AbstractContextManager[None]:
        header = [
            f"Layer {identifier(layer)}, unrolled: it takes a sample in every cycle.",
            "A register whose name ends in _sN feeds stage N of the model's pipeline.",
        ]
        return self._logic.within(self._names[layer], header)

    def _build(self, cell: Cell, stage: int, given: Wire) -> None:
        name = self._logic.numbered(_WORDS[cell.kind])
        value = self._value(cell, stage) if given is None else given
        signal = self._logic.wire(value, len(cell.nets), name)
        nets = list(cell.nets)
        while nets:
            self._places[stage] |= {net: (signal, at) for at, net in enumerate(nets)}
            if nets := [net for net in nets if self._pipeline.last_read.get(net, 0) > stage]:
                later = self.gather([2 * n for n in nets], stage)
                signal = self._register(later, stage, f"{name}_s{stage + 1}")
                stage += 1

    def gather(self, bits: Sequence[Bit], stage: int) -> Wire:
        """The bits as one value in `stage`. Adjacent bits of a signal become one slice."""
        places = self._places[stage]
        parts = []

        def source(item: tuple[int, Bit]) -> tuple[int, int] | None:
            position, bit = item
            if bit <= 1:
                return None
            signal, at = places[bit >> 1]
            return id(signal), at - position

        for key, items in itertools.groupby(enumerate(bits), source):
            run = [bit for _, bit in items]
            if key is None:
                parts.append(hdl.C(sum(bit << at for at, bit in enumerate(run)), len(run)))
            else:
                signal, at = places[run[0] >> 1]
                parts.append(signal if len(run) == len(signal) else signal[at : at + len(run)])
        word = parts[0] if len(parts) == 1 else hdl.Cat(*parts)
        flips = sum((bit > 1 and bit & 1) << at for at, bit in enumerate(bits))
        return word ^ hdl.C(flips, len(bits)) if flips else word

    def _value(self, cell: Cell, stage: int) -> Wire:
        if cell.kind == "add":
            return self._add(cell, stage)
        rows = [self.gather(row, stage) for row in cell.operands]
        if cell.kind == "count":
            tables = (hdl.C(truth, 1 << len(row)) >> row for truth, row in zip(cell.detail, rows))
            return hdl.Cat(table[0] for table in tables)
        if cell.kind in ("table", "leaf"):
            return self._table(self._logic.wire(rows[0]), cell.detail)
        if cell.kind == "state":
            return cell.detail.build(self._logic, rows, *self._controls[stage])
        return cell.detail(*rows)

    def _add(self, cell: Cell, stage: int) -> Wire:
        """The carry-in comes from an extra low column, which also stops Yosys from merging adders.

        Only the second operand's logic can share the adder's LUTs. Yosys may swap the operands of a
        sum but not of a difference, so such an adder is written as a subtraction.
        """
        a, b, (carry,) = cell.operands
        live = [bit for bit in b if bit > 1]
        inverse = [bit ^ 1 for bit in b]
        if carry > 1 and carry & 1 and self._circuit.fabric.family.fuses_counters:
            # Beside a one, and above a column that carries nothing, it needs no inverter.
            total = self.gather([0, 1, *a], stage) - self.gather([1, carry ^ 1, *inverse], stage)
            return total[2 : len(a) + 2]
        if any(bit & 1 or self._circuit.is_virtual(bit) for bit in live):
            total = self.gather([carry, *a], stage) - self.gather([1, *inverse], stage)
        else:
            total = self.gather([carry or 1, *a], stage) + self.gather([carry, *b], stage)
        return total[1 : len(a) + 1]

    def _table(self, index: Wire, entries: Sequence[int]) -> Wire:
        if len(index) > _TRUTH_TABLE_BITS:
            return self._logic.entry(np.array(entries), index)
        return in_luts(index, entries, width(min(entries), max(entries)))

"""The parts from which a target builds its section of `report.html`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

_CHARTED = 8


@dataclass(frozen=True)
class Card:
    """One of the answers at the top of the page."""

    title: str
    answer: str
    notes: list[str]
    tone: Literal["good", "bad", "open", "plain"] = "plain"


@dataclass(frozen=True)
class Column:
    title: str
    cells: Sequence[Any]
    style: str = ""
    """The format of its numbers. A column of text has none."""
    bars: bool = False
    chart: str = ""
    """The title of a chart of its largest cells, if it has one."""

    @cached_property
    def peak(self) -> float:
        return float(max(filter(None, self.cells), default=1))

    @property
    def largest(self) -> list[int]:
        rows = (row for row, cell in enumerate(self.cells) if cell)
        return sorted(rows, key=lambda row: -self.cells[row])[:_CHARTED]


@dataclass(frozen=True)
class ReportTable:
    title: str
    note: str
    columns: Sequence[Column]

    @property
    def filled(self) -> list[Column]:
        return [c for c in self.columns if any(cell not in (None, "") for cell in c.cells)]


@dataclass(frozen=True)
class LayerCosts:
    """The numbers beside the layers of the dataflow graph."""

    unit: str
    amounts: Mapping[str, int]
    bottleneck: str | None = None


@dataclass(frozen=True)
class TargetSection:
    title: str
    cards: Sequence[Card] = ()
    tables: Sequence[ReportTable] = ()
    costs: LayerCosts | None = None
    """By default the graph shows MACs."""

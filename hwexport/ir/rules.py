"""Dispatch tables, in which each consumer of the IR keeps its rule for each operator."""

from collections.abc import Callable
from typing import Generic, TypeVar

from hwexport.ir.graph import Op
from hwexport.ir.traits import Trait

R = TypeVar("R")


class Rules(Generic[R]):
    """A table from operators to rules. There is no default: a missing row raises an error.

    A row serves exactly one class, and not its subclasses, or else every operator with a trait.
    `consumer` names the table in that error.
    """

    def __init__(self, consumer: str, rows: dict[type[Op] | Trait, R] | None = None) -> None:
        self.consumer = consumer
        self.rows = rows or {}

    def rule(self, *keys: type[Op] | Trait) -> Callable[[R], R]:
        """A decorator that adds a function to the table."""

        def add(function: R) -> R:
            self.rows.update(dict.fromkeys(keys, function))
            return function

        return add

    def find(self, kind: type[Op]) -> R | None:
        """The row for a class, or else the first row for one of its traits, or else None."""
        if kind in self.rows:
            return self.rows[kind]
        return next((row for key, row in self.rows.items() if key in kind.traits), None)

    def __getitem__(self, op: Op) -> R:
        row = self.find(type(op))
        if row is None:
            raise NotImplementedError(f"{self.consumer} has no rule for {type(op).__name__}")
        return row

"""The parts that the `plan.json` of every target has, and what a host does with them."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from hwexport.ir.ops.scan import MAX_STEPS
from hwexport.kernels.codegen.ir import BufferName
from hwexport.kernels.storage import Packing

if TYPE_CHECKING:  # running an export does without the compiler
    from hwexport.kernels.dispatches import Launch

FOLDER = "kernels"
PLAN_FILE = f"{FOLDER}/plan.json"
WEIGHTS_FILE = f"{FOLDER}/weights.bin"


class Binding(BaseModel, frozen=True):
    buffer: BufferName
    offset: NonNegativeInt
    bytes: PositiveInt


class Repeat(BaseModel):
    """This dispatch and the next `dispatches - 1` run `times` times, and are told the iteration."""

    dispatches: PositiveInt
    times: int = Field(ge=1, le=MAX_STEPS)


class PortRegion(BaseModel):
    """Where a port lies in the arena, and its layout."""

    offset_words: NonNegativeInt
    packing: Packing


def bindings_of(launch: "Launch[Any]", words: Mapping[BufferName, int]) -> tuple[Binding, ...]:
    """`words` has the size of each buffer."""
    return tuple(
        Binding(buffer=buffer, offset=4 * start, bytes=4 * (min(stop, words[buffer]) - start))
        for buffer, start, stop in launch.bindings
    )


def repeats_of(launches: Sequence["Launch[Any]"]) -> list[Repeat | None]:
    """For each launch, the loop on the host that starts with it."""
    found: list[Repeat | None] = []
    for repetition, run in itertools.groupby(launches, lambda launch: launch.repetition):
        count = len(list(run))
        found.append(Repeat(dispatches=count, times=repetition.count) if repetition else None)
        found += [None] * (count - 1)
    return found


def running_order(repeats: Sequence[Repeat | None]) -> Iterator[tuple[int, int | None]]:
    """The index of each dispatch to record, with its iteration if it is repeated."""
    first = 0
    while first < len(repeats):
        repeat = repeats[first]
        run = range(first, len(repeats))[: repeat.dispatches if repeat else 1]
        for iteration in range(repeat.times) if repeat else [None]:
            yield from ((index, iteration) for index in run)
        first = run.stop

"""The figures that a C export's manifest holds, and the names of its files."""

from typing import Annotated

from pydantic import BaseModel, Field

from hwexport.bundle.manifest import Figure, Figures
from hwexport.bundle.results import KernelTime

WEIGHTS_FILE = "weights.bin"
"""Only a reloadable export has it."""


class StepFigures(BaseModel):
    function: str
    layer: str
    macs: Figure


class TrainingOffsets(BaseModel):
    """In bytes, from the start of the arena."""

    variables: list[Figure]
    step_ports: list[Figure]


class CFigures(Figures):
    cpu: str
    name: Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_]*$")]
    reloadable: bool
    macs: Figure
    weights_bytes: Figure
    code_bytes: Figure | None = None
    """An estimate for a Cortex-M, if the export suits a microcontroller."""
    arena_bytes: Figure
    steps: list[StepFigures]
    training_offsets: TrainingOffsets | None = None
    checkpoint_bytes: Figure | None = None


def step_table(figures: CFigures) -> list[KernelTime]:
    return [KernelTime(file=x.function, layers=[x.layer], macs=x.macs) for x in figures.steps]


def stem(name: str) -> str:
    """With this prefix, no model's header can hide one of the system's."""
    return f"hwx_{name}"


def source_files(name: str, reloadable: bool) -> list[str]:
    """What a program must compile. The model's code comes first."""
    return [f"src/{stem(name)}.c", *[f"src/{stem(name)}_weights.c"] * (not reloadable)]

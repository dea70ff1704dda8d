"""`kernels/plan.json`: all that a host needs to run the kernels. See docs/formats.md."""

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from hwexport.targets.spirv.storage import Packing

FOLDER = "kernels"
PLAN_FILE = f"{FOLDER}/plan.json"
WEIGHTS_FILE = f"{FOLDER}/weights.bin"


class Dispatch(BaseModel):
    file: str
    groups: tuple[PositiveInt, PositiveInt, PositiveInt]
    layers: list[str]
    macs: NonNegativeInt


class Region(BaseModel):
    """A port's place in the arena."""

    offset_words: NonNegativeInt
    packing: Packing


class Plan(BaseModel):
    profile: str
    device_addresses: bool
    arena_bytes: PositiveInt
    weights_bytes: PositiveInt
    inputs: list[Region]
    outputs: list[Region]
    dispatches: list[Dispatch]

"""Profiles: the device features that kernels may use, and the rule that picks their schedules."""

import itertools
from dataclasses import dataclass

from hwexport.ir.window import Geometry


@dataclass(frozen=True)
class Profile:
    name: str
    addresses: bool
    """Read widened weights by device address, which a CPU driver does without a bounds check."""
    accumulators: int
    """The most that one invocation holds."""
    body: int
    """The most products in one pass of a loop."""
    workgroup: int
    busy: int
    """The invocations that it takes to keep the device busy."""
    simd: int


PROFILES = {
    "cpu": Profile("cpu", True, accumulators=64, body=800, workgroup=32, busy=64, simd=8),
    "portable": Profile(
        "portable", False, accumulators=32, body=400, workgroup=64, busy=1024, simd=32
    ),
}


@dataclass(frozen=True)
class Schedule:
    """How a convolution or pool is spread over invocations. Any schedule gives the same bits."""

    pixels: int
    channels: int
    """An invocation computes this many output channels for that many pixels."""
    unroll: tuple[int, int, int]
    """Kernel rows, kernel columns and input cells in one pass of the loop."""
    uniform: bool
    """A workgroup shares its channels, and so its weights."""


@dataclass(frozen=True)
class Work:
    """The loops of a convolution or pool."""

    geometry: Geometry
    planes: int
    lanes: int
    """The result's packing."""
    cells: int
    cell_inputs: int
    """The inputs of one tap come in `cells` loads of this many each."""
    sharing: int
    """How many neighbouring output channels read the same inputs."""
    words: int
    """Of one accumulator."""


def _divisors(n: int) -> list[int]:
    return [d for d in range(1, min(n, 256) + 1) if n % d == 0]


def choose_schedule(work: Work, profile: Profile) -> Schedule:
    geometry, budget = work.geometry, profile.accumulators // work.words
    uniform = geometry.pixels * 2 >= profile.simd and work.planes < 1 << 16

    def cost(tile: tuple[int, int]) -> float:
        pixels, channels = tile
        spread = -(-geometry.pixels // pixels)
        tiles = work.planes * work.lanes // channels
        lanes = -(-spread // profile.simd) * profile.simd * tiles if uniform else spread * tiles
        loads = pixels * max(channels / work.sharing / work.lanes, 1 / work.cell_inputs)
        return max(lanes, profile.busy) * (pixels * channels + 16 * loads + channels / 2)

    tiles = [(p, d * work.lanes) for p in (1, 2, 4) for d in _divisors(work.planes)]
    widest = budget if work.sharing > 1 else 2 * work.lanes
    pixels, channels = min((t for t in tiles if t[0] * t[1] <= max(widest, work.lanes)), key=cost)
    products = pixels * channels * work.cell_inputs * work.words**3 * (1 if work.sharing > 1 else 4)
    boxes = itertools.product(*map(_divisors, (geometry.y.kernel, geometry.x.kernel, work.cells)))
    fitting = (b for b in boxes if b[0] * b[1] * b[2] <= max(profile.body // products, 1))
    unroll = max(fitting, key=lambda box: (box[0] * box[1] * box[2], box[2], box[1]))
    return Schedule(pixels, channels, (unroll[0], unroll[1], unroll[2]), uniform)

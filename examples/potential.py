"""A neural potential for 8 atoms. The forces are minus the gradient that `grad` adds.

Each atom sees its neighbours through Gaussians of their distances, as in Behler and Parrinello's
networks, and a small network gives its energy.
"""

import numpy as np
from common import demonstrate, in_float, parse

ATOMS = 8
FEATURES = 8
UNITS = 16
CUTOFF = 3.0

_GRAPH = f"""
    potential (float[{ATOMS}, 3] positions) => (float[1, 1] energy) {{
        own = Unsqueeze (positions, second)
        others = Gather (positions, neighbours)
        offsets = Sub (others, own)
        distances = ReduceL2 (offsets, last)
        near = Min (distances, cutoff)
        angles = Mul (near, quarter_turn)
        cosines = Cos (angles)
        fading = Mul (cosines, cosines)
        misses = Sub (distances, centres)
        squares = Mul (misses, misses)
        exponents = Mul (squares, sharpness)
        bells = Exp (exponents)
        faded = Mul (bells, fading)
        features = ReduceSum <keepdims = 0> (faded, second)
        sums1 = Gemm (features, w1, b1)
        hidden1 = Tanh (sums1)
        sums2 = Gemm (hidden1, w2, b2)
        hidden2 = Tanh (sums2)
        energies = MatMul (hidden2, w3)
        energy = ReduceSum (energies)
    }}
"""


def build():
    rng = np.random.default_rng(0)
    return parse(
        _GRAPH,
        second=[1],
        last=[2],
        neighbours=(np.arange(ATOMS)[:, None] + np.arange(1, ATOMS)) % ATOMS,
        cutoff=CUTOFF,
        quarter_turn=np.pi / 2 / CUTOFF,
        centres=np.linspace(0.6, 2.4, FEATURES),
        sharpness=-4.0,
        w1=rng.normal(0, 0.5, (FEATURES, UNITS)),
        b1=rng.normal(0, 0.2, UNITS),
        w2=rng.normal(0, UNITS**-0.5, (UNITS, UNITS)),
        b2=rng.normal(0, 0.2, UNITS),
        w3=rng.normal(0, UNITS**-0.5, (UNITS, 1)),
    )


def draw(count, seed):
    """The atoms shake about the corners of a cube."""
    corners = 1.2 * np.array(list(np.ndindex(2, 2, 2)))
    return (corners + np.random.default_rng(seed).normal(0, 0.12, (count, ATOMS, 3))).astype(
        np.float32
    )


def slopes(model, positions, step=0.005):
    """The float model's gradient, by finite differences."""
    nudges = (step * np.eye(3 * ATOMS, dtype=np.float32)).reshape(-1, 1, ATOMS, 3)
    up, down = (
        in_float(model, {"positions": (positions + n).reshape(-1, ATOMS, 3)})["energy"]
        for n in (nudges, -nudges)
    )
    return ((up - down) / (2 * step)).reshape(3 * ATOMS, -1).T


if __name__ == "__main__":
    model = build()
    test = draw(16, seed=2)
    truth = {**in_float(model, {"positions": test}), "grad_positions": slopes(model, test)}
    demonstrate(model, draw(256, seed=1), test, truth, grad="energy:positions")

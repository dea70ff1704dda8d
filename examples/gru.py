"""A GRU of 32 units over 64 steps."""

import numpy as np
from common import demonstrate, in_float, parse

FEATURES = 8
UNITS = 32


def build(steps=64):
    """With seeded weights, in the form that PyTorch gives its GRU."""
    graph = f"""
        gru (float[{steps}, 1, {FEATURES}] x) => (float[{steps}, 1, 1, {UNITS}] y) {{
            [gru] y = GRU <hidden_size = {UNITS}, linear_before_reset = 1> (x, W, R, B)
        }}
    """
    rng = np.random.default_rng(0)
    shapes = {"W": (1, 3 * UNITS, FEATURES), "R": (1, 3 * UNITS, UNITS), "B": (1, 6 * UNITS)}
    return parse(graph, **{name: rng.uniform(-0.35, 0.35, shape) for name, shape in shapes.items()})


def draw(count, seed, steps=64):
    """Noisy sine waves, as sensors might give them."""
    rng = np.random.default_rng(seed)
    rate, phase = (rng.uniform(0, top, (count, 1, 1, FEATURES)) for top in (0.5, 6.3))
    waves = np.sin(rate * np.arange(steps).reshape(-1, 1, 1) + phase)
    return (waves + rng.normal(0, 0.1, waves.shape)).astype(np.float32)


if __name__ == "__main__":
    model = build()
    test = {"x": draw(16, seed=2)}
    demonstrate(model, draw(64, seed=1), test, in_float(model, test))

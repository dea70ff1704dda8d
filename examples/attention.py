"""A transformer block of 4 heads, 16 tokens and width 32, with a padding mask."""

import numpy as np
from common import demonstrate, in_float, parse

HEADS = 4
TOKENS = 16
WIDTH = 32

_GRAPH = f"""
    attention (float[1, {TOKENS}, {WIDTH}] x, bool[1, {TOKENS}] keep)
        => (float[1, {TOKENS}, {WIDTH}] y) {{
        normed = LayerNormalization (x, gain1)
        all = MatMul (normed, project)
        heads = Reshape (all, split)
        q, k, v = Split <axis = 2, num_outputs = 3> (heads)
        scores = Einsum <equation = "bqhd,bkhd->bhqk"> (q, k)
        scaled = Mul (scores, scale)
        masked = Where (keep, scaled, nothing)
        shares = Softmax (masked)
        mixed = Einsum <equation = "bhqk,bkhd->bqhd"> (shares, v)
        joined = Reshape (mixed, join)
        attended = MatMul (joined, merge)
        middle = Add (x, attended)
        normed2 = LayerNormalization (middle, gain2)
        wide = MatMul (normed2, up)
        active = Gelu (wide)
        narrow = MatMul (active, down)
        y = Add (middle, narrow)
    }}
"""


def build():
    rng = np.random.default_rng(0)
    sizes = {"project": (1, 3), "merge": (1, 1), "up": (1, 2), "down": (2, 1)}
    return parse(
        _GRAPH,
        **{
            n: rng.normal(0, (a * WIDTH) ** -0.5, (a * WIDTH, b * WIDTH))
            for n, (a, b) in sizes.items()
        },
        gain1=rng.uniform(0.8, 1.6, WIDTH),
        gain2=rng.uniform(0.8, 1.2, WIDTH),
        split=[1, TOKENS, 3 * HEADS, WIDTH // HEADS],
        join=[1, TOKENS, WIDTH],
        scale=(WIDTH // HEADS) ** -0.5,
        nothing=-np.inf,
    )


def draw(count, seed):
    """Sequences of random lengths."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 1, TOKENS, WIDTH)).astype(np.float32)
    return {"x": x, "keep": np.arange(TOKENS) < rng.integers(1, TOKENS + 1, (count, 1, 1))}


if __name__ == "__main__":
    model = build()
    test = draw(16, seed=2)
    demonstrate(model, draw(128, seed=1), test, in_float(model, test))

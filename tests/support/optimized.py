"""Parts of the models that onnxruntime's tools write."""

import numpy as np

MS = "com.microsoft"


def packed(codes, bits):
    """Bytes along the last axis, with the first code in the lowest bits."""
    each = 8 // bits
    padding = [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % each)]
    groups = np.pad(codes, padding).reshape(*codes.shape[:-1], -1, each)
    return (groups << np.arange(0, 8, bits)).sum(-1)


def rotary_tables(g, rows, channels):
    angles = g.rng.uniform(-3, 3, (rows, channels // 2))
    return np.cos(angles), np.sin(angles)


def attend(g, tokens, held, total, lengths, batch=1, heads=(4, 2), channels=16, **settings):
    """A GroupQueryAttention on new inputs. `lengths` is the range of the tokens so far."""

    def source(name, *shape, **options):
        return g.input(*shape, name=name, batch=batch, **options)

    widths = {"q": heads[0] * channels, "k": heads[1] * channels, "v": heads[1] * channels}
    if settings.pop("joined", False):
        operands = [source("qkv", tokens, sum(widths.values())), "", ""]
    else:
        operands = [source(name, tokens, width) for name, width in widths.items()]
    operands += [source(f"past_{n}", heads[1], held, channels) if held else "" for n in "kv"]
    lo, hi = (length - 1 for length in lengths)
    last = g.const([lo] * batch, "i4") if lo == hi else source("last", dtype="i4", low=lo, high=hi)
    operands += [last, g.const(total, np.int32)]
    rotated = settings.pop("rotated", 0)
    operands += rotary_tables(g, 12, rotated) if rotated else ("", "")
    positions = settings.pop("positions", False)
    operands.append(source("positions", tokens, dtype="i8", low=0, high=7) if positions else "")
    operands.append(source("bias", 1, tokens, total) if settings.pop("bias", False) else "")
    operands.append(g.bias(heads[0]) if settings.pop("sink", False) else "")
    settings |= {"num_heads": heads[0], "kv_num_heads": heads[1], "do_rotary": int(rotated > 0)}
    return g.op("GroupQueryAttention", *operands, domain=MS, results=3, **settings)

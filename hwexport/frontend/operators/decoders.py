"""onnxruntime's attention for decoders: grouped queries, a key-value cache and rotary embedding."""

import numpy as np

from hwexport.frontend.call import MICROSOFT, Call, lowers
from hwexport.frontend.operators.activations import named_function
from hwexport.frontend.operators.gathers import gather_along
from hwexport.frontend.products import product
from hwexport.frontend.tensor import Tensor, Unsupported, concat
from hwexport.ir.graph import checked_shape
from hwexport.ir.ops.floating import Softmax

_FIRST_UNSUPPORTED_INPUT = 12


def _heads(x: Tensor, count: int) -> Tensor:
    """From [batch, token, channel] to [batch, head, token, channel]."""
    if x.rank != 3 or count < 1 or x.shape[2] % count:
        raise Unsupported(f"a tensor of shape {list(x.shape)} does not split into {count} heads")
    return x.reshape((*x.shape[:2], count, x.shape[2] // count)).move_axis(2, 1)


def _angles(table: Tensor, positions: Tensor) -> Tensor:
    """The rows of a table of cosines or sines for [batch, token], with an axis for the heads."""
    rows = gather_along(table, positions, 0)
    return rows.reshape((rows.shape[0], 1, *rows.shape[1:]))


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotate pairs of channels. Channels past twice the width of `cos` stay as they are."""
    half = cos.shape[-1]
    if 2 * half > x.shape[-1]:
        raise Unsupported(f"it rotates {2 * half} channels of a head that has {x.shape[-1]}")
    channel = np.arange(2 * half)
    pair = channel // 2 if interleaved else channel % half
    partner = channel ^ 1 if interleaved else (channel + half) % (2 * half)
    signed_sin = sin.take(-1, pair) * np.sign(channel - partner)
    y = x.take(-1, channel) * cos.take(-1, pair) + x.take(-1, partner) * signed_sin
    rest = range(2 * half, x.shape[-1])
    return concat([y, x.take(-1, rest)], -1) if rest else y


@lowers("RotaryEmbedding", domains=MICROSOFT)
def rotary_embedding(call: Call) -> Tensor:
    call.choice("is_packed_batching", 0, (0,))
    call.choice("scale", 1.0, (1.0,))
    x = call[0]
    half = call.attribute("rotary_embedding_dim", 0) // 2 or call[2].shape[-1]
    count = call.attribute("num_heads", 0) or x.shape[-1] // (2 * half)
    heads = x if x.rank == 4 else _heads(x, count)
    positions = call[1]
    if positions.rank < 2:  # the position of the first token
        positions = positions.reshape((1, 1)) + np.arange(heads.shape[2])
    cos, sin = (_angles(call[at].take(1, range(half)), positions) for at in (2, 3))
    y = _rotated(heads, cos, sin, call.attribute("interleaved", 0))
    return y if x.rank == 4 else y.move_axis(1, 2).merged(2, 4)


def _projections(call: Call) -> list[Tensor]:
    """The queries, keys and values, each as [batch, head, token, channel]."""
    queries = call.attribute("num_heads")
    keys = call.attribute("kv_num_heads")
    if min(queries, keys) < 1 or queries % keys:
        raise Unsupported("its num_heads is not a multiple of its kv_num_heads")
    counts = queries, keys, keys
    if call.optional(1):
        return [_heads(call[at], count) for at, count in enumerate(counts)]
    packed = _heads(call[0], sum(counts))
    return [packed.take(1, range(end - n, end)) for n, end in zip(counts, np.cumsum(counts))]


def _padded(x: Tensor, axis: int, length: int) -> Tensor:
    """`x` with zeros after it, up to `length`."""
    shape = list(x.shape)
    shape[axis] = length - shape[axis]
    return concat([x, x.like(np.zeros(shape))], axis)


def _appended(past: Tensor | None, new: Tensor, start: Tensor, length: int) -> Tensor:
    """A cache of `length` rows: those of `past` before `start`, then `new`, then zeros."""
    tokens = new.shape[2]
    if start.is_constant and np.all(start.array == start.array.flat[0]):
        kept = range(int(start.array.flat[0]))
        return _padded(concat([past.take(2, kept), new], 2) if past and kept else new, 2, length)
    offset = np.arange(length).reshape(-1, 1) - start
    places = offset.one_hot(tokens)
    if tokens == 1:
        placed = places.select(new, new.like(0.0))
    else:
        placed = product(places.typed(np.int8), new).typed(new.dtype)
    return (-offset).positive().select(_padded(past, 2, length), placed) if past else placed


def _cache_length(call: Call, k: Tensor) -> tuple[int, int]:
    """The input `total_sequence_length`, and the number of rows in the cache that results."""
    if not call[6].is_constant:
        raise Unsupported(
            "its input `total_sequence_length` sets the shape of the cache, and must be constant, "
            "such as the cache's capacity",
            [call[6]],
        )
    total = int(call[6].array.item())
    batch, heads, tokens, channels = k.shape
    past = call.optional(3)
    held = past.shape[2] if past else 0
    shapes = {x and x.shape for x in (past, call.optional(4))}
    if shapes not in ({None}, {(batch, heads, held, channels)}):
        raise Unsupported(f"its past keys and values are not {batch}x{heads}xNx{channels}")
    if not tokens <= total <= held + tokens:
        raise Unsupported(
            f"its total_sequence_length is {total}, with {tokens} new tokens and {held} cached ones"
        )
    length = max(total, held)
    checked_shape([batch, call.attribute("num_heads"), length, max(tokens, channels)])
    return total, length


def _hidden_keys(
    call: Call, positions: Tensor, lengths: Tensor, count: int
) -> tuple[Tensor, Tensor | None]:
    """One where a query may not see a key, as [batch, 1, query, key], and where it sees none.

    That happens to the padding of a prompt, once the local window has left the last token behind.
    """
    causal = call.choice("causal", 1, (0, 1))
    last = positions.minimum(lengths - 1) if causal else lengths - 1
    later = (last.like(np.arange(count)) - last).positive()
    window = call.attribute("local_window_size", -1)
    if window == -1:
        return later, None
    if window < 1 or not causal:
        raise Unsupported(f"local_window_size={window} needs causal attention, and a size above 0")
    first = positions + 1 - window
    earlier = (first.minimum(last) - np.arange(count)).positive()
    blind = (first - last).positive() if positions.shape[2] > window else None
    return (later + earlier).clip(0, 1), blind


def _probabilities(call: Call, scores: Tensor, hidden: Tensor) -> Tensor:
    """A masked softmax. A sink is one more logit, whose probability is dropped."""
    count = scores.shape[3]
    sink = call.optional(11)
    if call.attribute("smooth_softmax", 0) == 1 or sink:
        logit = sink.reshape((sink.shape[0], 1, 1)) if sink else scores.like(0.0)
        scores = concat([scores, logit.expand((*scores.shape[:3], 1))], 3)
        hidden = _padded(hidden, 3, count + 1)
    if hidden.is_constant:
        scores += np.where(hidden.array, -np.inf, 0)
    else:
        scores = hidden.select(scores.like(-np.inf), scores)
    return scores.apply(Softmax(3)).take(3, range(count))


def _scores(call: Call, q: Tensor, keys: Tensor) -> Tensor:
    """The logits, as [batch, head, query, key]. The heads of a group share one product."""
    batch, groups, count, channels = keys.shape
    rows = q.reshape((batch, groups, q.shape[1] // groups * q.shape[2], channels))
    scores = product(rows, keys.move_axis(2, 3)).reshape((*q.shape[:3], count))
    scores *= float(call.attribute("scale", 0.0) or channels**-0.5)
    if (cap := float(call.attribute("softcap", 0.0))) > 0:
        scores = named_function(scores / cap, "Tanh") * cap
    bias = call.optional(10)
    return scores + _padded(bias, 3, count) if bias else scores


@lowers("GroupQueryAttention", domains=MICROSOFT)
def group_query_attention(call: Call) -> list[Tensor]:
    """With a float cache of a fixed size. See [decoders](optimized.md#decoders)."""
    for index in filter(call.optional, range(_FIRST_UNSUPPORTED_INPUT, len(call.operands))):
        raise Unsupported(
            f"its input {index} is not supported; export it with a float cache, whole chunks, and "
            "any norm of queries and keys as nodes of their own"
        )
    for name, plain in ("k_quant_type", "NONE"), ("v_quant_type", "NONE"), ("qk_output", 0):
        call.choice(name, plain, (plain,))
    call.choice("sliding_window_cache", 0, (0,))
    call.ignore("kv_cache_bit_width", "qk_norm_epsilon")  # they belong to the refused inputs
    q, k, v = _projections(call)
    batch, _, tokens, channels = q.shape
    if k.shape != v.shape or (k.shape[0], *k.shape[2:]) != (batch, tokens, channels):
        raise Unsupported("its queries, keys and values differ in their tokens or head size")
    total, length = _cache_length(call, k)
    lengths = (call[5].reshape((batch, 1, 1, 1)) + 1).clip(1, total)
    is_prompt = total == tokens
    start = lengths.like(np.zeros((1, 1, 1, 1))) if is_prompt else (lengths - tokens).clip(lo=0)
    positions = start + np.arange(tokens).reshape(-1, 1)

    interleaved = call.attribute("rotary_interleaved", 0)
    if call.attribute("do_rotary", 0):
        tables = [call[7], call[8]]
        if not (given := call.optional(9)):  # no position reaches the later rows
            tables = [table.take(0, range(min(total, table.shape[0]))) for table in tables]
        elif is_prompt:  # only the first position is read
            given = given.merged(0, given.rank).take(0, [0]).ranked(2) + np.arange(tokens)
        where = given or positions.reshape((positions.shape[0], tokens))
        cos, sin = (_angles(table, where) for table in tables)
        q, k = (_rotated(x, cos, sin, interleaved) for x in (q, k))

    keys = _appended(call.optional(3), k, start, length)
    values = _appended(call.optional(4), v, start, length)
    hidden, blind = _hidden_keys(call, positions, lengths, length)
    weights = _probabilities(call, _scores(call, q, keys), hidden)
    rows = weights.reshape((*keys.shape[:2], q.shape[1] // keys.shape[1] * tokens, length))
    y = product(rows, values).reshape(q.shape)
    if blind and (not blind.is_constant or blind.array.any()):
        y = blind.select(y.like(0.0), y)
    return [y.move_axis(1, 2).merged(2, 4), keys, values]

"""Lowers convolutions and dense layers. Float weights are rounded, and quantized ones kept."""

import numpy as np

from hwexport.ir.arrays import compact, is_per_channel
from hwexport.ir.bounds import width
from hwexport.ir.graph import Array, Node, Shape, Value
from hwexport.ir.ops.floating import Affine, Clip, ExactConv
from hwexport.ir.ops.reductions import Conv
from hwexport.ir.ops.window import Geometry, is_padded
from hwexport.ir.parameters import Parameter
from hwexport.quantizer.formats.layers import is_add, reaches_rounding
from hwexport.quantizer.lowering.context import LoweringContext
from hwexport.quantizer.lowering.grids import common_step
from hwexport.quantizer.lowering.linear import Linear, Term
from hwexport.quantizer.lowering.weights import Examples, candidate_steps, patches, round_weights
from hwexport.quantizer.number_format import is_whole
from hwexport.quantizer.settings import WIDE

FLOAT32_NOISE = 3e-7
_SPARE_BITS = 6
_MAX_CODE = 1 << 17


def _columns(op: Conv, per_channel: Array) -> Array:
    """Repeat a value for each input channel over the weight columns: [group, 1, tap * input]."""
    _, taps, inputs = op.weights.shape
    grouped = np.broadcast_to(per_channel, op.groups * inputs).reshape(op.groups, 1, inputs)
    return np.tile(grouped, taps)


def _sees_input(op: Conv, shape: Shape) -> Array:
    """False for the weight columns whose taps only read padding. They must not affect a step."""
    geometry = Geometry.of(op.window, shape)
    axes = (geometry.y, geometry.height), (geometry.x, geometry.width)
    rows, columns = (((axis.taps(n) >= 0) & (axis.taps(n) < n)).any(0) for axis, n in axes)
    return np.repeat(np.outer(rows, columns), op.weights.shape[2])


def layer_end(context: LoweringContext, node: Node) -> tuple[Value, Array | None]:
    """The tensor that ends the node's layer, and the per-channel gain up to it if there is one."""
    x = node.output
    gain = np.ones(())
    while user := context.graph.sole_consumer(x):
        if isinstance(user.op, Affine):
            gain = gain * user.op.scale
        elif not (
            isinstance(user.op, Clip)
            or (is_add(user) and x in context.chooser.layers.fused_addends)
        ):
            break
        x = user.output
    known = is_per_channel(gain) and x.channels == node.output.channels and np.all(gain)
    return x, np.abs(compact(gain)) if known else None


def _small_values_matter(context: LoweringContext, x: Value) -> bool:
    """True before a logarithm, for one. A least-squares fit would trade them for the large ones."""
    chooser = context.chooser
    if x in chooser.layers.spectra:
        return True
    need = context.needs.finest[x]
    steep = need.step < np.inf and chooser.required_bits(x, need) > WIDE + 4
    return x in chooser.max_steps or (steep and x not in chooser.layers.masked)


def _float_weights(
    context: LoweringContext, node: Node, x: Term, w: Array
) -> tuple[Array, Array, Array, bool]:
    """Round `w`, the weights with the input's scale folded in.

    Returns their codes, a step and a bias for each output channel, and whether they are exact.
    """
    op = node.op
    calibration = context.calibration
    assert isinstance(op, Conv)
    end, gain = layer_end(context, node)
    gain = gain if context.snaps_weight_steps else None
    bits = context.weight_bits(node, end)
    rows = w.reshape(-1, w.shape[2])
    top = (1 << bits - 1) - 1
    if x.exact and np.all(w == np.rint(w)) and np.abs(w).max() <= top:  # small integers already
        return w, np.ones(len(rows)), np.zeros(len(rows)), True
    if x.exact and context.chooser.keeps_integers:
        step = 1.0 if x.scale.ndim else float(x.scale)
        whole = np.rint(w / step)
        needed = width(min(int(whole.min()), -1), int(whole.max()))
        if is_whole(w / step).all() and needed <= (context.chooser.given_weight_bits(end) or 64):
            return whole, np.full(len(rows), step), np.zeros(len(rows)), True

    examples = None
    energy = np.ones(w.shape)
    unit = None
    can_fit = calibration.from_user and not isinstance(op, ExactConv)  # its inputs were not kept
    if can_fit and context.fits_weights and not _small_values_matter(context, end):
        widest = max(bits, x.value.bounds.bits)
        used = calibration.using(node.output, calibration.fit_count)
        codes = patches(op, context.trace(x.value)[used], float(x.zero.flat[0]), widest)
        floats = patches(op, calibration.statistics.activations[node.inputs[0]][used], 0, widest)
        targets = floats @ op.weights.reshape(w.shape).swapaxes(1, 2).astype(floats.dtype)
        if np.isfinite(targets).all():
            examples = Examples(codes - _columns(op, x.zero).astype(codes.dtype), targets)
            squares = np.einsum("gei,gei->gi", examples.inputs, examples.inputs)
            power = squares[:, None] / len(codes[0])
            energy *= power + 0.01 * power.mean(2, keepdims=True) + 1e-9
    reach = (np.abs(w) * _columns(op, x.reach)).sum(2).ravel()
    if gain is not None:
        unit = np.broadcast_to(
            context.chooser.format(end, context.needs.finest[end]).scale / gain, len(rows)
        )
        if not reaches_rounding(context.graph, end):  # a rounding could amplify a tiny channel
            rows = rows * (reach >= unit / 4)[:, None]  # under a quarter step: a constant
    fallback = np.ones(len(rows)) if unit is None else unit
    multiplier_bits = 9 - bits if bits < 8 else 1
    if min(x.value.bounds.bits, context.chooser.nominal_bits(end)) >= bits + _SPARE_BITS:
        multiplier_bits = max(
            multiplier_bits, 4
        )  # the weights dominate the error, so their steps must fit well
    if context.settings.power_of_two:
        unit = np.full(len(rows), x.scale.max())
        multiplier_bits = 1
    candidates = candidate_steps(rows, bits, energy.reshape(rows.shape), unit, multiplier_bits)
    candidates = np.where(np.abs(rows).max(1) > 1e-100, candidates, fallback)
    codes, steps, bias = round_weights(rows.reshape(w.shape), candidates, bits, examples)
    context.float_layers[node] = bits, end
    return codes, steps.ravel(), bias.ravel(), False


def _own_weights(w: Array) -> tuple[Array, Array, Array, bool]:
    """Recover the codes and steps of weights that the model has quantized."""
    rows = w.reshape(-1, w.shape[2])
    shared = common_step(rows, FLOAT32_NOISE, 1 << 8)
    steps = np.array(
        [
            shared or common_step(row, FLOAT32_NOISE, _MAX_CODE) or np.abs(row).max() / _MAX_CODE
            for row in rows
        ]
    )
    return np.rint(rows / steps[:, None]), steps, np.zeros(len(rows)), True


def lower_conv(context: LoweringContext, node: Node) -> Linear:
    return lower_weights(context, node, context.operand(node))


def lower_weights(
    context: LoweringContext, node: Node, x: Term, declared: Parameter | None = None
) -> Linear:
    """Apply the node's weights to `x`. Quantized ones that leave `declared` are rounded again."""
    op = node.op
    assert isinstance(op, Conv)
    w = op.weights.reshape(op.groups, len(op.weights) // op.groups, -1)
    own = _own_weights(w) if isinstance(op, ExactConv) else None
    if own and (not declared or declared.lo <= own[0].min() <= own[0].max() <= declared.hi):
        codes, steps, bias, exact = own
        steps = steps * x.scale
    else:
        scaled = w * (_columns(op, x.scale) * _sees_input(op, x.value.shape))
        codes, steps, bias, exact = _float_weights(context, node, x, scaled)
    codes = codes.reshape(op.weights.shape)
    bounds = x.value.bounds
    pad_value = 0
    if is_padded(op.window):
        pad_value = int(np.rint(x.zero))
        if pad_value != x.zero:
            pad_value = min(max(pad_value, bounds.min), bounds.max)
    parameters = (declared,) if declared else ()
    conv = Conv(codes.astype(np.int64), op.window, op.groups, pad_value, parameters=parameters)
    if is_padded(op.window) and pad_value != x.zero:
        # No code stands for zero, so the results at the border get a zero point of their own.
        zero = conv.evaluate(np.broadcast_to(x.zero, (1, *x.value.shape)))[0]
    else:
        zero = (codes.reshape(w.shape) * _columns(op, x.zero)).sum(2).ravel()
    sums = context.builder.add(conv, x.value)
    return Term.of(sums, steps, zero, exact and x.exact).linear().affine(1, bias)

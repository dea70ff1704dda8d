"""The warnings that a quantization earns."""

from collections.abc import Iterator, Sequence

import numpy as np

from hwexport.ir.account import Account
from hwexport.ir.graph import Array
from hwexport.ir.model import Model
from hwexport.quantizer import accounting, samples
from hwexport.quantizer.context import Context
from hwexport.quantizer.settings import Settings

_RUINED_DB = 12
_TOLERATED_CLIPPING = 0.01

UNCALIBRATED = (
    "This float model was calibrated on random numbers, so its ACCURACY ON REAL DATA IS UNKNOWN. "
    "Give some real samples with --calib DATA."
)


def about_calibration(context: Context, count: int) -> list[str]:
    """What is wrong with the calibration data, short of being unusable."""
    if not context.calibration.consulted:
        return []
    if not context.calibration.genuine:
        return [UNCALIBRATED]
    doubts = []
    if count < samples.FEW:
        doubts.append(
            f"Calibration had only {count} sample(s), so ranges may be too narrow, and none was "
            "left to measure the accuracy on. Give 100 or more."
        )
    statistics = ((x.name, context.calibration[x.tensor]) for x in accounting.layers_of(context))
    steady = [name for name, s in statistics if np.array_equal(s.lo.min(0), s.hi.max(0))]
    if steady and count > 1:
        doubts.append(
            f"{len(steady)} tensor(s) never varied during calibration, the first at {steady[0]!r}. "
            "Their ranges are guesses; check that the samples are real and scaled as in training."
        )
    return doubts


def about_result(
    real: Model, settings: Settings, account: Account, given: Sequence[Array]
) -> Iterator[str]:
    """What the calibration samples show to be badly wrong."""
    for port, array in zip(real.inputs, given):
        if to := settings.input_formats.get(port.name):
            lo, hi = to.real([to.lo - 1, to.hi + 1])
            if (share := np.mean((array < lo) | (array > hi))) > _TOLERATED_CLIPPING:
                yield f"The format of input {port.name!r} cannot hold {share:.0%} of its values."
    for output in account.outputs:
        if output.sqnr_db < _RUINED_DB:
            worst = max(account.layers, key=lambda layer: layer.error_share or 0, default=None)
            blame = f" Most of the error arises at {worst.name!r}." if worst else ""
            yield (
                f"Output {output.name!r} is FAR FROM THE FLOAT MODEL'S, at {output.sqnr_db:.1f} dB "
                f"SQNR.{blame} Try more --bits, or --min-sqnr."
            )

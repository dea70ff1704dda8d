"""The loss curve and the card that a trained export's page has."""

from collections.abc import Sequence
from typing import NamedTuple

from hwexport.bundle.results import TrainResult
from hwexport.report.scales import LogScale, log_scale
from hwexport.report.section import Card
from hwexport.wording import counted

_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 990, 10, 250
_DECADES = 4
"""Losses further below the largest lie on the bottom line, as a loss of zero must."""
_MAX_TICKS = 12


class LossCurve(NamedTuple):
    up: LogScale
    training: str
    """The points of a polyline."""
    held_out: Sequence[tuple[float, float, str]]
    """Points, each with its tooltip."""
    epochs: Sequence[tuple[float, int]]
    left: int = _LEFT
    right: int = _RIGHT


def loss_curve(result: TrainResult | None) -> LossCurve | None:
    if result is None or not result.curve:
        return None
    held = [(x, x.held_out_loss) for x in result.epochs if x.held_out_loss is not None]
    losses = [*result.curve, *(loss for _, loss in held)]
    floor = (max(losses) or 1) / 10**_DECADES
    up = log_scale([max(loss, floor) for loss in losses], _BOTTOM, _TOP)
    last = result.epochs[-1].epoch

    def across(share: float) -> float:
        return round(_LEFT + share * (_RIGHT - _LEFT), 1)

    training = " ".join(
        f"{across((index + 0.5) / len(result.curve))},{up.place(max(loss, floor))}"
        for index, loss in enumerate(result.curve)
    )
    points = []
    for x, loss in held:
        right = "" if x.held_out_accuracy is None else f", {x.held_out_accuracy:.1%} right"
        tooltip = f"Epoch {x.epoch}: loss {loss:.4g}{right}"
        points.append((across(x.epoch / last), up.place(max(loss, floor)), tooltip))
    steps = (lead * 10**power for power in range(19) for lead in (1, 2, 5))
    step = next(n for n in steps if last <= n * _MAX_TICKS)
    return LossCurve(
        up, training, points, [(across(n / last), n) for n in range(0, last + 1, step)]
    )


def training_card(result: TrainResult) -> Card:
    first = result.epochs[0]
    last = result.epochs[-1]
    held = counted(result.held_out_samples, "held-out sample")
    notes = []
    answer = "From a checkpoint" if last.loss is None else f"Loss {last.loss:.3g}"
    if last.held_out_accuracy is not None:
        answer = f"{last.held_out_accuracy:.1%} right"
        notes.append(f"Before training {first.held_out_accuracy:.1%}, on {held}.")
    elif last.held_out_loss is not None:
        answer = f"Loss {last.held_out_loss:.3g}"
        notes.append(f"Before training {first.held_out_loss:.3g}, on {held}.")
    if last.epoch:
        notes.append(f"{counted(last.epoch, 'epoch')} of {counted(result.samples, 'sample')}.")
    return Card("Training", answer, notes, "open" if result.warnings else "plain")

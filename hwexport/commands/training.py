"""`train`: runs epochs on an export's own target, and writes the export with the new weights."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hwexport.bundle.checkpoint import dump_checkpoint, read_checkpoint
from hwexport.bundle.folder import (
    REPORT,
    TRAINED_CHECKPOINT,
    TRAINED_ONNX,
    earlier_files,
    write_folder,
)
from hwexport.bundle.results import EpochScore, RecordedResults, TrainResult
from hwexport.commands.assembly import assemble, report_page
from hwexport.commands.divergence import WINDOW, gentler_rate
from hwexport.commands.learning import Learner, training_in
from hwexport.commands.loading import is_hwx, log_warnings
from hwexport.commands.session import Runnable
from hwexport.errors import InputError, TargetError
from hwexport.ir.graph import Array
from hwexport.ir.model import Model
from hwexport.ir.training import Training, with_variables
from hwexport.progress import working
from hwexport.targets.base import Runner
from hwexport.targets.table import open_export

_CURVE_POINTS = 200
_WORSE = 1.25
_LEAST_WINDOW = 32
_COMPARED_SAMPLES = 16
_LEAST_SQNR = 15
_START_SAMPLES = 256
"""The loss before training is measured on so many of the training samples."""


@dataclass(frozen=True)
class TrainRequest:
    """The options of `train`."""

    data: Any
    labels: Any
    epochs: int
    batch: int
    rate: float | None
    held_out: float
    held_out_data: Any
    held_out_labels: Any
    seed: int
    checkpoint: Path | None
    on: str | None
    device: str | None


def _check(path: Path, output: Path, request: TrainRequest) -> None:
    if is_hwx(path) and not path.is_dir():
        raise InputError(f"{path} is no export. Make one with `hwexport c` or `hwexport spirv`.")
    if output.resolve().is_relative_to(path.resolve()):
        raise InputError(f"Training never changes {path}, so -o must name a folder outside it.")
    for name, number, least in ("epochs", request.epochs, 0), ("batch", request.batch, 1):
        if type(number) is not int or number < least:
            raise InputError(
                f"--{name} cannot be {number!r}: it must be a whole number from {least} on."
            )
    if not (isinstance(request.held_out, int | float) and 0 <= request.held_out < 1):
        raise InputError(
            f"--held-out cannot be {request.held_out!r}: it is a share of the samples, such as 0.1."
        )
    if (request.held_out_data is None) != (request.held_out_labels is None):
        raise InputError("--held-out-input and --held-out-labels go together. Give both.")
    missing = (request.data is None) + (request.labels is None)
    if missing == 1 or (missing and not request.checkpoint):
        raise InputError("Training needs --input and --labels. Give both.")


def _pick(samples: Sequence[Array], indices: Array | slice) -> list[Array]:
    return [x[indices] for x in samples]


def _split(runnable: Runnable, request: TrainRequest) -> tuple[list[Array], list[Array]]:
    """The samples to train on, and those to score. Either list may be empty."""

    def read(data: Any, labels: Any) -> list[Array]:
        return [] if data is None else runnable.step_feeder.batch(data, labels)

    samples = read(request.data, request.labels)
    held = read(request.held_out_data, request.held_out_labels)
    count = int(len(samples[0]) * request.held_out) if samples else 0
    if held or not count:
        return samples, held
    order = np.random.default_rng(0).permutation(len(samples[0]))
    return _pick(samples, np.sort(order[count:])), _pick(samples, order[:count])


def _accuracy(training: Training, outputs: Mapping[str, Array], codes: Array) -> float:
    found = training.prediction.classes(outputs[training.prediction.output])
    return float(np.mean(found == training.step.inputs[-1].restore(codes).reshape(found.shape)))


class _TrainingRun:
    def __init__(
        self, runnable: Runnable, runner: Runner, held: Sequence[Array], window: int
    ) -> None:
        assert runnable.model.training
        self._runnable = runnable
        self._runner = runner
        self._held = held
        self.learner = Learner(runnable.model.training, runner, window)
        self.losses: list[float] = []
        """That of each step."""
        self._few: list[Array] = []

    def start(self, samples: Sequence[Array]) -> float:
        """The loss before training."""
        stride = math.ceil(len(samples[0]) / _START_SAMPLES)
        self._few = _pick(samples, slice(None, None, stride))
        loss = self.learner.loss(self._few)
        self.learner.watch.start(self._few, loss)
        return loss

    def check(self, rate: float) -> None:
        learner = self.learner
        if learner.watch.symptom and learner.watch.confirm(self._few, learner.loss(self._few)):
            raise TargetError(learner.divergence(rate))

    def score(self, epoch: int, loss: float | None) -> EpochScore:
        found = EpochScore(epoch=epoch, loss=loss, held_out_loss=None, held_out_accuracy=None)
        if not self._held:
            return found
        with working("Scoring"):
            found.held_out_loss = self.learner.loss(self._held)
            if self.learner.training.classes:
                *inputs, labels = self._held
                outputs = self._runnable.results(self._runner, inputs, raw=False)
                found.held_out_accuracy = _accuracy(self.learner.training, outputs, labels)
        return found

    def epoch(
        self, title: str, batches: Sequence[Array], samples: Sequence[Array], rate: float
    ) -> float:
        """`batches` has the indices of each batch's samples. Returns their mean loss."""
        learner = self.learner
        code = self._runnable.step_feeder.rate(rate)
        with working(title, len(batches)) as advance:
            for chosen in batches:
                self.losses.append(learner.step(_pick(samples, chosen), code))
                if learner.watch.is_certain:
                    self.check(rate)
                advance(1)
        return float(np.average(self.losses[-len(batches) :], weights=list(map(len, batches))))


def _warnings(learner: Learner, scores: Sequence[EpochScore], rate: float) -> Iterator[str]:
    if learner.saturated:
        yield learner.saturation()
    first = scores[0].held_out_loss
    last = scores[-1].held_out_loss
    if first is not None and last is not None and last > _WORSE * first:
        yield (
            f"The held-out loss rose from {first:.3g} to {last:.3g}. Try fewer --epochs, or "
            f"--rate {gentler_rate(learner.training, rate):g}."
        )


def _file_warnings(model: Model, samples: Sequence[Array]) -> Iterator[str]:
    """Weights can learn to rely on saturated activations, which the float file does not clamp."""
    from hwexport.training.onnx_file import trained_sqnr  # onnx is slow to load

    stride = math.ceil(len(samples[0]) / _COMPARED_SAMPLES)
    reals = {p.name: p.restore(p.real(x[::stride])) for p, x in zip(model.inputs, samples)}
    level = trained_sqnr(model, reals)
    if level is not None and level < _LEAST_SQNR:
        yield (
            f"{TRAINED_ONNX} differs from the trained export (an SQNR of {level:.1f} dB), and the "
            "scores are the export's. Export that file with --train, which gives it new ranges, "
            "and train some more."
        )


def _curve(losses: Sequence[float]) -> list[float]:
    parts = np.array_split(losses, min(len(losses), _CURVE_POINTS)) if losses else []
    return [float(f"{part.mean():.4g}") for part in parts]


def _write(path: Path, output: Path, model: Model, result: TrainResult) -> None:
    from hwexport.training.onnx_file import trained_onnx  # it brings in onnx, which is slow to load

    assert model.training
    target, export = open_export(path)
    trained = {
        TRAINED_ONNX: trained_onnx(model).SerializeToString(),
        TRAINED_CHECKPOINT: dump_checkpoint(model, model.training.codes),
    }
    exported = target.reload(export, model)
    manifest, files = assemble(target, model, exported, export.manifest.options, trained)
    results = RecordedResults(train=result.model_copy(update={"output": ""}))
    files[REPORT] = report_page(target, manifest, model, files.__getitem__, results)
    edited = filter(target.is_code, export.changed_files())
    with working("Writing the export"):
        result.notes = write_folder(output, files)
    result.notes += (f"{path / name} has your edits, which {output} lacks" for name in edited)


def train(
    path: Path,
    output: Path,
    request: TrainRequest,
    on_epoch: Callable[[EpochScore], None] = lambda score: None,
) -> TrainResult:
    _check(path, output, request)
    runnable = Runnable(path, request.on, request.device, None, request.seed)
    training = training_in(runnable.model, path)
    rate = training.default_rate(request.batch) if request.rate is None else request.rate
    runnable.step_feeder.rate(rate)  # refuses one that is out of range
    rate = float(rate)
    earlier_files(output)  # refuses a folder that is not ours, before the slow work
    start = read_checkpoint(runnable.model, request.checkpoint) if request.checkpoint else None
    samples, held = _split(runnable, request)
    count = len(samples[0]) if samples else 0
    random = np.random.default_rng(request.seed)
    with runnable.open() as runner:
        run = _TrainingRun(runnable, runner, held, min(WINDOW, max(count, _LEAST_WINDOW)))
        learner = run.learner
        if start:
            learner.restore(start)
        scores = [run.score(0, run.start(samples) if samples else None)]
        on_epoch(scores[0])
        for epoch in range(1, request.epochs + 1) if samples else ():
            batches = np.split(
                random.permutation(count), range(request.batch, count, request.batch)
            )
            loss = run.epoch(f"Epoch {epoch} of {request.epochs}", batches, samples, rate)
            scores.append(run.score(epoch, loss))
            on_epoch(scores[-1])
        run.check(rate)
        codes = learner.trainer.variables()
    model = with_variables(runnable.model, codes)
    warnings = list(_warnings(learner, scores, rate))
    if learner.saturated:
        warnings += _file_warnings(model, samples)
    result = TrainResult(
        output=str(output),
        engine=runnable.engine.name,
        loss=training.loss,
        samples=count,
        held_out_samples=len(held[0]) if held else 0,
        batch=request.batch,
        rate=rate,
        steps=len(run.losses),
        epochs=scores,
        curve=_curve(run.losses),
        saturated=learner.saturated,
        warnings=warnings,
    )
    log_warnings(result.warnings)
    _write(path, output, model, result)
    return result

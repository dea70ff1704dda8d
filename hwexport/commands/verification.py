"""`verify`: compares what an export's files compute with the reference, bit for bit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from hwexport.bundle.folder import MODEL, Export
from hwexport.bundle.manifest import digest
from hwexport.bundle.results import Difference, RecordedResults, VerifyResult
from hwexport.commands.learning import StepFeeder
from hwexport.commands.recording import record
from hwexport.commands.session import choose_engine
from hwexport.errors import InputError
from hwexport.io.feeding import Feeder
from hwexport.ir.graph import Array
from hwexport.ir.model import Model
from hwexport.ir.stimuli import stimuli
from hwexport.ir.training import Training
from hwexport.progress import working
from hwexport.targets.base import REFERENCE, ReferenceRunner
from hwexport.targets.table import AnyTarget, open_export
from hwexport.targets.training.trainer import ReferenceTrainer, Trainer

_BATCHES = 2, 3
"""The samples in each step of training that is verified."""


def _compare(
    model: Model, expected: Sequence[Array], runs: Mapping[str, Sequence[Array]]
) -> tuple[int, Difference | None]:
    """How many samples are wrong in any run, and the first wrong element of the earliest."""
    count = len(expected[0])
    truths = model.restore(expected)
    wrong = np.zeros(count, bool)
    differences = []
    for condition, outputs in runs.items():
        for name, found in model.restore(outputs).items():
            differs = found[:count] != truths[name]
            wrong |= differs.reshape(count, -1).any(1)
            if differs.any():
                at = tuple(np.argwhere(differs)[0].tolist())
                difference = Difference(
                    output=name,
                    sample=at[0],
                    index=list(at[1:]),
                    run=condition,
                    expected=int(truths[name][at]),
                    found=int(found[at]),
                )
                differences.append(difference)
    return int(wrong.sum()), min(differences, key=lambda x: x.sample, default=None)


def _after_step(trainer: Trainer, batch: Sequence[Array], rate: int) -> dict[str, Array]:
    losses, saturated = trainer.accumulate(batch)
    counts = np.array([saturated, trainer.update(rate)])
    variables = {f"the variable {name!r}": x for name, x in trainer.variables().items()}
    return {"the loss": losses, "the count of saturations": counts, **variables}


def _training_difference(training: Training, trainer: Trainer, rate: int) -> str | None:
    """Takes the same steps on the engine and on the reference, and names what differs first."""
    reference = ReferenceTrainer(training)
    inputs = stimuli(replace(training.step.model, inputs=training.step.inputs), sum(_BATCHES))
    for start, stop in pairwise(np.cumsum([0, *_BATCHES])):
        batch = [x[start:stop] for x in inputs]
        found = _after_step(trainer, batch, rate)
        for name, expected in _after_step(reference, batch, rate).items():
            if not np.array_equal(found[name], expected):
                return name
    return None


def _first_change(name: str, expected: bytes, found: bytes) -> str | None:
    """A `.hex` or `.c` file is compared by lines, and may differ in case and spacing."""
    is_text = name.endswith((".hex", ".c"))

    def units(data: bytes) -> Sequence[str | int]:
        if name.endswith(".c"):
            return ["".join(x.split()) for x in data.lower().decode(errors="replace").splitlines()]
        return data.lower().decode(errors="replace").split() if is_text else data

    pairs = zip_longest(units(expected), units(found), fillvalue="the end")
    for index, (ours, theirs) in enumerate(pairs):
        if ours != theirs:
            place = f"line {index + 1}" if is_text else f"byte {index}"
            return f"{name}, {place}: expected {ours}, found {theirs}"
    return None


def _altered_data(target: AnyTarget, export: Export[Any]) -> list[str]:
    """A changed weight may not show on a few samples, so the data files are checked as well."""
    changed = [name for name in export.changed_files() if name == MODEL or target.is_data(name)]
    rebuilt = target.rebuild(export) if changed and MODEL not in changed else {}
    notes = []
    for name in changed:
        # Another version of hwexport may have written other bytes than this one rebuilds.
        if name not in rebuilt or digest(rebuilt[name]) != export.manifest.files[name]:
            notes.append(f"{name} is not the file that was exported")
        elif note := _first_change(name, rebuilt[name], export.read(name)):
            notes.append(note)
    return notes


def verify(
    path: Path,
    data: object = None,
    samples: int | None = None,
    on: str | None = None,
    device: str | None = None,
    serial: str | None = None,
) -> VerifyResult:
    if samples is not None and samples < 1:
        raise InputError(f"--samples cannot be {samples}: it must be at least 1.")
    target, export = open_export(path)
    model = export.model
    engine = choose_engine(path, target.engines, on, device, serial)
    if engine is REFERENCE:
        raise InputError("The reference cannot be verified against itself. Leave --on out.")
    if data is None:
        inputs = stimuli(model, samples or target.default_samples(export, engine))
    else:
        feeder = Feeder(model)
        codes = feeder.encode(feeder.read(data), raw=False)
        inputs = [array[:samples].astype(np.int64) for array in codes]
    observed = target.observe(export, engine, inputs, serial if engine.takes_serial else device)
    mismatches, first = _compare(model, ReferenceRunner(model).run(inputs), observed.runs)
    altered = _altered_data(target, export)
    result = VerifyResult(
        engine=engine.name,
        samples=len(inputs[0]),
        mismatches=mismatches,
        first_difference=first,
        altered=altered,
        passed=not (mismatches or altered),
        next_command=target.command_after_verify(export, engine),
        **observed.measurements.model_dump(exclude_unset=True),
    )
    if model.training:
        with target.open(export, engine, device) as runner, working("Verifying training"):
            assert runner.trainer
            rate = StepFeeder(model.training, Feeder(model)).rate(model.training.rate)
            result.training_difference = _training_difference(model.training, runner.trainer, rate)
        result.training_steps = len(_BATCHES)
        result.passed &= not result.training_difference
    record(target, export, RecordedResults(verify=result))
    return result

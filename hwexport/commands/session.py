"""`load`: an export or an `.hwx` file that stays open on an engine, for any number of calls."""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from hwexport import progress
from hwexport.bundle.checkpoint import read_checkpoint, write_checkpoint
from hwexport.bundle.folder import read_hwx
from hwexport.commands.learning import Learner, StepFeeder, training_in
from hwexport.commands.loading import is_hwx, log_warnings
from hwexport.errors import InputError
from hwexport.io.feeding import Feeder
from hwexport.ir.codecs import PortDecoder
from hwexport.ir.graph import Array
from hwexport.ir.model import Model
from hwexport.targets.base import REFERENCE, Engine, ReferenceRunner, Runner, Shortcut
from hwexport.targets.table import open_export
from hwexport.wording import format_shape

_T = TypeVar("_T")
_EXIT_SECONDS = 2

_inherited: list[Runner] = []
"""In a forked process, what is the parent's. Freeing it would hang, or end the parent's work."""


def choose_engine(
    path: Path,
    engines: Sequence[Engine],
    wanted: str | None,
    device: str | None,
    serial: str | None = None,
) -> Engine:
    """Besides `engines`, anything can run on the reference. A serial port implies its engine."""
    allowed = {engine.name: engine for engine in (*engines, REFERENCE)}
    implied = [engine.name for engine in engines if engine.takes_serial and serial is not None]
    name = [*implied, *allowed][0] if wanted is None else wanted
    if name not in allowed:
        raise InputError(f"{path} cannot run on {wanted!r}. Give --on {' or '.join(allowed)}.")
    if device is not None and not allowed[name].takes_device:
        raise InputError(f"This runs on {name}, which has no --device to choose. Leave it out.")
    if serial is not None and not allowed[name].takes_serial:
        raise InputError(f"This runs on {name}, which has no --serial port. Leave it out.")
    return allowed[name]


class Runnable:
    """An export or an `.hwx` file with its engine chosen. No device is open yet."""

    def __init__(
        self, path: Path, on: str | None, device: str | None, serial: str | None, seed: int
    ) -> None:
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise InputError(f"--seed cannot be {seed!r}: it must be a whole number from 0 on.")
        self.path = path
        self.model: Model
        if is_hwx(path) and not path.is_dir():
            self.engine = choose_engine(path, (), on, device, serial)
            self.model = read_hwx(path)
        else:
            self._target, self._export = open_export(path)
            self.engine = choose_engine(path, self._target.engines, on, device, serial)
            self.model = self._export.model
        self._device = serial if self.engine.takes_serial else device
        self.feeder = Feeder(self.model, seed)
        self._decoders = list(map(PortDecoder, self.model.outputs, self.model.graph.outputs))

    @cached_property
    def step_feeder(self) -> StepFeeder:
        return StepFeeder(training_in(self.model, self.path), self.feeder)

    def open(self) -> Runner:
        if self.engine is REFERENCE:
            return ReferenceRunner(self.model)
        return self._target.open(self._export, self.engine, self._device)

    def results(self, runner: Runner, codes: list[Array], raw: bool) -> dict[str, Array]:
        if not runner.takes_narrow_codes:
            codes = [x.astype(np.int64) for x in codes]
        return {
            x.port.name: x.widened(y) if raw else x.decode(y)
            for x, y in zip(self._decoders, runner.run(codes))
        }


def _abandon(runner: Runner, lock: "threading.RLock", process: int) -> None:
    """Close a session that was dropped, or is still open when Python exits.

    A daemon thread may be calling it then. The lock is kept, so that it makes no further call.
    """
    if os.getpid() != process:
        _inherited.append(runner)
    elif lock.acquire(timeout=_EXIT_SECONDS):
        runner.close()


class Session:
    """A model that stays loaded on its engine. `hwexport.load` makes one.

    Threads may share it, and their calls take turns. A `with` block closes it, and so does
    dropping the last reference.
    """

    def __init__(self, runnable: Runnable) -> None:
        if not isinstance(runnable, Runnable):
            raise InputError("A Session comes from hwexport.load(path).")
        runner = runnable.open()
        self._open: tuple[Runnable, Runner] | None = runnable, runner
        self._lock = threading.RLock()  # a signal handler may close it during a call
        self._process = os.getpid()
        self._finalizer = weakref.finalize(self, _abandon, runner, self._lock, self._process)
        self._is_calling = False
        self._was_cut_short = False
        self._shortcut: Shortcut | None = None
        self._learner: Learner | None = None
        self._name = f"{runnable.path} on {runnable.engine.name}"
        try:
            runner.prepare()
        except BaseException:
            self.close()
            raise

    def _in_turn(self, work: Callable[..., _T], *arguments: Any) -> _T:
        if os.getpid() != self._process:
            raise InputError(
                f"The session of {self._name} belongs to the process that this one was forked "
                "from. Load it again here."
            )
        with self._lock:
            if (parts := self._open) is None:
                raise InputError(f"The session of {self._name} is closed. Load it again.")
            if self._is_calling:
                raise InputError(f"The session of {self._name} was called from within a call.")
            try:
                self._is_calling = True
                return work(*parts, *arguments)
            finally:
                self._is_calling = False
                if self._open is None:
                    self._release(parts[1])

    def run(self, input: Any, *, raw: bool = False) -> dict[str, Array]:
        """The outputs by name, as `hwexport.run` gives them. States go on from the last call."""
        return self._in_turn(self._run, input, raw)

    def _run(self, runnable: Runnable, runner: Runner, data: Any, raw: bool) -> dict[str, Array]:
        if self._was_cut_short:
            self._recover(runnable, runner)
        if self._shortcut and not raw:
            self._was_cut_short = True
            found = self._shortcut(data)
            self._was_cut_short = False
            if found is not None:
                return found
        samples = runnable.feeder.read(data)
        is_whole = len(samples.arrays) == len(runnable.model.inputs)
        codes = None
        if is_whole and not raw and len(samples) == runner.converted_batch:
            runnable.feeder.check(samples)
        else:
            codes = runnable.feeder.encode(samples, raw)
        self._was_cut_short = True
        token = progress.IS_HIDDEN.set(True)  # a bar takes longer than most calls do
        try:
            if codes is None:
                results = runner.infer(samples.arrays)
            else:
                results = runnable.results(runner, codes, raw)
        finally:
            progress.IS_HIDDEN.reset(token)
        self._was_cut_short = False
        results = {name: samples.like(y) for name, y in results.items()}
        if not raw:
            self._shortcut = runner.shortcut(data, results, runnable.feeder.quiet_limits)
        return results

    def step(self, input: Any, labels: Any, *, rate: float | None = None) -> float:
        """One step of training on a batch. Returns its mean loss, from before the step."""
        return self._in_turn(self._step, input, labels, rate)

    def _learning(self, runnable: Runnable, runner: Runner) -> Learner:
        if not self._learner:
            self._learner = Learner(training_in(runnable.model, runnable.path), runner)
        if self._was_cut_short:
            self._recover(runnable, runner)
        return self._learner

    def _step(
        self, runnable: Runnable, runner: Runner, data: Any, labels: Any, rate: float | None
    ) -> float:
        learner = self._learning(runnable, runner)
        batch = runnable.step_feeder.batch(data, labels)
        rate = learner.training.default_rate(len(batch[0])) if rate is None else rate
        code = runnable.step_feeder.rate(rate)
        self._was_cut_short = True
        had_diverged = learner.watch.is_certain
        had_saturated = learner.saturated
        loss = learner.step(batch, code)
        self._was_cut_short = False
        if learner.saturated and not had_saturated:
            log_warnings([learner.saturation()])
        if learner.watch.is_certain and not had_diverged:
            log_warnings([learner.divergence(rate)])
        return loss

    @property
    def saturated(self) -> int:
        """How many numbers have hit their limit in this session's training."""
        return self._learner.saturated if self._learner else 0

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint of all that training changes. The C functions read it too."""
        self._in_turn(self._save, Path(path))

    def _save(self, runnable: Runnable, runner: Runner, path: Path) -> None:
        codes = self._learning(runnable, runner).trainer.variables()
        write_checkpoint(runnable.model, codes, path)

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Go on from a checkpoint. A damaged or foreign one is refused, and changes nothing."""
        self._in_turn(self._restore, Path(path))

    def _restore(self, runnable: Runnable, runner: Runner, path: Path) -> None:
        self._learning(runnable, runner).restore(read_checkpoint(runnable.model, path))

    def _recover(self, runnable: Runnable, runner: Runner) -> None:
        if runnable.model.states:
            raise InputError(
                f"The last call of {self._name} did not finish, so the model's state is unknown. "
                "Call reset() first."
            )
        runner.reset()
        self._was_cut_short = False

    def reset(self) -> None:
        """Start afresh: states get their initial values, and noise restarts from the seed."""
        self._in_turn(self._reset)

    def _reset(self, runnable: Runnable, runner: Runner) -> None:
        self._was_cut_short = True
        runner.reset()
        runnable.feeder.restart_noise()
        self._was_cut_short = False

    def close(self) -> None:
        """Free the device's memory, the simulator or the serial port. A second call is harmless."""
        if os.getpid() != self._process:
            return
        with self._lock:
            parts, self._open = self._open, None
            if parts and not self._is_calling:
                self._release(parts[1])

    def _release(self, runner: Runner) -> None:
        self._shortcut = None
        if self._finalizer.detach():
            runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if (parts := self._open) is None:
            return f"<Session of {self._name}, closed>"
        model = parts[0].model
        inputs, outputs = (
            ", ".join(f"{x.name}: {x.dtype}[{format_shape(x.shape)}]" for x in ports)
            for ports in (model.inputs, model.outputs)
        )
        return f"<Session of {self._name}: ({inputs}) -> ({outputs})>"

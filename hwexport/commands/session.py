"""`load`: an export or an `.hwx` file that stays open on an engine, for any number of calls."""

import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from hwexport import progress
from hwexport.bundle.folder import read_hwx
from hwexport.commands.loading import is_hwx
from hwexport.errors import InputError
from hwexport.io.feeding import Feeder
from hwexport.ir.codecs import PortDecoder
from hwexport.ir.graph import Array
from hwexport.ir.model import Model
from hwexport.targets.base import REFERENCE, Engine, ReferenceRunner, Runner, Shortcut
from hwexport.targets.table import open_export
from hwexport.wording import format_shape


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


class Session:
    """A model that stays loaded on its engine. `hwexport.load` makes one.

    Threads may share it, and their calls take turns. A `with` block closes it, and so does
    dropping the last reference.
    """

    def __init__(self, runnable: Runnable) -> None:
        runner = runnable.open()
        self._open: tuple[Runnable, Runner] | None = runnable, runner
        self._release = weakref.finalize(self, runner.close)
        self._lock = threading.Lock()
        self._was_cut_short = False
        self._shortcut: Shortcut | None = None
        self._name = f"{runnable.path} on {runnable.engine.name}"
        try:
            runner.prepare()
        except BaseException:
            self.close()
            raise

    def _parts(self) -> tuple[Runnable, Runner]:
        if self._open is None:
            raise InputError(f"The session of {self._name} is closed. Load it again.")
        return self._open

    def run(self, input: Any, *, raw: bool = False) -> dict[str, Array]:
        """The outputs by name, as `hwexport.run` gives them. States go on from the last call."""
        with self._lock:
            if self._shortcut and not (raw or self._was_cut_short):
                self._was_cut_short = True
                found = self._shortcut(input)
                self._was_cut_short = False
                if found is not None:
                    return found
            runnable, runner = self._parts()
            if self._was_cut_short:
                self._recover(runnable, runner)
            samples = runnable.feeder.read(input)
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
                self._shortcut = runner.shortcut(input, results, runnable.feeder.quiet_limits)
            return results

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
        with self._lock:
            runnable, runner = self._parts()
            self._was_cut_short = True
            runner.reset()
            runnable.feeder.restart_noise()
            self._was_cut_short = False

    def close(self) -> None:
        """Free the device's memory, the simulator or the serial port. A second call is harmless."""
        with self._lock:
            self._open = None
            self._shortcut = None
            self._release()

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

"""What a back end provides. The commands reach a target only through these classes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Generic, NamedTuple, NoReturn, Self, TypeVar

from hwexport.bundle.folder import Export, Files
from hwexport.bundle.manifest import F, JsonObject, Manifest
from hwexport.bundle.results import (
    BenchResult,
    BitstreamResult,
    LadderResult,
    Measurements,
    RecordedResults,
    SynthResult,
    TuneResult,
)
from hwexport.config.gathering import restored
from hwexport.config.options import ExportOptions
from hwexport.errors import InputError
from hwexport.ir.graph import Array
from hwexport.ir.interpreter import initial_states, run_in_order
from hwexport.ir.model import Model
from hwexport.progress import working
from hwexport.report.section import TargetSection
from hwexport.targets.training.trainer import ReferenceTrainer, Trainer

OptionsT = TypeVar("OptionsT", bound=ExportOptions)
ValueLimits = Sequence[tuple[float, float]]
"""The least and the greatest value for each input."""
Shortcut = Callable[[object], dict[str, Array] | None]
"""From a call's data to its results. It gives None, and does nothing, for data of another form."""


class Engine(NamedTuple):
    """Something that can run an export. `--on` chooses one by name."""

    name: str
    default_samples: int = 8
    """How many samples `verify` runs."""
    takes_device: bool = False
    takes_serial: bool = False
    """Whether its device is the port that `--serial` names."""


REFERENCE = Engine("reference")


@dataclass(frozen=True)
class DeviceEntry:
    """A device that `--device` can choose."""

    index: int
    kind: str
    name: str


@dataclass(frozen=True)
class TuneRequest:
    """The options of `tune`."""

    tries: int
    device: str | None
    seconds: float | None
    keep: Path | None


class Runner(ABC):
    """A model that is loaded on an engine. Use it in a `with` block.

    It serves any number of calls, from one thread at a time, and keeps the states between them.
    """

    takes_narrow_codes: ClassVar[bool] = False
    """Whether `run` takes any integer type and memory order. Otherwise it gets int64."""
    converted_batch = 0
    """If the engine itself quantizes and dequantizes, the number of samples that `infer` takes."""
    trainer: Trainer | None = None
    """Set if the model can be trained. `reset` leaves the weights as they are."""

    @abstractmethod
    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """From integer codes to integer codes: an array for each port, with the samples first.

        The results may have any integer type. They must not change with later calls.
        """

    def infer(self, samples: Mapping[str, Array]) -> dict[str, Array]:
        """From real values to real values, by port name and as [sample, *ONNX shape].

        The samples are valid, and have any real type and memory order. The results are new arrays.
        """
        raise NotImplementedError

    def shortcut(
        self, given: object, results: Mapping[str, Array], limits: Callable[[], ValueLimits | None]
    ) -> Shortcut | None:
        """A faster way through calls like this one, which turned `given` into `results`.

        It is for an engine that takes less time than the checks of a call. `limits` gives the
        values that need neither a warning nor a refusal, unless every call needs its checks.
        """
        return None

    def prepare(self) -> None:  # noqa: B027
        """Many calls will follow, so do now whatever slow work the first one would."""

    def reset(self) -> None:  # noqa: B027 (only a target that holds state has work to do)
        """Return the model's states to their initial values, also after a call that failed."""

    def close(self) -> None:  # noqa: B027
        """Release the device."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class ReferenceRunner(Runner):
    """The NumPy interpreter. Every other runner must return the same bits."""

    trainer: ReferenceTrainer | None

    def __init__(self, model: Model) -> None:
        self._model = model
        self.trainer = ReferenceTrainer(model.training) if model.training else None
        self.reset()

    def reset(self) -> None:
        self._states = initial_states(self._model)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        with working("Running the reference"):
            if self.trainer:
                return self.trainer.infer(inputs)
            outputs, self._states = run_in_order(self._model, inputs, self._states)
        return outputs


@dataclass(frozen=True)
class Exported(Generic[F]):
    """A target's part of an export. The caller adds the model, manifest, README and report."""

    files: Files
    figures: F
    packings: Sequence[JsonObject]
    """One for each input, and then one for each output."""
    guide: str = ""
    """Markdown for the README, on how to integrate the files."""
    top: str | None = None


@dataclass(frozen=True)
class Observation:
    """What `verify` compares with the reference."""

    runs: Mapping[str, Sequence[Array]]
    """The outputs, by the name of the conditions under which the inputs ran."""
    measurements: Measurements = field(default_factory=Measurements)


class Target(ABC, Generic[OptionsT, F]):
    """A back end. `targets/table.py` lists them all."""

    name: ClassVar[str]
    """As it stands in a manifest."""
    noun: ClassVar[str]
    """For messages, as in "a SPIR-V export"."""
    engines: ClassVar[tuple[Engine, ...]]
    """The default comes first."""
    holds_state: ClassVar[bool] = False
    """Whether its exports can keep a model's states from one sample to the next."""
    trains: ClassVar[bool] = False
    """Whether it exports the phases of training. Its runners then have a `trainer`."""
    after_verify: ClassVar[str] = ""
    """The command to suggest once an export is verified."""
    after_bench: ClassVar[str] = ""
    """The command to suggest once it is timed."""
    alternatives: ClassVar[Mapping[str, str]] = {}
    """For a command that it lacks, what to do instead."""
    options: type[OptionsT]
    figures: type[F]

    def resolve(self, options: OptionsT, source: Path) -> OptionsT:
        """Fill in defaults and refuse bad options, before the slow work of quantizing `source`."""
        return options

    @abstractmethod
    def export(self, model: Model, options: OptionsT) -> Exported[F]:
        """Compile the integer model. The options have been through `resolve`."""

    @abstractmethod
    def is_data(self, name: str) -> bool:
        """Whether a file of the export holds weights. `verify` fails if such a file was changed."""

    def rebuild(self, export: Export[F]) -> Files:
        """The files as they were exported, so that `verify` can say where one was changed."""
        return self.reload(export, export.model).files

    def is_code(self, name: str) -> bool:
        """Whether a file of a reloadable export must stay the same when its weights change."""
        return False

    def reload(self, export: Export[F], model: Model) -> Exported[F]:
        """Compile `model`, which differs only in its parameters' values, as `export` was.

        For this to give the same code, a target reads only a parameter's shape and declared range.
        """
        options = restored(self.options, export.manifest.options, export.path)
        return self.export(model, self.resolve(options, export.path))

    @abstractmethod
    def open(self, export: Export[F], engine: Engine, device: str | None) -> Runner:
        """Load the export's files, as they are on disk, on one of `engines`."""

    def default_samples(self, export: Export[F], engine: Engine) -> int:
        """How many samples `verify` runs."""
        return engine.default_samples

    def observe(
        self, export: Export[F], engine: Engine, inputs: Sequence[Array], device: str | None
    ) -> Observation:
        """Run the inputs for `verify`, with any checks that the engine has."""
        with self.open(export, engine, device) as runner:
            return Observation({engine.name: runner.run(inputs)})

    def devices(self) -> list[DeviceEntry]:
        return []

    def bench(self, export: Export[F], device: str | None) -> BenchResult:
        self._refuse("bench", export)

    def tune(
        self, export: Export[F], request: TuneRequest
    ) -> tuple[TuneResult, Exported[F] | None]:
        """The second result is a faster export, if one was found."""
        self._refuse("tune", export)

    def ladder(self, model: Model, options: OptionsT, intervals: Sequence[int]) -> LadderResult:
        """Plan a design for each interval. With none given, the target chooses them."""
        raise InputError(f"The speed of {self.noun} cannot be chosen.")

    def synth(self, export: Export[F], part: str | None, route: bool) -> SynthResult:
        self._refuse("synth", export)

    def bitstream(self, export: Export[F]) -> tuple[BitstreamResult, Files]:
        """The caller adds the files to the export."""
        self._refuse("bitstream", export)

    def command_after_verify(self, export: Export[F], engine: Engine) -> str:
        return self.after_verify

    def _refuse(self, command: str, export: Export[F]) -> NoReturn:
        advice = self.alternatives.get(command, f"`hwexport {command}` does not apply to it.")
        raise InputError(f"{export.path} is {self.noun}. {advice}")

    def title(self, manifest: Manifest[F]) -> str:
        """The heading of the export's README, in Markdown."""
        return self.noun[0].upper() + self.noun[1:]

    def warnings(self, manifest: Manifest[F]) -> list[str]:
        """Warnings about the export. Those about the quantization are in the model."""
        return []

    def summary(self, manifest: Manifest[F], brief: bool) -> Iterator[str]:
        """Lines for the terminal."""
        return iter(())

    def report(
        self, manifest: Manifest[F], read: Callable[[str], bytes], results: RecordedResults
    ) -> TargetSection:
        """Its part of `report.html`. `read` gives a file of the export."""
        return TargetSection(self.title(manifest))

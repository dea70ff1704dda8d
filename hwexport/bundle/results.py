"""What the commands find out about an export. The field names are the keys of `--json`.

`report.html` stores the results of an export. A field has a default if it is optional, or if a page
of an earlier release lacks it.
"""

import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from hwexport.bundle.manifest import Figure

_STORED = re.compile(rb'<script id="results" type="application/json">(.*?)</script>')


class Result(BaseModel):
    def as_dict(self) -> dict[str, Any]:
        """The form that the API returns and `--json` prints. It omits what was never set."""
        return self.model_dump(exclude_unset=True)

    @property
    def failed(self) -> bool:
        """Whether the command line should exit with 1."""
        return False


class Difference(BaseModel):
    output: str
    sample: int
    index: list[int]
    run: str
    expected: int
    found: int


class Measurements(BaseModel):
    """What an engine can tell about a run, besides its outputs."""

    device: str | None = None
    checks: list[str] = []
    """The validators that found no fault."""
    ii_cycles: int | None = None
    latency_cycles: int | None = None
    dram_read_bytes: int | None = None
    dram_written_bytes: int | None = None
    """The traffic of one sample in external memory."""
    instructions: int | None = None
    stack_bytes: int | None = None
    flash_bytes: int | None = None
    """In an emulator: the work of a sample, the deepest stack, and the code with its constants."""


class VerifyResult(Result, Measurements):
    engine: str
    samples: int
    mismatches: int
    first_difference: Difference | None = None
    altered: list[str]
    """A note on each data file that is not as it was exported."""
    passed: bool
    training_steps: int | None = None
    """How many steps of training were compared too."""
    training_difference: str | None = None
    next_command: str = Field(default="", exclude=True)

    @property
    def failed(self) -> bool:
        return not self.passed


class KernelTime(BaseModel):
    file: str
    layers: list[str]
    macs: int
    ms: float | None = None

    @property
    def gmacs_per_second(self) -> float | None:
        return self.macs / self.ms / 1e6 if self.macs and self.ms else None


class BenchResult(Result):
    device: str
    profile: str = ""
    batch: int
    runs: int = 0
    latency_ms: float
    min_ms: float = 0
    kernels: list[KernelTime]
    next_command: str = Field(default="", exclude=True)

    @property
    def samples_per_second(self) -> float:
        return self.batch / self.latency_ms * 1e3


class TunedLayer(BaseModel):
    name: str
    tried: int
    wrong: list[str]
    """The schedules for which the device gave wrong bits."""
    schedule: str
    default_ms: float
    ms: float


class TuneResult(Result):
    output: str
    device: str
    changed: bool
    before_ms: float
    after_ms: float
    layers: list[TunedLayer]
    complete: bool
    """Whether `--seconds` left time for every layer."""
    kept: str | None = None


class Resources(BaseModel):
    lut: Figure
    ff: Figure
    dsp: Figure
    bram_kbit: Figure
    huge_ram_kbit: Figure = Field(default=0, exclude_if=lambda kbit: not kbit)
    """UltraRAM or SPRAM."""


class LadderStep(BaseModel):
    """What `verilog --ii` gives for one interval: a design, or else a `refusal`."""

    ii: int
    ii_cycles: int | None = None
    clock_mhz: float | None = None
    """A step that needs a board's SDRAM has that clock, which can be lower than the others'."""
    fps: float | None = None
    latency_cycles: int | None = None
    estimate: Resources | None = None
    cost: int | None = None
    """All resources as one number of LUTs."""
    styles: list[str] = []
    """How its layers are built."""
    refusal: str | None = None


class LadderResult(Result):
    part: str | None
    clock_mhz: float
    steps: list[LadderStep]
    plot: str = ""

    @property
    def failed(self) -> bool:
        return all(step.refusal for step in self.steps)


class PathSegment(BaseModel):
    """The part of a critical path that lies in one stage."""

    layer: str
    stage: str = ""
    ns: float


class SynthResult(Result, Resources):
    part: str | None
    family: str = ""
    logic_cells: int = 0
    fits: bool | None
    short: list[str]
    """The resources of which the part has too few."""
    cells: dict[str, int] = {}
    # An earlier page has an empty object where there was no part.
    capacity: Annotated[Resources | None, BeforeValidator(lambda stored: stored or None)] = None
    estimate: Resources | None = None
    clock_mhz: float | None = None
    fmax_mhz: float | None = None
    critical_path: list[PathSegment] = []
    untimed: str | None = None
    """The paths that the router does not time."""
    passed: bool = True
    routable: bool = Field(default=False, exclude=True)

    @property
    def failed(self) -> bool:
        return not self.passed


class BitstreamResult(Result):
    board: str
    file: str | None
    """Relative to the export. There is none unless the design fits and meets its clock."""
    files: list[str]
    """All that were written: PYNQ needs a second one."""
    clock_mhz: float
    fmax_mhz: float | None
    passed: bool
    used: Resources | None = None
    capacity: Resources | None = None
    critical_path: list[PathSegment] = []
    program: str = Field(default="", exclude=True)
    """The command that loads it."""

    @property
    def failed(self) -> bool:
        return not self.passed


class EpochScore(BaseModel):
    """Epoch 0 is the model before training."""

    epoch: int
    loss: float | None
    held_out_loss: float | None
    held_out_accuracy: float | None


class TrainResult(Result):
    output: str
    engine: str
    loss: str
    samples: int
    held_out_samples: int
    batch: int
    rate: float
    steps: int
    epochs: list[EpochScore]
    curve: list[float]
    """The mean loss in each of up to 200 equal parts of the run."""
    saturated: int
    warnings: list[str]
    notes: list[str] = []


class RecordedResults(BaseModel):
    train: TrainResult | None = Field(default=None, exclude_if=lambda result: result is None)
    verify: VerifyResult | None = None
    bench: BenchResult | None = None
    synth: SynthResult | None = None
    bitstream: BitstreamResult | None = None


def stored_in(page: bytes) -> RecordedResults:
    """A damaged page has no results."""
    found = _STORED.search(page)
    try:
        return RecordedResults.model_validate_json(found[1] if found else b"")
    except ValidationError:
        return RecordedResults()

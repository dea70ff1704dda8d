"""The file in which `tune --keep` stores its results for one device, and `--tuning` finds them.

A result belongs to a layer's shape, and so serves any model that has such a layer. The file is not
trusted: a schedule is used only if the compiler itself offers it for the layer.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from hwexport.errors import InputError
from hwexport.io.swap import write_file
from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Graph, Node, Value
from hwexport.kernels.choices import problem_of, ranked
from hwexport.kernels.groups import FUSION_KINDS, FusionGroup, FusionKind
from hwexport.kernels.profiles import PROFILES, DeviceTraits, Name, Profile
from hwexport.kernels.schedules import LayerFusion, ScanChoice, Schedule
from hwexport.kernels.stages.scans import ScanSchedule, ranked_scans
from hwexport.kernels.storage import element_bits
from hwexport.targets.spirv.plan import Tuning
from hwexport.wording import format_shape

Choice = Schedule | ScanChoice


class Trial(BaseModel):
    """The measurements for one shape of layer."""

    ranking: list[Choice] = Field(min_length=1)
    """The schedules that gave the right results, the one to use first."""
    wrong: list[Choice]
    tries: int
    """The `--tries` that the search was complete for, or 0 if its time ran out."""
    tried: int
    default_ms: float
    ms: float


class TuningFile(BaseModel):
    format: Literal["hwexport tuning"]
    version: Literal[1]
    device: str
    profile: Name
    traits: DeviceTraits
    dispatch_cost: float | None = Field(default=None, allow_inf_nan=False)
    fuses: bool = True
    """Whether adjacent layers are fused where the cost model expects a gain."""
    layers: dict[str, Trial] = {}
    """Keyed by `shape_of`."""

    @staticmethod
    def empty(device: str, profile: Profile) -> "TuningFile":
        return TuningFile(
            format="hwexport tuning",
            version=1,
            device=device,
            profile=profile.name,
            traits=profile.traits,
        )

    @staticmethod
    def read(path: Path) -> "TuningFile":
        try:
            return TuningFile.model_validate_json(path.read_bytes())
        except OSError as error:
            raise InputError(
                f"{path} cannot be read: {error.strerror}. `hwexport tune --keep` writes it."
            ) from None
        except ValidationError:
            raise InputError(
                f"{path} is not a file from `hwexport tune --keep`, or is damaged or newer than "
                "this hwexport. Name another file."
            ) from None

    @staticmethod
    def to_extend(path: Path, device: str, profile: Profile) -> "TuningFile":
        """What the file holds, if it exists. It must be for this device and profile."""
        if not path.exists():
            return TuningFile.empty(device, profile)
        found = TuningFile.read(path)
        if (found.device, found.made_for) != (device, profile):
            is_alike = (found.device, found.profile) == (device, profile.name)
            raise InputError(
                f"{path} holds results for the {found.profile} profile on {found.device}"
                f"{', with other traits' * is_alike}. These are for {profile.name} on {device}. "
                "Give --keep another file."
            )
        return found

    def add_to(self, path: Path) -> None:
        """The file is read again, since another run may have added to it meanwhile."""
        layers = TuningFile.to_extend(path, self.device, self.made_for).layers | self.layers
        merged = self.model_copy(update={"layers": dict(sorted(layers.items()))})
        write_file(path, merged.model_dump_json(indent=1, exclude_none=True).encode() + b"\n")

    @property
    def made_for(self) -> Profile:
        return dataclasses.replace(PROFILES[self.profile], traits=self.traits)

    def tuning(self, groups: Sequence[FusionGroup], earlier: Tuning | None = None) -> Tuning:
        """The choices for a model. A layer that has no result keeps its `earlier` choice."""
        before: Mapping[int, Choice] = {**earlier.schedules, **earlier.scans} if earlier else {}
        fusions: dict[int, LayerFusion] | None = None if self.fuses else {}
        tuning = Tuning(device=self.device, dispatch_cost=self.dispatch_cost, fusions=fusions)
        for index, group in tunable(groups).items():
            trial = self.layers.get(shape_of(group))
            wanted = [*(trial.ranking if trial else ()), before.get(index)]
            choice = next((x for x in wanted if x and is_offered(x, group, self.made_for)), None)
            tuning = with_choice(tuning, index, choice) if choice else tuning
        return tuning


def with_choice(tuning: Tuning, index: int, choice: Choice) -> Tuning:
    field = "scans" if isinstance(choice, ScanChoice) else "schedules"
    return tuning.model_copy(update={field: getattr(tuning, field) | {index: choice}})


def tunable(groups: Sequence[FusionGroup]) -> dict[int, FusionGroup]:
    """The groups that have schedules to choose from, by their index."""
    return {index: x for index, x in enumerate(groups) if x.scan or problem_of(x)}


def scan_outlines(group: FusionGroup, profile: Profile) -> dict[ScanChoice, ScanSchedule]:
    """The ways to run a scan with the default schedules in its body, the cheapest first."""
    found = ranked_scans(group, profile, profile.dispatch_cost)
    return {schedule.choice: schedule for schedule in found}


def is_offered(choice: Choice, group: FusionGroup, profile: Profile) -> bool:
    """Whether the schedule is exact for this layer, which can depend on its weights."""
    if isinstance(choice, Schedule):
        problem = problem_of(group)
        return problem is not None and choice in ranked(problem, profile)
    outline = dataclasses.replace(choice, schedules=())
    scan = scan_outlines(group, profile).get(outline) if group.scan else None
    if scan is None or len(choice.schedules) > len(scan.body.groups):
        return False
    inner = zip(choice.schedules, scan.body.groups)
    return all(x is None or is_offered(x, part, scan.profile) for x, part in inner)


def shape_of(group: FusionGroup) -> str:
    """Describes the work of a fusion group, without its names, scales and weights."""
    return f"{_describe_nodes(group.nodes)} -> {_describe_tensor(group.result)}"


def _describe_tensor(x: Value) -> str:
    return f"{'i' if x.bounds.signed else 'u'}{element_bits(x.bounds)}[{format_shape(x.shape)}]"


def _describe_nodes(nodes: Sequence[Node]) -> str:
    """Cheap nodes around a reduction hardly bear on its schedule, and are left out."""
    costly = [node for node in nodes if FUSION_KINDS[node.op] is not FusionKind.INLINE]
    return "; ".join(map(_describe_node, costly or nodes))


def _describe_node(node: Node) -> str:
    parts = [node.op.name, *map(_describe_tensor, node.inputs)]
    for name, value in vars(node.op).items():
        if name == "weights":
            bits = Bounds.around(value.min(), value.max(), -1).bits
            parts.append(f"weights i{bits}[{format_shape(np.shape(value))}]")
        elif name == "window" and value:
            parts += ["window", *("/".join(map(str, dataclasses.astuple(x))) for x in value)]
        elif name in ("kind", "axis", "transposed", "steps"):
            parts.append(f"{name} {value}")
        elif isinstance(value, Graph):
            parts.append(f"({_describe_nodes(value.nodes)})")
    return " ".join(parts)

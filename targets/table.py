"""The table of targets, and the ways to look one up."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hwexport.bundle.folder import Export
from hwexport.bundle.manifest import read_manifest
from hwexport.config.gathering import OptionsType, gather
from hwexport.errors import InputError
from hwexport.targets.base import Target
from hwexport.targets.c.target import C
from hwexport.targets.hdl.target import VERILOG
from hwexport.targets.spirv.target import SPIRV
from hwexport.targets.webgpu.target import WEBGPU

AnyTarget = Target[Any, Any]

TARGETS: dict[str, AnyTarget] = {target.name: target for target in (SPIRV, VERILOG, WEBGPU, C)}


def target_of(folder: Path) -> AnyTarget:
    name = read_manifest(folder).target
    if name not in TARGETS:
        raise InputError(
            f"{folder} is an export for {name!r}, and this hwexport has only the targets "
            f"{', '.join(TARGETS)}. Upgrade hwexport."
        )
    return TARGETS[name]


def open_export(folder: Path) -> tuple[AnyTarget, Export[Any]]:
    target = target_of(folder)
    return target, Export.open(folder, target.figures)


def gather_options(kind: type[OptionsType], given: Mapping[str, object]) -> OptionsType:
    """One command's options. Its config file may also hold those of any target."""
    return gather(kind, given, [target.options for target in TARGETS.values()])

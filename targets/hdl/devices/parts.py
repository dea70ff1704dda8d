"""Looks up FPGA parts by name or ordering code, in `parts.toml` and in the user's config."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cache
from importlib import resources
from typing import Any

from hwexport.errors import InputError
from hwexport.targets.hdl.devices.cost import Cost
from hwexport.targets.hdl.devices.families import FAMILIES, Fabric, Family

PartTable = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Part:
    name: str
    family: Family
    lut: int
    ff: int
    dsp: int
    bram: int
    device: str = ""
    """Its name in nextpnr or Vivado."""
    package: str = ""
    grade: str = ""
    low_power: str = ""
    temperature: str = ""
    die: str = ""
    """For a Gowin part, its database in nextpnr and gowin_pack."""
    speed: float = 1
    huge: int = 0

    @property
    def capacity(self) -> Cost:
        return Cost(self.lut, self.ff, self.dsp, self.bram, self.huge)

    def fabric(self, mhz: float) -> Fabric:
        return Fabric(self.family, mhz, self.speed * self.family.grades[self.grade])

    @property
    def vivado_name(self) -> str | None:
        """None if Vivado does not know this part."""
        make = self.family.vivado_name
        return make(self) if make and self.device else None


@cache
def _known() -> dict[str, dict[str, Any]]:
    table = tomllib.loads((resources.files(__package__) / "parts.toml").read_text("utf-8"))
    return {name: {"device": name, **entry} for name, entry in table.items()}


def _from_entry(name: str, entry: Mapping[str, Any]) -> Part:
    fields = dict(entry)
    if "like" in fields:
        return replace(find_part(fields.pop("like")), name=name, **fields)
    family = FAMILIES[fields.pop("family")]
    fields.setdefault("ff", fields["lut"] * family.ffs_per_lut)
    fields.setdefault("grade", next(iter(family.grades)))
    return Part(name, family, **fields)


def find_part(name: str, own: PartTable | None = None) -> Part:
    """A part by name or ordering code. The config's `own` parts take precedence."""
    wanted = name.strip().lower()
    table = _known() | {k.lower(): v for k, v in (own or {}).items()}
    code = wanted
    for pattern, replacement in (x for family in FAMILIES.values() for x in family.respellings):
        code = code if code in table else re.sub(pattern, replacement, code)
    for base in sorted((base for base in table if code.startswith(base)), key=len, reverse=True):
        part = _from_entry(wanted, table[base])
        matches = (re.fullmatch(form, code[len(base) :]) for form in part.family.ordering_codes)
        if found := next(filter(None, matches), None):
            given: dict[str, Any] = {k: v for k, v in found.groupdict().items() if v}
            part = replace(part, **given)
            if part.grade not in part.family.grades:
                grades = ", ".join(part.family.grades)
                raise InputError(f"The part {name!r} has no such speed grade. There are {grades}.")
            return part
    near = get_close_matches(code, table, 4, cutoff=0)
    raise InputError(
        f"The part {name!r} is unknown. The closest names are {', '.join(near)}. A config can add "
        "a part under [parts.NAME]."
    )


def larger_parts(part: Part, cost: Cost) -> list[Part]:
    """Known parts with room for `cost`: the same family first, and then the smallest first."""
    parts = (find_part(name) for name in _known())
    roomy = (p for p in parts if p.lut > max(cost.lut, part.lut - 1) and p.name != part.name)
    kbit = cost.bram * part.family.block_kbit
    enough = [p for p in roomy if p.bram * p.family.block_kbit >= 0.8 * kbit]
    return sorted(enough, key=lambda p: (p.family is not part.family, p.lut, p.name))

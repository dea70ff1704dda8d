"""`tools`: lists the external programs and the devices that are found."""

from contextlib import suppress

from pydantic import BaseModel

from hwexport.bundle.results import Result
from hwexport.errors import ToolError
from hwexport.targets.base import DeviceEntry
from hwexport.targets.table import TARGETS
from hwexport.tools import locate


class ToolEntry(BaseModel):
    path: str
    version: str


class ToolListing(Result):
    tools: dict[str, ToolEntry | None]
    devices: list[DeviceEntry]


def list_tools() -> ToolListing:
    """An optional program is listed only if it is there."""
    needed = (name for name, program in locate.PROGRAMS.items() if not program.optional)
    tools: dict[str, ToolEntry | None] = dict.fromkeys(needed)
    for name in locate.PROGRAMS:
        with suppress(ToolError):
            path, version = locate.find(name, may_install=False)
            tools[name] = ToolEntry(path=path, version=version)
    devices = [device for target in TARGETS.values() for device in target.devices()]
    return ToolListing(tools=tools, devices=devices)

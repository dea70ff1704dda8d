"""Writes a design as Verilog that is the same on every machine."""

import os
import re
from collections.abc import Sequence
from importlib import resources
from unittest import mock

from amaranth.back import verilog

from hwexport.errors import InputError
from hwexport.progress import working
from hwexport.targets.hdl.network import Network
from hwexport.targets.hdl.ports import StreamPort
from hwexport.targets.hdl.top import Top

FOLDER = "rtl"

# Amaranth's widths are right by construction, but it leaves their extension to the language.
_WAIVED = "WIDTH", "CASEINCOMPLETE", "UNSIGNED", "CMPCONST", "UNOPTFLAT"


def is_module_name(name: str) -> bool:
    keywords = (resources.files(__package__) / "keywords.txt").read_text().split()
    return bool(re.fullmatch(r"[A-Za-z](_?[A-Za-z0-9]){0,63}", name)) and name not in keywords


def check_top(name: str) -> None:
    if not is_module_name(name):
        raise InputError(
            f"--top {name!r} cannot name a Verilog module. Start with a letter, go on with "
            "letters, digits and single underscores, and avoid keywords."
        )


def write_verilog(
    network: Network, name: str, inputs: Sequence[StreamPort], outputs: Sequence[StreamPort]
) -> dict[str, bytes]:
    """The files by their paths in the export folder."""
    with working("Writing Verilog"), mock.patch.dict(os.environ, AMARANTH_USE_YOSYS="builtin"):
        top = Top(network, name, inputs, outputs)
        text = verilog.convert(
            top, name=name, ports=top.ports, emit_src=False, strip_internal_attrs=True
        )
    text = re.sub(rf"\\{name}\.(\w+) ", rf"{name}_\1", text)
    off, on = (
        "".join(f"/* verilator lint_{x} {rule} */\n" for rule in _WAIVED) for x in ("off", "on")
    )
    memories = (resources.files(__package__) / "memories.v").read_text().replace("TOP_", f"{name}_")
    files = {f"{name}.v": (off + text + on).encode(), **top.files}
    if re.search(rf"\b{name}_r[ao]m #", text):
        used = [m for m in memories.split("\n\n")[1:] if m.split()[1] + " #" in text]
        files[f"{name}_memories.v"] = (
            "\n\n".join([memories.split("\n\n")[0], *used]).encode() + b"\n"
        )
    return {f"{FOLDER}/{file}": data for file, data in files.items()}

"""C and Python helpers that turn tensors into the bytes of the streams, and back.

With `--port-bits`, a sample has no padding inside, so the helpers treat it as one long beat.
"""

import math
from pprint import pformat
from typing import Any

from hwexport.ir.bounds import Bounds
from hwexport.targets.hdl.integration.core import CorePort, ExportedCore, filled
from hwexport.targets.hdl.integration.memory import memory_host_files


def _description(end: CorePort) -> dict[str, Any]:
    port = end.port
    stream = end.stream
    return {
        "shape": tuple(port.shape),
        "layout": tuple(port.axes),
        "scale": port.scale,
        "zero_point": port.zero_point,
        "min": end.lo,
        "max": end.hi,
        "rounding": "single"
        if port.divides_in_float32(Bounds.of(end.lo, end.hi))
        else port.rounding,
        "beats": stream.size // stream.group,
        "lanes": stream.group,
        "element_bits": stream.element_bits,
    }


def _declaration(top: str, end: CorePort) -> str:
    port = end.port
    stream = end.stream
    name = f"{top}_{end.stream.prefix}"
    strides = [math.prod(port.shape[axis + 1 :]) for axis in port.axes] or [1]
    lengths = [port.shape[axis] for axis in port.axes] or [1]
    scales = port.scale if isinstance(port.scale, tuple) else ()
    listed = f"static const double scales_of_{name}[] = {{{', '.join(map(repr, scales))}}};"
    fields = {
        "beats": stream.size // stream.group,
        "lanes": stream.group,
        "element_bits": stream.element_bits,
        "min": f"{end.lo}LL",
        "max": f"{end.hi}LL",
        "scale": "NAN" if isinstance(port.scale, tuple) else repr(float(port.scale)),
        "zero_point": repr(float(port.zero_point)),
        "rounding": f"{top}_{_description(end)['rounding']}",
        "rank": len(lengths),
        "lengths": f"lengths_of_{name}",
        "strides": f"strides_of_{name}",
        "scale_count": len(scales),
        "scales": f"scales_of_{name}" if scales else "NULL",
    }
    return "\n".join(
        [
            f"/* {end.name}, of shape {list(port.shape)}. */",
            f"#define {name}_ELEMENTS {stream.size}",
            f"#define {name}_BYTES {stream.sample_bytes}",
            f"static const size_t lengths_of_{name}[] = {{{', '.join(map(str, lengths))}}};",
            f"static const size_t strides_of_{name}[] = {{{', '.join(map(str, strides))}}};",
            *([listed] if scales else []),
            f"static const {top}_port {name} = {{",
            *(f"    {value}, /* {field} */" for field, value in fields.items()),
            "};\n",
        ]
    )


def host_files(core: ExportedCore) -> dict[str, str]:
    top = core.top
    ends = core.ends
    tables = {
        side: pformat(
            {
                end.port.name: _description(end)
                for end in ends
                if end.is_input == (side == "inputs")
            },
            sort_dicts=False,
        )
        for side in ("inputs", "outputs")
    }
    ports = "\n".join(_declaration(top, end) for end in ends)
    return {
        f"host/{top}_streams.h": filled("streams.h", top=top, ports=ports),
        f"host/{top}_streams.py": filled("streams.py.in", top=top, **tables),
        **memory_host_files(core),
    }

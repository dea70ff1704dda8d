"""The kernel that tests whether a device's doubles are exact. The C host has the only copy."""

import re
from functools import cache
from importlib import resources

import numpy as np

RESULT_BYTES = 256
"""It writes a word for each invocation, which is nonzero if that one's sum was exact."""


@cache
def kernel() -> bytes:
    source = (resources.files("hwexport.targets.spirv") / "host" / "doubles.inc").read_text("utf-8")
    numbers = re.findall(r"(\w+),", re.sub(r"(?s)/\*.*?\*/", "", source))
    return np.array([int(number, 0) for number in numbers], "<u4").tobytes()

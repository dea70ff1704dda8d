"""Reads arrays from a ZIP archive, as `.npz` and `.hwx` files hold them."""

import lzma
import math
import tokenize
import zipfile
import zlib

from numpy.lib import format as npy

from hwexport.ir.graph import Array

DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    tokenize.TokenError,
    ArithmeticError,
    EOFError,
    LookupError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
)
"""The exceptions that `zipfile` and NumPy raise for a damaged file."""


def read_member(archive: zipfile.ZipFile, name: str) -> Array:
    """Read an `.npy` member. Its size is checked first, as NumPy allocates what a header claims."""
    with archive.open(name) as member:
        is_version_1 = npy.read_magic(member) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, _, dtype = read_header(member)
        if math.prod(shape) * dtype.itemsize > archive.getinfo(name).file_size:
            raise ValueError(f"{name} is shorter than its shape says")
        member.seek(0)
        return npy.read_array(member, allow_pickle=False)

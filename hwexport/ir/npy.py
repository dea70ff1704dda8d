"""Arrays in a ZIP archive, as `.npz` and `.hwx` files hold them."""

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
"""What `zipfile` and NumPy raise for a damaged file."""


def read_member(archive: zipfile.ZipFile, name: str) -> Array:
    """NumPy would allocate whatever the header claims."""
    with archive.open(name) as member:
        first = npy.read_magic(member) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(
            member
        )
        if math.prod(shape) * dtype.itemsize > archive.getinfo(name).file_size:
            raise ValueError(f"{name} is shorter than its shape says")
        member.seek(0)
        return npy.read_array(member, allow_pickle=False)

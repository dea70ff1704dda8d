"""Compile ONNX models to bit-exact SPIR-V and WGSL kernels and Verilog pipelines.

The names below are the whole public API. Every module in the package is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hwexport.errors import Error, InputError, TargetError, ToolError

if TYPE_CHECKING:
    from hwexport.api import (
        Session,
        bench,
        bitstream,
        c,
        inspect,
        ladder,
        load,
        quantize,
        run,
        spirv,
        synth,
        train,
        tune,
        verify,
        verilog,
        webgpu,
        weights,
    )

__all__ = [
    "Error",
    "InputError",
    "Session",
    "TargetError",
    "ToolError",
    "bench",
    "bitstream",
    "c",
    "inspect",
    "ladder",
    "load",
    "quantize",
    "run",
    "spirv",
    "synth",
    "train",
    "tune",
    "verify",
    "verilog",
    "webgpu",
    "weights",
]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    """Load NumPy and the compiler only when they are wanted."""
    if name in __all__:
        return getattr(import_module("hwexport.api"), name)
    raise AttributeError(f"module 'hwexport' has no attribute {name!r}")

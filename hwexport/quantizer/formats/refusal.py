"""Reports numbers that no integer format can hold in the same way as an unsupported node."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hwexport.errors import Problem, Refusal
from hwexport.ir.bounds import IRError, RangeError


def refusal(error: IRError, names: Sequence[str]) -> Refusal:
    """`names` are the ONNX names of the node or input at which the error arose."""
    cause = str(error)
    if isinstance(error, RangeError):
        cause += "; give a wide integer input's true width with --input-format, or try fewer --bits"
    return Refusal([Problem(names[0] if names else "", "arithmetic", cause)], [])


@contextmanager
def refusing(names: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except IRError as error:
        raise refusal(error, names) from error

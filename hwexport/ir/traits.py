"""Properties that an operator declares, so that passes need not list operator classes."""

from enum import Enum, auto


class Trait(Enum):
    POINTWISE = auto()
    """Each element of the result depends only on the same position of the operands."""
    MOVEMENT = auto()
    """Each element of the result is a copy of an element of an operand."""
    REDUCTION = auto()
    """Each element of the result combines many elements of the operands."""
    MONOTONE = auto()
    """It is pointwise and never falls as an operand rises, so its range follows from the ends."""
    LOOP = auto()
    """It runs a nested graph several times."""

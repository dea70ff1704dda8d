"""Properties that an operator declares, so that passes need not list operator classes."""

from enum import Enum, auto


class Trait(Enum):
    POINTWISE = auto()
    """Each element of the result depends only on that position of the broadcast operands."""
    MOVEMENT = auto()
    """Each element of the result is a copy of an element of an operand."""
    REDUCTION = auto()
    """Each element of the result combines many elements of the operands."""
    MONOTONE = auto()
    """The operator is pointwise and non-decreasing, so it maps the ends of a range to its ends."""
    LOOP = auto()
    """The operator runs the graph in its attribute `body` several times."""

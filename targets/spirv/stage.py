"""What every kind of kernel looks like from outside."""

from abc import ABC, abstractmethod

from hwexport.targets.spirv.elements import Elements
from hwexport.targets.spirv.fusion import Step
from hwexport.targets.spirv.index import Index


class Stage(ABC):
    """The work of one step, as workgroups that do not depend on each other."""

    step: Step
    groups: int
    cost: float
    """Of one workgroup, in the profile's units."""
    uses_shared_memory = False

    @abstractmethod
    def emit(self, code: Elements, group: Index) -> None:
        """Write the code of one workgroup."""

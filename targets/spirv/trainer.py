"""Trains a SPIR-V export on a Vulkan device. The variables stay on the device between steps."""

from collections.abc import Mapping, Sequence

import numpy as np

from hwexport.bundle.checkpoint import parse_checkpoint
from hwexport.ir.graph import Array
from hwexport.targets.spirv.plan import VARIABLES_FILE, PhasePlan
from hwexport.targets.spirv.stored import SpirvExport
from hwexport.targets.spirv.vulkan.runtime import PreparedRun, Runtime
from hwexport.targets.training.trainer import Trainer, sample_by_sample


class VulkanTrainer(Trainer):
    def __init__(self, export: SpirvExport, runtime: Runtime) -> None:
        plan = runtime.plan.training
        model = export.model
        assert plan and model.training
        self._variables = model.training.variables
        regions = [x.region for x in plan.variables]

        def prepared(phase: PhasePlan) -> PreparedRun:
            inputs, outputs = ([x.region for x in side] for side in (phase.inputs, phase.outputs))
            return runtime.prepare(export.read, phase.dispatches, inputs, outputs, phase.copies)

        self._step = prepared(plan.step)
        self._update = prepared(plan.update)
        self._upload = runtime.prepare(export.read, (), regions, ())
        self._download = runtime.prepare(export.read, (), (), regions)
        initial = export.read(VARIABLES_FILE)
        self.restore(parse_checkpoint(model, initial, export.path / VARIABLES_FILE))

    def accumulate(self, inputs: Sequence[Array]) -> tuple[Array, int]:
        return sample_by_sample(self._step, inputs)

    def update(self, rate: int) -> int:
        (saturated,) = self._update([np.array([rate])])
        return int(saturated.item())

    def variables(self) -> dict[str, Array]:
        return {
            x.name: codes.astype(np.int64).reshape(x.codes.shape)
            for x, codes in zip(self._variables, self._download(()))
        }

    def restore(self, codes: Mapping[str, Array]) -> None:
        self._upload([codes[x.name] for x in self._variables])

"""Runs an export's kernels on a Vulkan device, with the validators if it is for `verify`."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext

import numpy as np

from hwexport.bundle.results import Measurements
from hwexport.errors import TargetError, ToolError
from hwexport.ir.graph import Array
from hwexport.progress import working
from hwexport.targets.base import Observation
from hwexport.targets.batches import BatchRunner
from hwexport.targets.spirv.stored import SpirvExport, read_plan
from hwexport.targets.spirv.trainer import VulkanTrainer
from hwexport.targets.spirv.vulkan.devices import choose_device
from hwexport.targets.spirv.vulkan.instance import can_validate, validation_messages
from hwexport.targets.spirv.vulkan.runtime import Runtime
from hwexport.tools import locate


def _run_spirv_val(export: SpirvExport, names: Iterable[str]) -> None:
    environment = read_plan(export).environment
    kernels = [export.path / name for name in names if name.endswith(".spv")]
    with working("Validating the kernels", len(kernels)) as advance:
        for path in kernels:
            done = locate.run(["spirv-val", "--target-env", environment, path.resolve()])
            if done.returncode:
                raise TargetError(f"{path} is not valid SPIR-V:\n{locate.tail(done.stdout)}")
            advance(1)


class VulkanRunner(BatchRunner):
    runtime: Runtime

    def __init__(self, export: SpirvExport, device: str | None, validate: bool = False) -> None:
        _run_spirv_val(export, export.changed_files(".spv"))  # a broken module can crash a driver
        with working("Loading the kernels"):
            runtime = Runtime(export.read, read_plan(export), choose_device(device, validate))
        super().__init__(export.model, runtime, runtime.plan.batch)
        try:
            self.trainer = VulkanTrainer(export, runtime) if runtime.plan.training else None
        except BaseException:
            self.close()
            raise
        if runtime.device.kind != "cpu":  # a software driver gathers more slowly than NumPy
            self.converted_batch = self.batch

    def infer(self, samples: Mapping[str, Array]) -> dict[str, Array]:
        if self.converted_batch:
            return self.runtime.infer(self.model, samples)
        return super().infer(samples)

    def check_conversions(self, inputs: Sequence[Array]) -> None:
        """`run` takes codes and so skips the port kernels. This tries them on the first batch."""
        chosen = np.arange(self.converted_batch) % len(inputs[0])
        ports = zip(self.model.inputs, inputs)
        samples = {port.name: port.restore(port.decode(x[chosen])).copy() for port, x in ports}
        self.reset()
        expected = super().infer(samples)
        self.reset()
        for name, found in self.infer(samples).items():
            if not np.array_equal(found, expected[name]):
                raise TargetError(
                    f"On {self.runtime.device.name}, the kernels that convert the ports change the "
                    f"output {name!r}. Please report this. Integer codes (--raw) do without them."
                )


def run_validated(export: SpirvExport, inputs: Sequence[Array], device: str | None) -> Observation:
    """Uses spirv-val and the validation layer, where they are installed."""
    checks = []
    try:
        locate.find("spirv-val")
    except ToolError:
        pass  # the comparison with the reference stands without it
    else:
        _run_spirv_val(export, export.manifest.files)
        checks.append("spirv-val")
    validate = can_validate()
    with validation_messages() if validate else nullcontext(list[str]()) as messages:
        with VulkanRunner(export, device, validate) as runner:
            outputs = runner.run(inputs)
            if runner.converted_batch:
                runner.check_conversions(inputs)
    if messages:
        raise TargetError(f"The Vulkan validation layer objects to {export.path}:\n{messages[0]}")
    if validate:
        checks.append("validation layer")
    measurements = Measurements(device=runner.runtime.device.name, checks=checks)
    return Observation({"vulkan": outputs}, measurements)

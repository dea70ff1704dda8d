"""Runs an export's kernels on a Vulkan device, with the validators if it is for `verify`."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext

import numpy as np

from hwexport.bundle.results import Measurements
from hwexport.errors import TargetError, ToolError
from hwexport.ir.codecs import ModelCodec
from hwexport.ir.graph import Array
from hwexport.progress import working
from hwexport.targets.base import Observation, Runner
from hwexport.targets.spirv.stored import SpirvExport, read_plan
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


class VulkanRunner(Runner):
    takes_narrow_codes = True

    def __init__(self, export: SpirvExport, device: str | None, validate: bool = False) -> None:
        _run_spirv_val(export, export.changed_files(".spv"))  # a broken module can crash a driver
        self._codec = ModelCodec(export.model)
        with working("Loading the kernels"):
            self.runtime = Runtime(export.read, read_plan(export), choose_device(device, validate))

    def reset(self) -> None:
        self.runtime.reset()

    def close(self) -> None:
        self.runtime.close()

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """The last batch is filled up with copies of the last sample."""
        count = len(inputs[0])
        batch = self.runtime.plan.batch
        if count == batch:
            return [y.reshape(batch, -1) for y in self.runtime.run(inputs)]
        results = []
        with working("Running", count) as advance:
            for start in range(0, count, batch):
                chosen: slice | Array = slice(start, start + batch)
                if start + batch > count:
                    chosen = np.arange(start, start + batch).clip(max=count - 1)
                outputs = self.runtime.run([x[chosen] for x in inputs])
                results.append([y.reshape(batch, -1) for y in outputs])
                advance(batch)
        return [np.concatenate(column)[:count] for column in zip(*results)]

    def infer(self, samples: Mapping[str, Array]) -> dict[str, Array]:
        """Exactly one batch, from float arrays to float arrays. This is what `bench` times."""
        return self._codec.decode(self.run(self._codec.encode(samples)))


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
    if messages:
        raise TargetError(f"The Vulkan validation layer objects to {export.path}:\n{messages[0]}")
    if validate:
        checks.append("validation layer")
    measurements = Measurements(device=runner.runtime.device.name, checks=checks)
    return Observation({"vulkan": outputs}, measurements)

"""Counts what a GPU's compiler makes of a plan's kernels. The counts are static, and not times.

Call `compiled` in a process of `mesa.on_chip`. It reads VK_KHR_pipeline_executable_properties.
"""

import math
import re
from typing import NamedTuple

from hwexport.kernels.codegen.memory import ARGUMENT_BYTES
from hwexport.kernels.dispatches import MAX_BINDINGS
from hwexport.kernels.plans import FOLDER
from hwexport.targets.spirv.vulkan import features
from hwexport.targets.spirv.vulkan.instance import binding, instance
from hwexport.targets.spirv.vulkan.pipelines import shader_stage

FEW_WORKGROUPS = 40
_DOT = re.compile("dot4|dp4|dp2|wmma|imma")
_PRODUCT = re.compile("mul|mad")
_WIDE_LOAD = re.compile(r"load_(dwordx4|b128)|ld\.global.*b128|isam\.v|ldib.*\.4\.")
_IDLE = {"s_delay_alu", "s_waitcnt", "s_clause", "s_code_end", "s_nop", "nop"}
_SPILLS = "Spilled VGPRs", "Spills to memory", "STP Count", "Spills"
_CAPTURE = 0x40 | 0x80  # statistics and internal representations
_AMD = 0x1002
_NVIDIA = 0x10DE


class KernelCounts(NamedTuple):
    """`loop` has the opcodes of the innermost loop with the most products, or else all opcodes."""

    macs: int
    workgroups: int
    failed: bool
    spills: int
    loop: list[str]

    @property
    def dots(self):
        return sum(bool(_DOT.search(opcode)) for opcode in self.loop)

    @property
    def wide_loads(self):
        return sum(bool(_WIDE_LOAD.search(opcode)) for opcode in self.loop)


def summary(kernels):
    """The first three are weighted by MACs."""
    total = sum(x.macs for x in kernels) or 1
    return {
        "dot_share": sum(x.macs * x.dots / max(len(x.loop), 1) for x in kernels) / total,
        "without_dot": sum(x.macs for x in kernels if not x.dots) / total,
        "narrow": sum(x.macs for x in kernels if x.workgroups < FEW_WORKGROUPS) / total,
        "spilling": sum(bool(x.spills) for x in kernels),
        "failed": sum(x.failed for x in kernels),
    }


def _instruction(line, vendor):
    """The opcode on a line of a listing, and the label that it branches to. Either may be None."""
    if vendor == _NVIDIA:
        text, comment, _ = line.partition("//")
        text = re.sub(r"^.*?= |^@\S+", "", text) if comment else ""
        target = re.search(r"bra.* (L\d+)", text)
    elif vendor == _AMD:
        text = line if re.match("s_|v_|ds_|buffer_|global_|scratch_", line) else ""
        target = re.search(r"branch\S* (BB\d+)", text)
    else:
        text = re.sub(r"^(\(\w+\)\s*)+", "", line)
        text = text if re.match("[a-z]", text) else ""
        target = re.search(r"#(l\d+)", text)
    return next(iter(text.split()), None), target and target[1]


def _hottest_loop(listing, vendor):
    opcodes = []
    labels = {}
    loops = []
    for line in map(str.strip, listing.splitlines()):
        if label := re.match(r"(BB\d+|l\d+):", line) or re.match(r"block.* (L\d+) ", line):
            labels[label[1]] = len(opcodes)
            continue
        opcode, target = _instruction(line, vendor)
        if opcode and opcode not in _IDLE:
            opcodes.append(opcode)
            if target in labels:
                loops.append(range(labels[target], len(opcodes)))

    def count(kind, loop):
        return sum(bool(kind.search(opcodes[i])) for i in loop)

    def has_inner(outer):
        inside = (x for x in loops if x != outer and x.start in outer and x.stop <= outer.stop)
        return any(count(_DOT, x) for x in inside)

    innermost = [loop for loop in loops if not has_inner(loop)] or [range(len(opcodes))]
    hottest = max(innermost, key=lambda loop: (count(_DOT, loop), count(_PRODUCT, loop)))
    return [opcodes[i] for i in hottest]


class _Compiler:
    """A logical device that reports on its pipelines. It lasts as long as the process."""

    def __init__(self, device, needs):
        self.vk = vk = binding()
        self.device = device
        fields = features.request(vk, needs, device.extensions)
        fields["ppEnabledExtensionNames"].append("VK_KHR_pipeline_executable_properties")
        fields["pNext"] = vk.VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR(
            pNext=fields["pNext"], pipelineExecutableInfo=True
        )
        queue = vk.VkDeviceQueueCreateInfo(
            queueFamilyIndex=device.queue_family, pQueuePriorities=[1.0]
        )
        info = vk.VkDeviceCreateInfo(pQueueCreateInfos=[queue], **fields)
        self.handle = vk.vkCreateDevice(device.handle, info, None)
        stage = vk.VK_SHADER_STAGE_COMPUTE_BIT
        kind = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
        slots = [vk.VkDescriptorSetLayoutBinding(i, kind, 1, stage) for i in range(MAX_BINDINGS)]
        self.layout = self.create(
            "PipelineLayout",
            pSetLayouts=[self.create("DescriptorSetLayout", pBindings=slots)],
            pPushConstantRanges=[vk.VkPushConstantRange(stage, 0, ARGUMENT_BYTES)],
        )

    def create(self, kind, **fields):
        info = getattr(self.vk, f"Vk{kind}CreateInfo")(**fields)
        return getattr(self.vk, f"vkCreate{kind}")(self.handle, info, None)

    def _query(self, pipeline, kind):
        """The structures of this kind, and a function that fills them in again."""
        vk = self.vk
        name = f"vkGetPipelineExecutable{kind}sKHR"
        address = vk.lib.vkGetInstanceProcAddr(instance(False), name.encode())
        query = vk.ffi.cast(f"PFN_{name}", address)
        info = vk.VkPipelineExecutableInfoKHR(pipeline=pipeline)
        count = vk.ffi.new("uint32_t *")

        def fill(found):
            query(self.handle, vk.ffi.addressof(info), count, found)

        fill(vk.ffi.NULL)
        structure = f"VkPipelineExecutable{kind}KHR"
        found = vk.ffi.new(f"{structure}[]", [getattr(vk, structure)()] * count[0])
        fill(found)
        return found, fill

    def report(self, code, subgroup):
        """Whether it failed, its spills, and its hottest loop."""
        vk = self.vk
        stage = shader_stage(self, code, subgroup)
        info = vk.VkComputePipelineCreateInfo(flags=_CAPTURE, stage=stage, layout=self.layout)
        try:
            (pipeline,) = vk.vkCreateComputePipelines(self.handle, None, 1, [info], None)
        except vk.VkError:
            return True, 0, []
        statistics, _ = self._query(pipeline, "Statistic")
        spills = sum(x.value.u64 for x in statistics if vk.ffi.string(x.name).decode() in _SPILLS)
        texts, fill = self._query(pipeline, "InternalRepresentation")
        buffers = [vk.ffi.new("char[]", text.dataSize + 1) for text in texts]
        for text, buffer in zip(texts, buffers):
            text.pData = buffer
        fill(texts)
        listing = vk.ffi.string(buffers[-1]).decode() if buffers else ""  # the last is machine code
        return False, spills, _hottest_loop(listing, self.device.vendor)


def compiled(plan, files, device):
    """The counts for each dispatch of the plan."""
    compiler = _Compiler(device, plan.needs)
    kernels = {d.file: d.subgroup_size for d in plan.dispatches}
    reports = {x: compiler.report(files[f"{FOLDER}/{x}"], size) for x, size in kernels.items()}
    return [KernelCounts(d.macs, math.prod(d.groups), *reports[d.file]) for d in plan.dispatches]

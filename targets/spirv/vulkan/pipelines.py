"""Compiles a plan's kernels, through a pipeline cache in the user's cache folder."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from hwexport.errors import InputError
from hwexport.io.swap import write_file
from hwexport.targets.spirv.vulkan.context import DeviceContext
from hwexport.targets.spirv.vulkan.features import has_one_subgroup_size
from hwexport.tools.locate import cache_folder

_FULL_SUBGROUPS = 0x2
_DISPATCH_BASE = 0x10
"""Lets the runtime dispatch a kernel's grid in slices."""
_KEPT = 64
_DIGEST = 32


def create_pipelines(
    context: DeviceContext, layout: Any, kernels: list[tuple[bytes, int | None]], cached: bool
) -> list[Any]:
    """A pipeline for each kernel, which is its code and the subgroup size that it needs.

    Equal kernels get the same pipeline.
    """
    vk = context.vk
    key = hashlib.sha256(b"".join(code for code, _ in kernels)).hexdigest()
    path = cache_folder() / "pipelines" / f"{context.device.cache_id}-{key[:32]}"
    stored = _read(path) if cached else b""
    data = vk.ffi.from_buffer(stored) if stored else None
    cache = context.create("PipelineCache", initialDataSize=len(stored), pInitialData=data)
    distinct = list(dict.fromkeys(kernels))
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # a driver compiles in the calling thread
        compiled = pool.map(lambda x: _pipeline(context, layout, cache, *x), distinct)
        pipelines = dict(zip(distinct, compiled))
    if cached and not stored:
        size = vk.ffi.new("size_t *")
        vk.lib.vkGetPipelineCacheData(context.handle, cache, size, vk.ffi.NULL)
        data = vk.ffi.new("char[]", size[0])
        if not vk.lib.vkGetPipelineCacheData(context.handle, cache, size, data):
            _write(path, bytes(vk.ffi.buffer(data, size[0])))
    return [pipelines[kernel] for kernel in kernels]


def shader_stage(context: DeviceContext, code: bytes, subgroup: int | None) -> Any:
    vk = context.vk
    fields = dict[str, Any]()
    if subgroup:
        fields["flags"] = _FULL_SUBGROUPS
    if subgroup and not has_one_subgroup_size(vk, context.device.handle):
        size = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=subgroup)
        fields["pNext"] = size
    module = context.create("ShaderModule", codeSize=len(code), pCode=code)
    return vk.VkPipelineShaderStageCreateInfo(
        stage=vk.VK_SHADER_STAGE_COMPUTE_BIT, module=module, pName="main", **fields
    )


def _pipeline(
    context: DeviceContext, layout: Any, cache: Any, code: bytes, subgroup: int | None
) -> Any:
    vk = context.vk
    stage = shader_stage(context, code, subgroup)
    info = vk.VkComputePipelineCreateInfo(flags=_DISPATCH_BASE, stage=stage, layout=layout)
    return context.own(
        "Pipeline", vk.vkCreateComputePipelines(context.handle, cache, 1, [info], None)[0]
    )


def _read(path: Path) -> bytes:
    """Drivers trust a cache's contents, so a damaged one must not reach them."""
    with suppress(OSError):
        content = path.read_bytes()
        if hashlib.sha256(content[_DIGEST:]).digest() == content[:_DIGEST]:
            path.touch()
            return content[_DIGEST:]
    return b""


def _write(path: Path, data: bytes) -> None:
    """Only the most recently used caches are kept. A failure to write one is ignored."""
    with suppress(OSError, InputError):
        write_file(path, hashlib.sha256(data).digest() + data)
        files = sorted(path.parent.glob("[0-9a-f]*"), key=lambda file: -file.stat().st_mtime)
        for old in files[_KEPT:]:
            old.unlink()

"""Lets layers of one shape share their code, so that a driver compiles it once.

Launches share a kernel, which reads its parameters from a binding that differs between them. Within
a chain, a run of stages that repeats becomes a loop.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from hwexport.kernels.codegen.builder import KernelBuilder
from hwexport.kernels.codegen.index import Index, repeat
from hwexport.kernels.codegen.ir import Kernel, Statement
from hwexport.kernels.codegen.memory import BINDING_ALIGNMENT, BoundMemory, MemoryAccess, Span
from hwexport.kernels.codegen.templates import (
    Template,
    declarations,
    parameterized,
    parameters,
    template,
)
from hwexport.kernels.storage import ConstantPool

_MAX_PARAMETERS = 48
"""Each is loaded by every workgroup, and takes the place of a constant."""
_MAX_PERIOD = 4


def shared_kernels(
    kernels: Sequence[Kernel], pool: ConstantPool
) -> Iterator[tuple[Kernel, dict[int, Span]]]:
    """Each kernel that stands for several, with the binding for each of their indices.

    The kernels must have no bindings of their own.
    """
    templates = [template(kernel.body, declarations(kernel.body)) for kernel in kernels]
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for index, kernel in enumerate(kernels):
        alike[templates[index].shape, kernel.argument_bytes].append(index)
    for indices in alike.values():
        copies = [templates[index] for index in indices]
        table = np.array(parameters(copies), "<u4").T
        count = table.shape[-1]
        if not 0 < count <= _MAX_PARAMETERS:
            continue
        first = kernels[indices[0]]
        builder = KernelBuilder(first.workgroup_size, after=first)
        memory = BoundMemory(builder, [Span("weights", 0, count)], coherent=False)
        values = [memory.load("weights", Index(builder, offset=i)) for i in range(count)]
        builder.extend(parameterized(first.body, declarations(first.body), copies, values))
        rows = np.pad(table, ((0, 0), (0, -count % BINDING_ALIGNMENT)))
        starts = itertools.count(pool.add(rows, BINDING_ALIGNMENT), rows.shape[1])
        spans = {index: Span("weights", at, at + count) for index, at in zip(indices, starts)}
        yield replace(first, body=builder.finish(first.argument_bytes).body), spans


def extend_rolled(
    memory: MemoryAccess, pool: ConstantPool, parts: Sequence[Sequence[Statement]]
) -> None:
    """Append parts that the builder has captured. Those that repeat become a loop."""
    builder = memory.builder
    declared = declarations(builder.declarations)
    templates = [template(part, declared) for part in parts]
    done = 0
    while done < len(parts):
        period, copies = _repeats(templates[done:])
        body = [statement for part in parts[done : done + period] for statement in part]
        if len(copies) > 1:
            table = np.array(parameters(copies), "<u4").T
            count = table.shape[-1]
            origin = pool.add(table)
            with repeat(builder, len(copies)) as copy:
                values = [memory.load("weights", copy * count + i, origin) for i in range(count)]
                builder.extend(parameterized(body, declared, copies, values))
        else:
            builder.extend(body)
        done += period * len(copies)


def _repeats(templates: Sequence[Template]) -> tuple[int, list[Template]]:
    """The period of the longest repetition at the start, and a template for each of its copies."""
    best = 1, [templates[0]]
    for period in range(1, _MAX_PERIOD + 1):
        runs = (templates[i : i + period] for i in range(0, len(templates), period))
        joined = [
            Template(tuple(x.shape for x in run), sum((x.constants for x in run), ()))
            for run in runs
        ]
        copies = list(next(itertools.groupby(joined, lambda x: x.shape))[1])
        saves_more = period * (len(copies) - 1) > best[0] * (len(best[1]) - 1)
        if saves_more and len(parameters(copies)) <= _MAX_PARAMETERS:
            best = period, copies
    return best

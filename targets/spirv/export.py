"""From an integer graph to kernels, weights and a plan."""

from collections.abc import Callable

from hwexport.errors import TargetError
from hwexport.ir.graph import Graph, Value
from hwexport.ir.names import identifier
from hwexport.ir.sums import macs
from hwexport.progress import working
from hwexport.targets.spirv.elements import Elements
from hwexport.targets.spirv.fusion import Step, partition, underlying
from hwexport.targets.spirv.kernels import WindowKernel, general_kernel, work_of
from hwexport.targets.spirv.plan import FOLDER, PLAN_FILE, WEIGHTS_FILE, Dispatch, Plan, Region
from hwexport.targets.spirv.profiles import Profile, Schedule, Work, choose_schedule
from hwexport.targets.spirv.storage import ConstantPool, Packing, allocate

_MAX_BYTES = 1 << 31


def _lifetimes(graph: Graph, steps: list[Step]) -> list[tuple[Value, int, int]]:
    """Ports keep their place throughout, so a host may write and read them at any time."""
    ports = dict.fromkeys(underlying(graph, x) for x in (*graph.inputs, *graph.outputs))
    last = {x: index for index, step in enumerate(steps) for x in step.reads}
    inner = [(s.result, i, last[s.result]) for i, s in enumerate(steps) if s.result not in ports]
    return [(x, 0, len(steps)) for x in ports] + inner


def export(
    graph: Graph, profile: Profile, choose: Callable[[Work, Profile], Schedule] = choose_schedule
) -> tuple[Plan, dict[str, bytes]]:
    """The plan, and the files by their paths in the export folder."""
    steps, pool, files, dispatches = partition(graph), ConstantPool(), {}, []
    offsets, words = allocate(_lifetimes(graph, steps))
    if 4 * words > _MAX_BYTES:
        raise TargetError("The activations need more than 2 GiB. Use a smaller input --shape.")
    with working("Writing kernels", len(steps)) as advance:
        for index, step in enumerate(steps):
            code = Elements(step, offsets, pool, profile)
            if node := step.window:
                work = work_of(node, node.inputs[0], step.result)
                launch = WindowKernel(code, graph, node, work, choose(work, profile)).emit()
            else:
                launch = general_kernel(code)
            name = f"{index:03}_{identifier((node or step.nodes[-1]).label)}.spv"
            files[f"{FOLDER}/{name}"] = code.module.assemble(launch.workgroup)
            layers = list(dict.fromkeys(name for n in step.nodes for name in n.origin))
            count = sum(map(macs, step.nodes))
            dispatches.append(Dispatch(file=name, groups=launch.groups, layers=layers, macs=count))
            advance(1)

    def region(x: Value) -> Region:
        return Region(offset_words=offsets[underlying(graph, x)], packing=Packing.of(x))

    files[WEIGHTS_FILE] = pool.tobytes()
    plan = Plan(
        profile=profile.name,
        device_addresses=profile.addresses,
        arena_bytes=4 * words,
        weights_bytes=len(files[WEIGHTS_FILE]),
        inputs=list(map(region, graph.inputs)),
        outputs=list(map(region, graph.outputs)),
        dispatches=dispatches,
    )
    files[PLAN_FILE] = plan.model_dump_json(indent=1).encode() + b"\n"
    return plan, files

"""Reads an export's dispatch plan back, and checks that it belongs to that export."""

from pydantic import ValidationError

from hwexport.bundle.folder import Export
from hwexport.errors import InputError
from hwexport.kernels.plans import FOLDER, PLAN_FILE
from hwexport.targets.spirv.figures import SpirvFigures
from hwexport.targets.spirv.plan import Plan

SpirvExport = Export[SpirvFigures]

_BINDING_ALIGNMENT = 256


def _suits(plan: Plan, export: SpirvExport) -> bool:
    graph = export.model.graph
    regions = plan.inputs + plan.outputs
    sizes = [region.packing.rows * region.packing.channels for region in regions]
    bindings = [binding for dispatch in plan.all_dispatches for binding in plan.bindings(dispatch)]
    return (
        sizes == [plan.batch * x.size for x in (*graph.inputs, *graph.outputs)]
        and (plan.states or []) == [state.initial for state in export.model.states]
        and bool(plan.training) == bool(export.model.training)
        and all(4 * (r.offset_words + r.packing.words) <= plan.arena_bytes for r in regions)
        and all(f"{FOLDER}/{d.file}" in export.manifest.files for d in plan.all_dispatches)
        and all(b.offset % _BINDING_ALIGNMENT == 0 for b in bindings)
        and all(b.offset + b.bytes <= plan.size(b.buffer) for b in bindings)
    )


def read_plan(export: SpirvExport) -> Plan:
    """Kernels do not check their accesses, so a changed plan must never reach a driver."""
    path = export.path / PLAN_FILE
    try:
        plan = Plan.model_validate_json(export.read(PLAN_FILE))
    except ValidationError:
        raise InputError(f"{path} is damaged. Export again.") from None
    if not (export.has_same_json(PLAN_FILE) and _suits(plan, export)):
        raise InputError(f"{path} does not belong to this export. Export again.")
    return plan

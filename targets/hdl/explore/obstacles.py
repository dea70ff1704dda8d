"""Explains, for error messages, why a requested design is too slow or too large."""

from collections import Counter

from hwexport.ir.cost import macs
from hwexport.ir.factors import ceil_div
from hwexport.targets.hdl.dataflow.network import Network
from hwexport.targets.hdl.dataflow.stages.feedback import Feedback
from hwexport.targets.hdl.explore.budget import USABLE
from hwexport.targets.hdl.explore.designer import Design
from hwexport.targets.hdl.explore.search import (
    MAX_BEAT_BITS,
    MAX_MULTIPLIERS,
    IntervalSearch,
    widest_stream,
)
from hwexport.wording import shortened

RESOURCE_NAMES = {
    "lut": "LUTs",
    "ff": "flip-flops",
    "dsp": "DSPs",
    "bram": "block RAMs",
    "huge": "UltraRAMs or SPRAMs",
}


def quoted(label: str) -> str:
    return repr(shortened(label))


def obstacle(search: IntervalSearch, interval: int) -> str | None:
    """Why no design meets `interval`, or None if one does."""
    request = search.request
    if search.by_row and interval < search.by_row[0].rows:
        x, node = search.by_row
        clock = f" at {request.mhz:g} MHz" if request.fps else ""
        return (
            f"{quoted(node.label)} has {x.rows:,} position(s), which take a cycle each{clock}, "
            f"since {search.tiles.why_not_wide(node)}"
        )
    if interval < search.widest_beats:
        source = search.graph.producers.get(search.bulkiest)
        name = quoted(source.label) if source else "an input"
        return f"{name} would need beats of more than {MAX_BEAT_BITS:,} bits"
    for node, cycles in search.serial.items():
        if interval < cycles:
            return (
                f"{quoted(node.label)} gathers from a row of more than {MAX_BEAT_BITS:,} bits, "
                f"which takes a cycle for each of {cycles:,} elements"
            )
    if interval < search.lower_bound(interval):
        return _too_many_multipliers(search, interval)
    if cause := _too_wide(search.sketch(search.uniform(interval))):
        return cause
    if (design := search.cheapest(interval)).interval > interval:
        stage = max(design.network.stages, key=lambda stage: stage.cycles)
        if design.interval > stage.cycles and design.network.states:
            return (
                f"the state takes {design.interval:,} cycles to go round its layers, and each "
                "sample has to wait for the one before"
            )
        if isinstance(stage, Feedback):
            return (
                f"{quoted(stage.label)} takes {stage.trip_count:,} steps of {stage.period:,} "
                "cycles, since each has to wait for the one before"
            )
        slow = design.network.nodes.get(stage)
        is_configured = slow and any(x.matches(slow) for x in request.overrides)
        blame = "with the config's choices, " if is_configured else ""
        return f"{blame}{quoted(stage.label)} takes {stage.cycles:,} cycles"
    return None if search.fits(design) else shortage(search, design)


def _too_wide(network: Network) -> str | None:
    name, bits = widest_stream(network)
    if bits <= MAX_BEAT_BITS:
        return None
    return f"{quoted(name)} would need beats of {bits:,} bits, and the limit is {MAX_BEAT_BITS:,}"


def _too_many_multipliers(search: IntervalSearch, interval: int) -> str:
    work = sorted(search.nodes, key=macs, reverse=True)
    needs = ", ".join(
        f"{quoted(n.label)} {ceil_div(macs(n), interval):,}" for n in work[:3] if macs(n)
    )
    limit = f"the limit of {MAX_MULTIPLIERS:,}"
    count = search.multipliers(search.uniform(interval))
    part = search.request.part
    if part and (count <= MAX_MULTIPLIERS or 4 * part.dsp + part.lut < 4 * MAX_MULTIPLIERS):
        limit = f"the {part.dsp:,} DSPs and {part.lut:,} LUTs of {part.name} can hold"
    return f"it would take {count:,} multipliers ({needs}), more than {limit}"


def dram_advice(search: IntervalSearch) -> str:
    """A sentence for a model that fits at no speed, with whatever else `--dram` would need."""
    request = search.request
    conditions = {
        "without --reloadable": search.source_graph.has_parameters,
        "without --state and --continuous": request.states,
        "without --interface plain": request.plain,
        "without --ii 1": request.interval == 1,
        "on a board that has DRAM": request.board and not request.dram,
    }
    needs = " and ".join(phrase for phrase, applies in conditions.items() if applies)
    if (request.dram and not needs) or not any(node.op.weight_count for node in search.nodes):
        return ""
    proviso = f", but only {needs}" if needs else ""
    return f" With --dram BYTES, the weights can live in external memory{proviso}."


def shortage(search: IntervalSearch, design: Design) -> str:
    """Names each resource that is exceeded, and the layers that use most of it."""
    if cause := _too_wide(design.network):
        return cause
    part = search.request.part
    notes = []
    short = search.budget.exceeded(design.cost)
    assert part
    for resource in short:
        users: Counter[str] = Counter()
        for stage in design.network.stages:
            users[stage.label] += round(getattr(search.budget.used(stage.cost), resource))
        most = ", ".join(f"{quoted(name)} {n:,}" for name, n in users.most_common(3) if n)
        has = f"{getattr(part, resource):,}"
        if resource in ("lut", "ff"):
            has += f", of which a design may use {USABLE:.0%}"
        notes.append(
            f"{users.total():,} {RESOURCE_NAMES[resource]} ({most}), and {part.name} has {has}"
        )
    request = search.request
    has_parameters = search.source_graph.has_parameters
    may_reload = not (request.states or request.plain or request.resync)
    if part.huge and {"lut", "bram"} & {*short} and may_reload and not has_parameters:
        notes.append(f"with --reloadable, weights can use its {part.huge} {RESOURCE_NAMES['huge']}")
    hard_blocks = ("dsp", "bram") if short[0] == "lut" else ()  # their overflow has gone into LUTs
    full = [r for r in hard_blocks if getattr(design.cost, r) > 0.9 * getattr(part, r) > 0]
    spent = " and ".join(
        f"{getattr(part, r):,} {RESOURCE_NAMES[r]}" for r in full if r not in short
    )
    return (f"with the part's {spent} used up, " if spent else "") + "it needs " + "; ".join(notes)

"""Overlaps two samples (software pipelining).

A network's last layers have most of its weights and wait for memory, while its first layers leave
the memory idle. So the next sample's first segment can run in the gaps of this sample's last ones.
"""

from collections.abc import Iterator
from itertools import accumulate

from hwexport.targets.hdl.dram.layers import Layer
from hwexport.targets.hdl.dram.placement import BandLayout, Overlap, Placer
from hwexport.targets.hdl.dram.tasks import Transfer

LEAST_GAIN = 0.05
"""Overlapping adds to the latency, so it must save at least this part of the cycles."""
_TRIED = 10
_KEPT = 3


def _overlaps(placer: Placer) -> Iterator[tuple[Overlap, float]]:
    """Each possible overlap, with the cycles of waiting that it could hide."""
    segmenter = placer.segmenter
    tasks = segmenter.tasks
    mappings = placer.engine.mappings
    lags = [
        placer.load_cycles[x] - mappings[x].cycles if isinstance(x, Layer) else 0 for x in tasks
    ]
    waits = list(accumulate(reversed(lags)))[::-1]
    worst = max(range(len(tasks)), key=waits.__getitem__)
    least = LEAST_GAIN * sum(x.cycles for x in mappings.values())
    for head in segmenter.candidates[0]:
        ports = [
            (n < head.end, not x.inputs) for n, x in enumerate(tasks) if isinstance(x, Transfer)
        ]
        # The tail starts once all that the head left for this sample has been read.
        tail = max(worst, head.end, *(segmenter.dies[x] + 1 for x in head.rings))
        if tail < len(tasks) and all(in_head == receives for in_head, receives in ports):
            rows = max(
                (mappings[x].group_rows for x in tasks[tail:] if isinstance(x, Layer)), default=0
            )
            work = sum(mappings[x].cycles for x in head.progress if isinstance(x, Layer))
            gain = min(work, waits[tail])
            if gain > least and placer.rows_of(head) + rows <= placer.weight_rows:
                yield Overlap(head, tail), gain


def overlapped_layouts(placer: Placer, words: int) -> Iterator[BandLayout]:
    """The few that promise most, each with a head of another length."""
    gains = dict(_overlaps(placer))
    for resident in placer.residents(words):
        needs = {x: placer.needs(x.head, resident) for x in gains}
        fitting = (x for x in gains if needs[x][0] < words * 3 / 4)
        losses = {x: needs[x][1] - gains[x] for x in fitting}
        ranked = sorted(losses, key=losses.__getitem__)
        ends: set[int] = set()
        for overlap in ranked[:_TRIED]:
            is_new = len(ends) < _KEPT and overlap.head.end not in ends
            if is_new and (layout := placer.layout(words, resident, overlap)):
                ends.add(overlap.head.end)
                yield layout

"""Makes small models take the paths of large ones in a design with `--dram`."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from hwexport.targets.hdl import port_planning
from hwexport.targets.hdl.dram import partition, sizing


@contextmanager
def cramped(room=None, rows=None, size=None):
    """The scratchpad has `room` times the least words that work, and the weight buffer `rows`.

    `size` is the engine's lanes and columns. With `--dram`, no model stays on chip.
    """
    words = sizing.Sizer._words

    def few_words(self, engine, blocks):
        least = self._segmenter.hungriest(engine)[1]
        return min(int(room * least), words(self, engine, blocks))

    with ExitStack() as stack:
        stack.enter_context(patch.object(port_planning, "_may_fit", lambda *_: False))
        if room:
            stack.enter_context(patch.object(sizing.Sizer, "_words", few_words))
            stack.enter_context(patch.object(partition, "_LARGE_SLICE", 8))
            stack.enter_context(patch.object(partition, "_LARGE_REDUCTION", 8))
        if rows:
            stack.enter_context(patch.object(sizing, "_MAX_WEIGHT_ROWS", rows))
        if size:
            stack.enter_context(patch.object(sizing, "_SIZES", [tuple(size)]))
        yield


def some_limits(r):
    lanes = r.choice([4, 4, 8])
    return {
        "room": r.choice([None, 1, 1.5, 3]),
        "rows": r.choice([None, 2, 16]),
        "size": [lanes, lanes // r.choice([1, 2])],
    }

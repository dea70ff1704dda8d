"""Every stream component is proved, and every proof fails once a fault is planted in it."""

import pytest

from hwexport.targets.hdl.boards.gateware import buffers, stuffing
from hwexport.targets.hdl.dataflow import resync, top
from hwexport.targets.hdl.dataflow.stage import Stage
from hwexport.targets.hdl.dataflow.stages import adapters, movement, ring
from hwexport.targets.hdl.rtl.datapath import Datapath
from hwexport.targets.hdl.rtl.logic import Logic
from tests.formal.bench import PROPERTIES
from tests.formal.components import COMPONENTS
from tests.support.planting import plant

FAULTS = {  # the property that must fail, and a function with its text before and after
    "fifo": ("order", ring.Ring._credits, "self._depth - 1", "self._depth"),
    "fifo of odd depth": ("order", ring.Ring._heads, "n - depth", "n - depth + 1"),
    "fifo with registered ready": ("order", Logic.ahead, "self._next[id(register)]", "register"),
    "skid buffer": ("delivery", Logic.skid_before, "source.valid | ~empty", "source.valid"),
    "register": ("stability", Datapath.connect, "valid | ~self.moves[level]", "valid"),
    "narrow": ("capacity", adapters.Narrow.describe, "dp.moves[0] & done", "done"),
    "narrow with a partial beat": ("order", adapters._Split.counter, "row_beat.last | ", ""),
    "widen": ("order", adapters.Widen.describe, "i.valid & done", "i.valid"),
    "widen with a partial beat": ("delivery", adapters._Split.counter, "row_beat.last | ", ""),
    "fork": ("order", top.Shell.fork, "source.valid & ~served", "source.valid"),
    "join": ("order", Stage.joined, ".all()", ".any()"),
    "join with registered ready": ("capacity", Stage.joined, "valid & dp.moves[0]", "dp.moves[0]"),
    "concatenation": ("capacity", movement.Interleave.describe, "0] & (selected == n)", "0]"),
    "resync on tlast": ("order", resync.FrameGuard._follow_tlast, "kept & ~padding", "kept"),
    "resync on tuser": (
        "progress",
        resync.FrameGuard._follow_tuser,
        "eq(stray | s",
        "eq(~stray & s",
    ),
    "byte stuffing": ("order", stuffing.Stuffer.elaborate, " | (byte == ESCAPE)", ""),
    "recovery at a flag": ("order", stuffing.Unstuffer.elaborate, "== FLAG)", "== FLAG + escaped)"),
    "commit fifo": ("order", buffers._ByteFifo._connect, "!= end", "!= self._tail"),
    "replay fifo": ("capacity", buffers._ByteFifo._connect, "^ oldest", "^ self._head"),
}


@pytest.mark.parametrize("name", COMPONENTS)
def test_it_is_proved_and_a_fault_is_found(name, tmp_path, monkeypatch):
    assert COMPONENTS[name]().prove(tmp_path)
    broken, *fault = FAULTS[name]
    plant(monkeypatch, *fault)
    assert not COMPONENTS[name]().prove(tmp_path, only=broken)


def test_each_property_finds_some_fault():
    assert {fault[0] for fault in FAULTS.values()} == PROPERTIES.keys()

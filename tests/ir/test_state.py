"""State that lasts from one sample to the next."""

from dataclasses import replace

import numpy as np
import pytest

import hwexport
from hwexport.ir import hwx
from hwexport.ir.bounds import Bounds, IRError
from hwexport.ir.graph import Builder, Value
from hwexport.ir.interpreter import evaluate, initial_states, run_in_order
from hwexport.ir.model import Model, Port, State
from hwexport.ir.ops.movement import Reshape
from hwexport.ir.ops.pointwise import Rescale
from hwexport.ir.verifier import verify
from hwexport.targets.base import ReferenceRunner

CODES = np.array([[1, 9], [2, 9], [3, 9], [4, 0]])
TOTALS = [[6, 14], [8, 20], [11, 20], [15, 20]]


def accumulator(limit=20, state_limit=20, initial=5, shape=(2,)):
    """Adds each sample to a total that saturates at `limit`, and returns the new total."""
    builder = Builder(integer=True)
    x = Value((2,), Bounds.of(0, 9).per_channel((2,)))
    before = Value((2,), Bounds.of(0, state_limit).per_channel((2,)))
    one = np.array(1)
    total = builder.add(Rescale((one, one), *map(np.array, (0, 0, 0, limit))), x, before)
    after = builder.add(Reshape(shape), total)
    inputs, outputs = ((Port(name, "int64", (2,), (0,)),) for name in "xy")
    graph = builder.finish([x, before], [total, after])
    return Model(graph, inputs, outputs, states=(State("total", initial),))


def test_a_state_lasts_between_samples():
    model = accumulator()
    verify(model, integer=True)
    (totals,), (state,) = run_in_order(model, [CODES], initial_states(model))
    assert totals.tolist() == TOTALS
    assert state.tolist() == TOTALS[-1:]
    assert evaluate(model, {"x": CODES})["y"].tolist() == TOTALS


def test_a_state_lasts_between_calls():
    model = accumulator()
    _, states = run_in_order(model, [CODES[:1]], initial_states(model))
    (totals,), _ = run_in_order(model, [CODES[1:]], states)
    assert totals.tolist() == TOTALS[1:]


def test_round_trip(tmp_path):
    path = tmp_path / "model.hwx"
    path.write_bytes(hwx.dumps(accumulator()))
    model = hwx.load(path)
    assert (model.format_version, model.states) == (3, (State("total", 5),))
    assert hwx.dumps(model) == path.read_bytes()
    assert run_in_order(model, [CODES], initial_states(model))[0][0].tolist() == TOTALS


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (accumulator(limit=21), "can leave the range"),
        (accumulator(initial=21), "can leave the range"),
        (accumulator(initial=-1), "can leave the range"),
        (accumulator(shape=(1, 2)), "changes its shape"),
        (accumulator(state_limit=[20, 30]), "one range of up to 32 bits for all its channels"),
        (accumulator(state_limit=2**32), "one range of up to 32 bits for all its channels"),
        (replace(accumulator(), states=()), "needs one port"),
    ],
)
def test_a_bad_state_is_refused(model, cause):
    with pytest.raises(IRError, match=cause):
        verify(model, integer=True)


def test_a_file_whose_state_can_leave_its_range_is_refused(tmp_path):
    path = tmp_path / "model.hwx"
    path.write_bytes(hwx.dumps(accumulator(limit=21)))
    with pytest.raises(IRError, match="state 'total' can leave the range"):
        hwx.load(path)


def test_the_reference_runs_a_stored_state_and_so_do_the_targets(tmp_path):
    path = tmp_path / "model.hwx"
    path.write_bytes(hwx.dumps(accumulator()))
    assert hwexport.run(path, CODES)["y"].tolist() == TOTALS
    for export in hwexport.spirv, hwexport.verilog:
        export(path, tmp_path / export.__name__)
        on = "icarus" if export is hwexport.verilog else None
        assert hwexport.run(tmp_path / export.__name__, CODES, on=on)["y"].tolist() == TOTALS


def test_a_runner_keeps_its_state_until_a_reset():
    with ReferenceRunner(accumulator()) as runner:
        runner.run([CODES[:1]])
        assert runner.run([CODES[1:]])[0].tolist() == TOTALS[1:]
        runner.reset()
        assert runner.run([CODES])[0].tolist() == TOTALS

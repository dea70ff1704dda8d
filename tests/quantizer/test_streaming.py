"""A model that takes a frame at a time, whose states a host feeds back."""

import hwexport
from tests.support.recurrent import layer
from tests.support.streaming import calibrated, drift


def test_a_streaming_lstm_does_not_drift(tmp_path):
    model = calibrated(tmp_path)
    for before, after in zip(model.inputs[1:], model.outputs[1:], strict=True):
        assert (before.scale, before.zero_point) == (after.scale, after.zero_point)
    levels, peak = drift(model)
    assert peak > 10
    assert levels.min() > 60  # the last frames as the first
    assert levels[2].min() > 68  # the errors of the gates' tables add up in the cell state


def test_a_state_takes_the_format_that_its_port_is_given(tmp_path):
    g, outputs = layer("GRU", states=True)
    report = hwexport.inspect(g.save(outputs, tmp_path), input_format={"h": "Q2.10"})
    assert report["inputs"][1]["scale"] == report["outputs"][1]["scale"] == 2**-10

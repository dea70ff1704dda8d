"""The update against SGD in float, its limits, and whole runs at the default rate."""

import numpy as np
import pytest

from hwexport.ir.interpreter import run
from hwexport.ir.stimuli import stimuli
from hwexport.ir.training import run_phase
from hwexport.quantizer.number_format import parse_format
from tests.support.builder import Net, oracle, sqnr
from tests.support.training import encoded, predicted, step_codes, trainable, trained


@pytest.fixture(scope="module")
def linear(tmp_path_factory):
    g = Net()
    y = g.op("MatMul", g.input(6), g.const(g.weights(6, 2), name="w"))
    model = trainable(g.save(y, tmp_path_factory.mktemp("linear")), g.draw(32))
    samples = g.draw(21)
    return model, samples, samples["x"] @ g.weights(6, 2)


@pytest.mark.parametrize(("batch", "rate"), [(1, 0.003), (3, 0.02), (7, 0.3), (21, 1e-4)])
def test_it_is_sgd_with_momentum_on_the_mean_gradient(linear, batch, rate):
    model, samples, labels = linear
    w = start = model.training.arrays()["w"]
    velocity = 0
    batches = zip(samples["x"].reshape(-1, batch, 6), labels.reshape(-1, batch, 2))
    for x, wanted in [*batches] * 2:
        velocity = 0.9 * velocity + x.T @ (x @ w - wanted) * 2 / wanted.size
        w = w - rate * velocity
    after, _, saturated = trained(model, samples, labels, batch, 2, rate)
    assert sqnr(w - start, after.training.arrays()["w"] - start) > 40
    assert not saturated


def stepped(model, samples, labels):
    variables = model.training.codes
    run_phase(model.training.step, [x[:1] for x in step_codes(model, samples, labels)], variables)
    return variables


@pytest.mark.parametrize("count", [2, 1000, 3001])
def test_a_batch_of_equal_samples_moves_as_one_does(linear, count):
    training = linear[0].training
    changes = []
    for n in 1, count:
        variables = stepped(*linear)
        variables |= {name: variables[name] * n for name in ("sum/w", "count")}
        assert run_phase(training.update, encoded(training.update, [[0.1]]), variables) == [0]
        changes.append(variables["master/w"] - training.codes["master/w"])
    assert sqnr(*changes) > 80


def test_an_empty_batch_changes_nothing(linear):
    update = linear[0].training.update
    variables = stepped(*linear)
    run_phase(update, encoded(update, [[0.1]]), variables)
    before = dict(variables)
    assert before["velocity/w"].any()
    run_phase(update, encoded(update, [[0.1]]), variables)
    np.testing.assert_equal(variables, before)


def test_a_rate_far_too_high_saturates_and_is_counted(linear):
    model, samples, labels = linear
    after, losses, saturated = trained(model, samples, labels, 1, 2, 1000 * model.training.rate)
    assert saturated > 100
    assert losses[-1] > 10
    master = next(x for x in after.training.variables if x.name == "master/w")
    assert np.abs(master.codes).max() == master.hi


def test_saturated_activations_are_counted(tmp_path):
    g = Net()
    hidden = g.relu(g.op("MatMul", g.input(4, low=0), np.eye(4) - np.eye(4, k=1) - np.eye(4, k=-3)))
    path = g.save(g.dense(hidden, 4, 3), tmp_path)
    calm = {"x": g.rng.uniform(0.99, 1, (16, 1, 4)).astype(np.float32)}
    model = trainable(path, calm, "MatMul_0", "cross-entropy", input_format={"x": "uint16*0.004"})
    step = model.training.step
    for x, expected in ([1, 1, 1, 1], 0), ([200, 0, 200, 0], 2):
        codes = step_codes(model, {"x": np.array([x], float)}, [0])
        assert run_phase(step, codes, model.training.codes)[1].item() == expected


def test_saturated_states_of_a_loop_are_counted(tmp_path):
    """The state sums the steps. Those of the calibration cancel, so its range is small."""
    g = Net()
    steps = g.op("Reshape", g.op("MatMul", g.input(64, 1), np.ones((1, 1))), g.ints(64, 1, 1))
    one = np.ones((1, 1, 1))
    _, y = g.op("RNN", steps, one, one, hidden_size=1, activations=["Relu"], results=2)
    calm = g.rng.uniform(0.99, 1, (16, 1, 64, 1)) * np.resize([1, -1], (64, 1))
    model = trainable(g.save(g.op("Tanh", y), tmp_path), {"x": calm.astype(np.float32)})
    counts = []
    for x in calm[:1], np.abs(calm[:1]):
        codes = step_codes(model, {"x": x}, np.zeros((1, 1, 1, 1)))
        counts.append(run_phase(model.training.step, codes, model.training.codes)[1].item())
    assert counts[0] == 0
    assert 32 < counts[1] < 64


def test_an_untrained_classifier_has_room_to_grow(tmp_path):
    def hidden_range(gain):
        g = Net()
        y = g.relu(g.op("MatMul", g.input(8), g.weights(8, 8) / 9))
        y = g.op("MatMul", y, g.weights(8, 3) * gain)
        model = trainable(g.save(y, tmp_path), g.draw(32), loss="cross-entropy")
        (layer,) = (x for x in model.error_report.layers if x.name.startswith("Relu"))
        return parse_format(layer.format).real(parse_format(layer.format).hi)

    assert hidden_range(0.05) >= 8 * hidden_range(50)


def test_a_small_loss_is_resolved(linear):
    model, samples, _ = linear
    labels = predicted(model, samples) + 0.01
    assert trained(model, samples, labels)[1] == pytest.approx(1e-4, rel=0.05)


def test_no_value_leaves_its_proved_range(linear):
    def within(x, array):
        assert ((x.bounds.lo <= array) & (array <= x.bounds.hi)).all()

    for phase in linear[0].training.phases.values():
        run(phase.model.graph, stimuli(phase.model, 16), within)


def blobs(g, count, size):
    labels = g.rng.randint(0, 3, (count, 1))
    centres = np.random.default_rng(0).normal(size=(3, size))
    return labels, centres[labels] + g.rng.normal(0, 0.7, (count, 1, size))


def zero_head(g):
    hidden = g.relu(g.dense(g.input(36), 36, 16))
    return g.op("Gemm", hidden, np.zeros((16, 3)), np.zeros(3)), lambda x: x


def raw_pixels(g):
    x = g.op("Reshape", g.input(36), g.ints(1, 1, 6, 6))
    y = g.relu(g.conv(x, 1, 4, w=g.weights(4, 1, 3, 3) / 200))
    return g.op("Softmax", g.dense(g.op("Flatten", y), 64, 3)), lambda x: 128 + 40 * x


@pytest.mark.parametrize("build", [zero_head, raw_pixels])
def test_the_default_rate_teaches_an_untrained_classifier(build, tmp_path):
    g = Net(build.__name__)
    y, scaled = build(g)
    labels, x = blobs(g, 160, 36)
    x = scaled(x).astype(np.float32)
    model = trainable(g.save(y, tmp_path), {"x": x[:32]}, loss="cross-entropy")
    after, losses, saturated = trained(model, {"x": x[:96]}, labels[:96], 4, 2)
    found = after.training.prediction.classes(predicted(after, {"x": x[96:]}))
    assert (found == labels[96:]).mean() > 0.9
    assert losses[-1] < 0.4
    assert not saturated


def test_a_range_for_the_labels_lets_a_model_grow_into_it(tmp_path):
    g = Net()
    path = g.save(g.dense(g.input(4), 4, 1), tmp_path)
    samples = g.draw(48)
    labels = 500 + 100 * samples["x"][..., :1]
    assert np.abs(oracle(path, samples)["t0"]).max() < 3
    model = trainable(path, samples, input_range={"labels": (300, 700)})
    after, _, saturated = trained(model, samples, labels, 2, 8)
    assert np.abs(predicted(after, samples) - labels).max() < 15
    assert not saturated

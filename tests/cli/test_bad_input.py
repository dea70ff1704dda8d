"""Bad input gets exit 2 and its cause, soon and in little memory, and nothing is written."""

import io
import os
import resource
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from hwexport import cli, compiler  # noqa: F401 (imported once, and not in each child)
from tests.support.builder import Net
from tests.support.processes import in_child

CPU_SECONDS = 10
MEMORY = 1 << 30
HUGE = 4096, 4096, 4096
STORED = Path(__file__).parents[1] / "version1"


def refusal(capfd, *arguments):
    def command():
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + MEMORY,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS,) * 2)
        sys.argv = ["hwexport", *map(str, arguments)]
        cli.main()

    before = set(Path().rglob("*"))
    status = in_child(command)()
    message = capfd.readouterr().err
    assert status == 2, message
    assert "Traceback" not in message
    assert set(Path().rglob("*")) == before
    return message


def model_of(build, opset=18):
    g = Net(opset=opset)
    return g.model(build(g, g.input(1, 2, 2)))


def dense():
    return model_of(lambda g, x: g.op("MatMul", x, g.weights(2, 2)))


def external(location, **more):
    model = dense()
    (weights,) = model.graph.initializer
    weights.ClearField("raw_data")
    weights.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **more}.items():
        weights.external_data.add(key=key, value=str(value))
    return model


def claiming(*dims):
    model = dense()
    model.graph.initializer[0].dims[:] = dims
    return model


def many_weights():
    model = dense()
    model.graph.initializer.extend(TensorProto(name=f"w{i}", dims=[1 << 28]) for i in range(5))
    return model


def sparse(g, x):
    values, places = (onnx.numpy_helper.from_array(a) for a in (np.ones(1, "f"), np.zeros(1, "q")))
    return g.op(
        "Add", x, g.op("Constant", sparse_value=helper.make_sparse_tensor(values, places, HUGE))
    )


def calls(depth, width, last="Relu"):
    """Each function calls the next `width` times."""

    def build(g, x):
        for level in range(depth):
            name, domain = (
                (f"f{level + 1}", "mine")
                if level + 1 < depth
                else (last, "mine" * (last != "Relu"))
            )
            body = [
                helper.make_node(name, [f"v{i}"], [f"v{i + 1}"], domain=domain)
                for i in range(width)
            ]
            g.functions.append(
                helper.make_function("mine", f"f{level}", ["v0"], [f"v{width}"], body, [])
            )
        return g.op("f0", x, domain="mine")

    return model_of(build)


def nested_graphs(depth):
    model = dense()
    graph = model.graph
    for _ in range(depth):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g
    graph.name = "innermost"
    return model


def zipped(**members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(f"{name}.npy", data)
    return buffer.getvalue()


LIMIT = "past the limit of 2^28 elements"
FAR = 1 << 34
MODELS = {
    "empty": (lambda: b"", "it is empty"),
    "cut short": (lambda: dense().SerializeToString()[:60], "cut short"),
    "pointer": (
        lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
        "git lfs pull",
    ),
    "archive": (lambda: zipped(x=b""), "ZIP archive"),
    "tflite": (lambda: b"\x1c\0\0\0TFL3\x14\0", "TensorFlow Lite"),
    "web page": (lambda: b"\n<!DOCTYPE html><html>", "web page"),
    "noise": (lambda: np.random.default_rng(0).bytes(999), "not an ONNX model"),
    "not UTF-8": (
        lambda: dense().SerializeToString().replace(b"MatMul_", b"Mat\xff\xfe__"),
        "UTF-8",
    ),
    "no external data": (lambda: external("absent.bin"), "absent.bin"),
    "data above": (lambda: external("../outside.bin"), "Files outside it"),
    "data elsewhere": (lambda: external(Path("outside.bin").resolve()), "Files outside it"),
    "data behind a link": (lambda: external("link.bin"), "Files outside it"),
    "data cut short": (lambda: external("inside.bin", length=1 << 40), "another file"),
    "cycle": (
        lambda: model_of(lambda g, x: g.op("Add", x, g.relu("y"), out="y")),
        "depends on itself",
    ),
    "NaN weights": (
        lambda: model_of(lambda g, x: g.op("MatMul", x, np.full((2, 2), np.nan))),
        "NaN",
    ),
    "NaN bias": (lambda: model_of(lambda g, x: g.conv(x, 1, 1, (1, 1), b=[np.nan])), "NaN"),
    "NaN limit": (lambda: model_of(lambda g, x: g.op("Max", x, np.nan)), "NaN"),
    "NaN in a table": (
        lambda: model_of(lambda g, x: g.op("Tanh", g.op("Mul", g.op("Tanh", x), np.nan))),
        "NaN",
    ),
    "NaN embedding": (
        lambda: model_of(lambda g, x: g.op("Gather", [1, np.nan], g.op("ArgMax", x, axis=3))),
        "NaN",
    ),
    "huge input": (lambda: model_of(lambda g, x: g.relu(g.input(*HUGE, name="v"))), LIMIT),
    "huge weight": (lambda: claiming(*HUGE), LIMIT),
    "short weight": (lambda: claiming(1 << 14, 1 << 14), "a weight cannot be read"),
    "many weights": (many_weights, "limit of 2^30"),
    "huge sparse": (lambda: model_of(sparse), LIMIT),
    "many axes": (
        lambda: model_of(lambda g, x: g.op("Unsqueeze", x, g.ints(*range(40)))),
        "axes is past",
    ),
    "recursion": (lambda: calls(2, 2, last="f0"), "calls itself"),
    "deep calls": (lambda: calls(2000, 1), "more than 64 deep"),
    "many calls": (lambda: calls(40, 2), "limit of 2^20 nodes"),
    "deep graphs": (lambda: nested_graphs(50), "nested over 30 graphs deep"),
}
GROWING = {
    "Expand": lambda g, x: g.op("Expand", x, g.ints(FAR, 1, 1, 1)),
    "Tile": lambda g, x: g.op("Tile", x, g.ints(1, FAR, 1, 1)),
    "Pad": lambda g, x: g.op("Pad", x, g.ints(0, 0, 0, 0, 0, 0, 0, FAR), mode="edge"),
    "Resize": lambda g, x: g.op("Resize", x, "", [1, 1, 1, FAR]),
    "Conv": lambda g, x: g.conv(x, 1, 1, (1, 1), pads=[FAR] * 4),
    "AveragePool": lambda g, x: g.pool("AveragePool", x, FAR, 1, [FAR // 2] * 4),
    "ConvTranspose": lambda g, x: g.op("ConvTranspose", x, [[[[1]]]], strides=[1, FAR]),
    "ConstantOfShape": lambda g, x: g.op("Add", x, g.op("ConstantOfShape", g.ints(*HUGE, 1, 1))),
    "Range": lambda g, x: g.op("Add", x, g.op("Range", 0, FAR, 1)),
    "broadcast": lambda g, x: g.op("Mul", x, g.op("Add", np.ones((1 << 17, 1)), np.ones(1 << 17))),
    "live broadcast": lambda g, x: g.op(
        "Add", g.op("Mul", x, np.ones((1 << 17, 1, 1))), np.ones((1 << 17, 1, 1, 1))
    ),
}
MODELS |= {f"huge {k}": (lambda build=v: model_of(build), LIMIT) for k, v in GROWING.items()}


@pytest.mark.parametrize("name", MODELS)
def test_model(name, here, capfd):
    (make, cause) = MODELS[name]
    path = Path("folder/model.onnx")
    path.parent.mkdir()
    for data in here / "outside.bin", path.with_name("inside.bin"):
        data.write_bytes(np.ones(4, np.float32).tobytes())
    path.with_name("link.bin").symlink_to(here / "outside.bin")
    path.write_bytes(made if isinstance(made := make(), bytes) else made.SerializeToString())
    for command in ["spirv", "--profile", "portable"], ["verilog"]:
        assert cause in refusal(capfd, *command, path)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("absent.onnx", "No such file"),
        (".", "directory"),
        (os.devnull, "a file of less than 2 GiB"),
    ],
)
def test_path_of_no_model(path, cause, here, capfd):
    assert cause in refusal(capfd, "quantize", path, "-o", "m.hwx")


def npy(array, shape=None):
    header = np.lib.format.header_data_from_array_1_0(array) | ({"shape": shape} if shape else {})
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), header)
    return buffer.getvalue() + array.tobytes()


ROW = np.load(STORED / "dense.npz")["x"][:1]
SAMPLES = {
    "absent.npz": (None, "No such file"),
    "empty.npz": (b"", "damaged"),
    "unnamed.npz": (zipped(arr_0=npy(ROW)), "needs arrays named ['x']"),
    "none.npy": (npy(ROW[:0]), "at least one sample"),
    "misshapen.npy": (npy(np.ones((2, 99))), "needs shape"),
    "infinite.npy": (npy(ROW + np.inf), "NaN or infinity"),
    "complex.npy": (npy(ROW + 1j), "real numbers"),
    "huge.npy": (npy(ROW, HUGE), "damaged"),
    "huge.npz": (zipped(x=npy(ROW, HUGE)), "damaged"),
    "model.csv": ((STORED / "dense.onnx").read_bytes(), "model.csv"),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_samples(name, here, capfd):
    content, cause = SAMPLES[name]
    if content is not None:
        Path(name).write_bytes(content)
    assert cause in refusal(capfd, "verilog", STORED / "dense.onnx", "--calib", name)
    assert cause in refusal(capfd, "run", STORED / "spirv", "--input", name, "-o", "y.npz")

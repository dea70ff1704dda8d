import numpy as np
import onnx
import pytest

import hwexport
from hwexport import InputError
from hwexport.config.options import ModelOptions
from hwexport.io.samples import load_samples, npz_bytes
from hwexport.ir.model import Port
from hwexport.targets.table import gather_options
from tests.support.builder import Net, quantized

X = Port("x", "float32", (1, 3), (0, 1))
IMAGE = Port("image", "float32", (1, 3, 4, 5), (0, 1, 2, 3))
ROWS = [[1.5, -2, 300], [4, 0.005, 6]]


def loaded(given, *ports, integers=None):
    return load_samples(given, ports or [X], integers or {})


@pytest.mark.parametrize(
    "content",
    [
        b"1.5,-2,300\n4,0.005,6",
        b"a,b,c\r\n1.5, -2, 3e2\r\n\r\n4,5E-3,6,\r\n,,\r\n",
        b'\xef\xbb\xbf"1.5","-2","300"\r4,.005,6\r',
        b"sep=;\nh\xf6he;b;c\n1,5;-2;300\n4;0,005;6\n",
        b"# from numpy.savetxt\n1.5 -2  300\n4 0.005 6\n",
        b"Run 7, second day\nExported,2024\n\na,b,c\nm,-,m/s2\n1.5,-2,300\n4,0.005,6\n",
        b"Messung 3;;;\n;;;\n;a;b;c\n;1,5;-2;300\n;4;0,005;6\n",
        b'"1,5",-2,,300\n4,"0,005",,6\n',
        b"Samples of run 2\n1,5 -2 300\n4 0,005 6\n",
        "1.5\t\N{MINUS SIGN}2\t300\n4\t0.005\t6\n".encode("utf-16"),
    ],
)
def test_csv_as_people_save_it(content, tmp_path):
    (tmp_path / "x.csv").write_bytes(content)
    assert loaded(tmp_path / "x.csv").arrays["x"][:, 0].tolist() == ROWS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("1,2,3\n4,5\n", "line 2: input 'x' takes 3 values a row, and there are 2"),
        ("0,1,2,3\n1,4,5,6\n", "no label or index column"),
        ("1,x,3\n4,5,6\n", "line 1, column 2: 'x' is not a number"),
        ("1,2,3\n4,,6\n", "line 2, column 2"),
        ("a,b,c\n#DIV/0!,2,3\n4,5,6\n", "line 2, column 1"),
        ("1\t2\t3\n4.5\t1,300\t6\n", "line 2, column 2"),
        ("a,b,c\nn/a,n/a,n/a\n4,5,6\n", "line 2, column 1"),
        ("a,b,c\nabout 1,2,3\n4,5,6\n", "line 2, column 1"),
        ("a,b,c\nx,2\n4,5,6\n", "line 2: input 'x' takes 3"),
        ("1\t2\t3\n4\t1,300\t6\n", "line 2: in '1,300', ',' may be a decimal mark or may group"),
        ("1;2;3\n4;1.300;6\n", "line 2: in '1.300'"),
        ("1,5,2,5,3\n", "no decimal commas"),
        (",2,3\n", "line 1, column 1"),
        ("1,2,3\n4,nan,6\n", "sample 1 has NaN"),
        ("a,b,c\n", "at least one sample"),
        ("", "at least one sample"),
    ],
)
def test_bad_csv(content, cause, tmp_path):
    (tmp_path / "x.csv").write_text(content)
    with pytest.raises(InputError, match=cause):
        loaded(tmp_path / "x.csv")


@pytest.mark.parametrize(
    ("shape", "result"), [((2, 3), (2, 7)), ((2, 1, 3), (2, 1, 7)), ((3,), (1, 7))]
)
def test_results_go_back_in_the_form_that_the_samples_had(shape, result):
    samples = loaded(np.ones(shape))
    assert samples.arrays["x"].shape == (len(samples), 1, 3)
    assert samples.like(np.ones((len(samples), 1, 7))).shape == result


@pytest.mark.parametrize("dtype", ["f2", ">f4", "f8", "g", "i1", ">i2", "u4", "u8", "i8", "?"])
def test_any_type_and_order_gives_the_same_model_and_results(dtype, tmp_path):
    g = Net()
    path = g.save(g.op("Tanh", g.conv(g.input(2, 3, 4), 2, 2, (2, 2))), tmp_path)
    clean = g.rng.randint(0, 2 if dtype == "?" else 120, (20, 2, 3, 4)).astype(np.float32)
    saved = quantized(path, calib=clean)
    model = saved.read_bytes()
    results = hwexport.run(saved, clean)
    np.save(tmp_path / "x.npy", np.asfortranarray(clean, dtype))
    np.savez_compressed(tmp_path / "x.npz", x=np.asfortranarray(clean, dtype))
    for data in tmp_path / "x.npy", tmp_path / "x.npz", clean[::-1].astype(dtype)[::-1]:
        assert quantized(path, calib=data).read_bytes() == model
        np.testing.assert_equal(hwexport.run(saved, data), results)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_toml_as_people_save_it(encoding, newline, tmp_path):
    lines = "# Größen", "", "weight-bits\t= 4 ", '[layers."Höhe*"]', "  bits = 6", ""
    (tmp_path / "c.toml").write_bytes(newline.join(lines).encode(encoding))
    options = gather_options(ModelOptions, {"config": tmp_path / "c.toml"})
    assert (options.weight_bits, options.layers["Höhe*"].bits) == (4, 6)


def test_a_decimal_comma_in_toml_is_refused_with_its_line(tmp_path):
    (tmp_path / "c.toml").write_text("bits = 4\nclock = 62,5\n")
    with pytest.raises(InputError, match=r"not valid TOML.* line 2"):
        gather_options(ModelOptions, {"config": tmp_path / "c.toml"})


def test_npz_takes_any_name_and_ignores_other_arrays(tmp_path):
    ports = [Port(name, "float32", (3,), (0,)) for name in ("file", "a/b:0")]
    arrays = {"file": np.array(ROWS), "a/b:0": -np.array(ROWS), "labels": np.array(["cat"])}
    (tmp_path / "x.npz").write_bytes(npz_bytes(arrays))
    assert loaded(tmp_path / "x.npz", *ports).arrays["a/b:0"].tolist() == (-np.array(ROWS)).tolist()


def test_onnx_test_data_comes_in_numeric_order(tmp_path):
    for index in range(11):
        (folder := tmp_path / f"test_data_set_{index}").mkdir()
        onnx.save_tensor(
            onnx.numpy_helper.from_array(np.full((1, 3), index, "f")), folder / "input_0.pb"
        )
    assert loaded(tmp_path).arrays["x"][:, 0, 0].tolist() == list(range(11))
    assert len(loaded(tmp_path / "test_data_set_3")) == 1


@pytest.mark.parametrize(
    ("given", "ports", "cause"),
    [
        ({"input": np.ones((2, 3))}, [X], r"needs arrays named \['x'\], and has \['input'\]"),
        (np.ones((2, 4)), [X], r"needs shape \(samples, 3\), and has \(2, 4\)"),
        (np.ones((9, 4, 5, 3)), [IMAGE], r"transpose\(x, \(0, 3, 1, 2\)\)"),
        (np.ones((3, 9)), [X], r"transpose\(x, \(1, 0\)\)"),
        (np.ones((9, 60)), [IMAGE], "reshape"),
        (np.ones((0, 3)), [X], "at least one sample"),
        ([[1, 2, np.inf]], [X], "sample 0 has NaN or infinity"),
        ([["a", "b", "c"]], [X], "needs real numbers"),
        (np.ones((2, 3)), [X, IMAGE], "Give an .npz"),
        (
            {"x": np.ones((2, 3)), "image": np.ones((5, 3, 4, 5))},
            [X, IMAGE],
            "'x' has 2, 'image' has 5",
        ),
    ],
)
def test_bad_arrays(given, ports, cause):
    with pytest.raises(InputError, match=cause):
        loaded(given, *ports)


@pytest.mark.parametrize("row", [[0, 1, 256], [0, 0.5, 1]])
def test_an_integer_input_takes_integers_in_its_range(row):
    with pytest.raises(InputError, match="integers from 0 to 255"):
        loaded([row], integers={"x": (0, 255)})


def test_pickles_are_never_loaded(tmp_path):
    np.savez(tmp_path / "x.npz", x=np.array([{}, {}, {}], object))
    with pytest.raises(InputError, match="no arrays of numbers"):
        loaded(tmp_path / "x.npz")

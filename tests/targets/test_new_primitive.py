"""The primitive that docs/extending.md adds works on every target, with just the code shown."""

import re
from pathlib import Path

import numpy as np
import pytest

from hwexport.bundle.folder import read_hwx
from hwexport.ir import hwx
from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Builder, Value
from hwexport.ir.interpreter import run
from hwexport.kernels.codegen import elements as emitters
from hwexport.kernels.codegen import primitives
from hwexport.targets.hdl.dataflow.stages import elements
from tests.support.native import check_c
from tests.support.targets import check_spirv, check_verilog, check_webgpu, save_graph

PAGE = Path(__file__).parents[2] / "docs" / "extending.md"


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr(hwx, "PRIMITIVES", dict(hwx.PRIMITIVES))
    for table in primitives.ELEMENT_RULES, elements.POINTWISE_RULES:
        monkeypatch.setattr(table, "rows", dict(table.rows))
    definition, *rules = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    exec(definition, names := {"ElementEmitter": emitters.ElementEmitter})
    for code, module in zip(rules, (hwx, primitives, elements), strict=True):
        exec(code, vars(module) | names)
    builder = Builder(integer=True)
    x = Value((2,), Bounds.of(-128, 127).per_channel((2,)))
    graph = builder.finish([x], [builder.add(names["Magnitude"](), x)])
    assert run(graph, [np.array([[-128, 5]])])[0].tolist() == [[128, 5]]
    return save_graph(graph, tmp_path)


def test_in_kernels(saved):
    check_spirv(saved, ["portable"])
    check_webgpu(saved)
    check_c(read_hwx(saved), "avx2")


@pytest.mark.parametrize("ii", [1, 2])
def test_in_hardware(ii, saved):
    assert ("adders" in check_verilog(saved, ii)) == (ii == 1)

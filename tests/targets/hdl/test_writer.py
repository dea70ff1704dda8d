"""The Verilog writer: its text computes what Amaranth's simulator does, and is fit to be read."""

import operator
import random
import re

import pytest
from amaranth import hdl, sim
from amaranth.lib import memory

import hwexport
from hwexport.targets.hdl.toolchain.verilog import write_verilog
from hwexport.tools import locate
from tests.support.layers import layers
from tests.support.targets import save_graph

BINARY = "add", "sub", "mul", "and_", "or_", "xor", "eq", "ne", "lt", "le", "gt", "ge"
CYCLES = 60


class Tangle(hdl.Elaboratable):
    """Random operators, switches, registers and a RAM, in a module and a submodule."""

    def __init__(self, seed):
        self.r = r = random.Random(seed)
        self.files = {}
        self.m = hdl.Module()
        self.m.submodules.inner = inner = hdl.Module()
        self.x = hdl.Signal(24, name="x")
        self.values = [self.x[:5], self.x[5:11].as_signed(), self.x[11], self.x[12:].as_signed()]
        for _ in range(150):
            m = r.choice([self.m, inner])
            value = self.statement(m) if r.random() < 0.25 else self.expression()
            start = r.choice([0, 0, r.randrange(len(value))])
            self.values.append(value if len(value) < 14 and not start else value[start:][:12])
        seen = hdl.Cat(self.stored(), *r.sample(self.values, 50))
        self.y = hdl.Signal(len(seen), name="y")
        self.m.d.comb += self.y.eq(seen)
        self.ports = [self.x, self.y]

    def elaborate(self, platform):
        return self.m

    def pick(self):
        if self.r.random() < 0.1:
            return hdl.C(self.r.choice([-9, -1, 0, 1, 5, 15]))
        return self.r.choice(self.values)

    def expression(self):
        a, b, c = self.pick(), self.pick(), self.pick()
        amount = b[:3]
        whole = a + 0  # without it, Amaranth's simulator has stray bits past an operand's end
        forms = [getattr(operator, name)(a, b) for name in BINARY]
        forms += [~a, -a, a.any(), a.all(), a.xor(), a << amount, a >> amount, hdl.Cat(a, b)]
        forms += [
            hdl.Mux(c, a, b),
            a.as_signed(),
            whole.bit_select(amount, 3),
            whole.word_select(amount, 2),
        ]
        return self.r.choice(forms)

    def statement(self, m):
        r = self.r
        shape = hdl.Shape(r.randint(2, 9), r.random() < 0.5)
        signal = hdl.Signal(shape, init=1, name=r.choice(["reg", "state", "x", ""]))
        domain = m.d[r.choice(["comb", "sync"])]
        with m.If(self.pick().as_unsigned()):
            domain += signal.eq(self.expression())
        with m.Elif(self.pick().as_unsigned()), m.Switch(hdl.Cat(self.pick(), self.x)[:3]):
            with m.Case("1-0", 3):
                domain += signal[r.choice([0, 1]) :].eq(self.pick())
            with m.Default():
                domain += signal.eq(self.expression())
        return signal

    def stored(self):
        self.m.submodules.ram = ram = memory.Memory(shape=hdl.signed(6), depth=4, init=[1, -2, -32])
        write = ram.write_port()
        read = ram.read_port(transparent_for=[write])
        pins = write.addr, write.data, write.en, read.addr
        self.m.d.comb += [hdl.Cat(pins).eq(self.x), read.en.eq(1)]
        return read.data


@pytest.mark.parametrize("seed", range(12))
def test_random_logic_computes_what_amaranth_does(seed, tmp_path):
    design = Tangle(seed)
    inputs = [design.r.getrandbits(24) for _ in range(CYCLES)]
    expected = []

    async def drive(context):
        for x in inputs:
            context.set(design.x, x)
            await context.tick()
            expected.append(context.get(design.y))

    simulator = sim.Simulator(design)
    simulator.add_clock(1e-6)
    simulator.add_testbench(drive)
    simulator.run()
    text = write_verilog(lambda: Tangle(seed), "tangle", None)["rtl/tangle.v"].decode()
    steps = "".join(f'x = {x}; #1 clk = 1; #1 clk = 0; $display("%h", t.y);\n' for x in inputs)
    bench = "module bench; reg clk = 0; reg [23:0] x; tangle t(.clk(clk), .rst(1'b0), .x(x));"
    (tmp_path / "all.v").write_text(f"{text}{bench} initial begin {steps} end endmodule\n")
    built = locate.run(["iverilog", "-g2005", "-o", "bench", "all.v"], tmp_path)
    assert (built.returncode, built.stdout) == (0, "")
    lines = locate.run(["vvp", "bench"], tmp_path).stdout.split()
    assert [int(line, 16) for line in lines] == expected


def exported(tmp_path, graph, **options):
    design = hwexport.verilog(save_graph(graph, tmp_path), tmp_path / "out", **options)
    return design, *(path.read_text() for path in sorted(tmp_path.glob("out/rtl/*.v")))


def test_registers_are_named_and_each_stage_has_a_header(tmp_path):
    graph = layers((8, 8, 4), (8, 3, 1), (0, 3, 2), (4, 1, 1))
    design, text, memories = exported(tmp_path, graph, part="xc7z020", ii=1200, clock=200)
    registers = re.findall(r"\breg (?:\[\d+:0\] )?(\S+) =", text)
    assert {"kernel_x_count", "out0_total", "out0_product0_s3", "s1_valid"} <= set(registers)
    assert [name for name in registers if not re.match(r"\w*[a-z]{3}", name)] == []
    assert len([name for name in registers if re.search(r"_\d+$", name)]) < len(registers) / 20
    for stage in design["stages"]:
        header = re.search(rf"((?://.*\n)+)module graph_{stage['name']}\(", text)[1]
        assert f"layer {stage['layer']}." in header
        assert f"Timing: {stage['cycles']} cycle(s)" in header
        assert re.search(r"// o: \d+ x \d+ codes from -?\d+ to \d+, in \d+ beat", header)
    assert text.count('use_dsp = "yes", multstyle = "dsp"') == design["estimate"]["dsp"]
    assert 'rom_style = "distributed", romstyle = "logic"' in memories


def test_an_unrolled_design_has_a_module_for_each_layer(tmp_path):
    _, text = exported(tmp_path, layers((4,), (4, 1, 1), (3, 1, 1)), ii=1)
    modules = re.findall(r"(?m)^module graph_unrolled_(\w+)", text)
    assert modules == ["layer_layer0", "layer_layer1"]


def test_vivado_finds_no_depth_to_round_up(tmp_path):
    """The line buffer of over 2,200 words is three banks. As one RAM, it could take four blocks."""
    graph = layers((3, 1100, 2), (1, 3, 1))
    tables = {"layer0": {"buffer_memory": "block", "output_lanes": 1, "input_lanes": 2}}
    path = save_graph(graph, tmp_path)
    design = hwexport.verilog(path, tmp_path / "out", ii=40000, part="xc7z020", layers=tables)
    assert hwexport.verify(tmp_path / "out", samples=2)["passed"]
    (text,) = (source.read_text() for source in tmp_path.glob("**/rtl/graph.v"))
    assert re.findall(r"block_ram #\(.DEPTH\((\d+)\), .WIDTH\(16\)", text) == ["1024"] * 3
    assert design["estimate"]["bram_kbit"] == 3 * 18

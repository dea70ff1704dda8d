"""A cocotb bench for dense. Run it from anywhere: python test_dense.py [icarus|verilator]"""

import logging
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path

import cocotb
from cocotb.clock import Clock
from cocotb.triggers import ClockCycles, with_timeout
from cocotbext.axi import AxiStreamBus, AxiStreamSink, AxiStreamSource

TOP, SOURCES = "dense", ['dense.v', 'dense_memories.v']
INPUTS, OUTPUTS = ['s_axis_x'], ['m_axis_y']
SAMPLES, MOST_CYCLES = 8, 1640
HERE = Path(__file__).resolve().parent


def frames(prefix):
    """The bytes of each sample of a port."""
    lines = (HERE / f"{TOP}_{prefix}.mem").read_text().split()
    data = b"".join(bytes.fromhex(line)[::-1] for line in lines)
    size = len(data) // SAMPLES
    return [data[start : start + size] for start in range(0, len(data), size)]


def pauses(seed):
    noise = random.Random(seed)
    while True:
        yield noise.random() < 0.25


def attach(kind, dut, prefix):
    logging.getLogger(f"cocotb.{TOP}.{prefix}").setLevel(logging.WARNING)
    bus = AxiStreamBus.from_prefix(dut, prefix, case_insensitive=False)
    return kind(bus, dut.aclk, dut.aresetn, reset_active_level=False)


@cocotb.test()
async def gives_the_reference_bits(dut):
    dut.aresetn.value = 0
    Clock(dut.aclk, 2, "step").start(start_high=False)
    await ClockCycles(dut.aclk, 2)
    sources = {prefix: attach(AxiStreamSource, dut, prefix) for prefix in INPUTS}
    sinks = {prefix: attach(AxiStreamSink, dut, prefix) for prefix in OUTPUTS}
    await ClockCycles(dut.aclk, 2)
    dut.aresetn.value = 1
    for prefix, source in sources.items():
        for frame in frames(prefix):
            source.send_nowait(frame)
    expected = {prefix: frames(prefix) for prefix in OUTPUTS}
    for sample in range(SAMPLES):
        for prefix, sink in sinks.items():
            found = await with_timeout(sink.recv(), 2 * MOST_CYCLES, "step")
            assert bytes(found.tdata) == expected[prefix][sample], f"{prefix}, sample {sample}"
        for index, end in enumerate((*sources.values(), *sinks.values())):
            in_step = not hasattr(end.bus, "tready")
            end.set_pause_generator(pauses(f"{sample} {0 if in_step else index}"))


def main(simulator=None):
    from cocotb_tools.runner import get_results, get_runner

    try:  # the simulators that `hwexport tools install` fetched, if it is there
        from hwexport.tools.locate import environment

        os.environ.update(environment())
    except ImportError:
        pass
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    os.environ.pop("PYTEST_CURRENT_TEST", None)
    simulator = simulator or ("icarus" if shutil.which("iverilog") else "verilator")
    runner = get_runner(simulator)
    with tempfile.TemporaryDirectory() as work:
        shutil.copytree(HERE.parent / "rtl", work, dirs_exist_ok=True)
        runner.build(sources=[Path(work, n) for n in SOURCES], hdl_toplevel=TOP, build_dir=work)
        count, failures = get_results(runner.test(Path(__file__).stem, TOP, build_dir=work))
    print("PASS" if count and not failures else "FAIL")
    return 0 if count and not failures else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

"""The harness's external memory, under a small master that breaks one rule of AXI4 on request."""

from dataclasses import replace

import numpy as np
import pytest

from hwexport import TargetError
from hwexport.sim import memory_port, verilator
from hwexport.sim.job import MemoryFailed, SimulatedCore
from hwexport.sim.memory_port import MemoryPort, memory_pins
from hwexport.sim.ports import StreamPort

BURST_BYTES = 1024
IMAGE = np.random.default_rng(0).integers(0, 256, 2 * BURST_BYTES, np.uint8)
FAULTS = {
    "crosses": "read of 1024 bytes at offset 3584 on m_axi crosses a 4 KiB boundary",
    "below": "offset -1024 on m_axi leaves the core's region",
    "above": "offset 8192 on m_axi leaves the core's region",
    "unaligned": "is not aligned",
    "narrow": "is not an INCR burst of whole beats",
    "overwrites": "write of 1024 bytes at offset 1024 on m_axi overwrites the image",
    "early_last": "wlast wrong",
    "fickle_address": "changed its AR channel",
    "fickle_data": "changed its W channel",
    "waits_for_address": "stopped before",
    "false_alarm": "dram_error is high with no error response",
}
MODES = ["sound", "strays", "deaf", "forgetful", *FAULTS]

# For each sample, which is a mode, it reads a burst, fills a burst of the scratch area with the
# last beat plus the count of samples, and returns what it reads back from there.
_MASTER = """\
module master (
    input wire aclk, aresetn, s_axis_x_tvalid, s_axis_x_tlast, m_axis_y_tready,
    input wire [7:0] s_axis_x_tdata,
    output wire s_axis_x_tready, m_axis_y_tvalid, m_axis_y_tlast,
    output reg [7:0] m_axis_y_tdata,
    {pins});
  localparam {modes};
  localparam IDLE = 0, ASK = 1, READ = 2, WRITE = 3, CONFIRM = 4, ASK_BACK = 5, BACK = 6, GIVE = 7;
  reg [2:0] state;
  reg [7:0] mode, beat, count, noise = 0;
  reg addressing, failed;
  wire [31:0] first = mode == crosses ? 3584 : mode == below ? -1024 : mode == above ? 8192
      : mode == unaligned ? 2 : mode == fickle_address ? 4 * noise[0] : 1024;
  assign s_axis_x_tready = aresetn && state == IDLE;
  assign {{m_axis_y_tvalid, m_axis_y_tlast}} = {{aresetn && state == GIVE, 1'b1}};
  assign {{m_axi_arid, m_axi_arlen, m_axi_arburst}} = {{1'b0, 8'd255, 2'd1}};
  assign {{m_axi_awid, m_axi_awlen, m_axi_awburst, m_axi_awsize}} = {{1'b0, 8'd255, 2'd1, 3'd2}};
  assign m_axi_arsize = mode == narrow ? 1 : 2;
  assign m_axi_araddr = dram_base + (state == ASK ? first : mode == strays ? 5120 : 4096);
  assign m_axi_awaddr = dram_base + (mode == overwrites ? 1024 : 4096);
  assign m_axi_arvalid = aresetn && (state == ASK || state == ASK_BACK);
  assign m_axi_awvalid = aresetn && addressing;
  assign m_axi_wvalid = aresetn && state == WRITE && !(mode == waits_for_address && addressing);
  assign m_axi_wdata = m_axis_y_tdata + count + (mode == fickle_data ? noise : 0);
  assign m_axi_wlast = beat == (mode == early_last ? 254 : 255);
  assign {{m_axi_wstrb, m_axi_rready, m_axi_bready}} = -1;
  assign dram_error = failed && mode != deaf || mode == false_alarm;
  always @(posedge aclk) begin
    noise <= noise + 1;
    if (m_axi_awready) addressing <= 0;
    if (mode == forgetful) failed <= 0;
    if (m_axi_rvalid && m_axi_rresp != 0 || m_axi_bvalid && m_axi_bresp != 0) failed <= 1;
    case (state)
      IDLE: if (s_axis_x_tvalid) {{state, mode}} <= {{3'(ASK), s_axis_x_tdata}};
      ASK, ASK_BACK: if (m_axi_arready) state <= state + 1;
      READ, BACK: if (m_axi_rvalid && m_axi_rlast) begin
        m_axis_y_tdata <= m_axi_rdata;
        addressing <= state == READ;
        state <= state + 1;
      end
      WRITE: if (m_axi_wvalid && m_axi_wready) begin
        beat <= beat + 1;
        if (m_axi_wlast) state <= CONFIRM;
      end
      CONFIRM: if (m_axi_bvalid) state <= ASK_BACK;
      GIVE: if (m_axis_y_tready) {{state, count}} <= {{3'(IDLE), count + 8'd1}};
    endcase
    if (!aresetn) {{state, mode, beat, count, addressing, failed}} <= 0;
  end
endmodule
"""


@pytest.fixture(scope="module")
def master(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    pins = (
        f"{'output' if pin.is_output else 'input'} wire [{pin.bits - 1}:0] {name}"
        for name, pin in memory_pins(32).items()
    )
    modes = (f"{name} = {number}" for number, name in enumerate(MODES))
    (folder / "master.v").write_text(_MASTER.format(pins=", ".join(pins), modes=", ".join(modes)))
    IMAGE.tofile(folder / "image.bin")
    memory = MemoryPort(folder / "image.bin", 8192, 32, bytes_per_cycle=1.5)
    x, y = ([StreamPort(prefix, 1, 1, 8, False)] for prefix in ("s_axis_x", "m_axis_y"))
    return SimulatedCore(folder, "master", x, y, 2400, 2400, {}, memory=memory)


def run(master, mode, samples=1, seed=0, failing=None):
    core = replace(master, memory=replace(master.memory, failing=failing))
    return verilator.simulate(core, [np.full((samples, 1), MODES.index(mode))], seed)


def test_a_sound_master_gets_its_data_at_the_stated_rate(master):
    samples = 40
    full, stalled = (run(master, "sound", samples, seed) for seed in (0, 1))
    for outcome in full, stalled:
        assert outcome.outputs[0].ravel().tolist() == [
            (int(IMAGE[-4]) + n) % 256 for n in range(samples)
        ]
    assert (np.diff(full.traffic, axis=0) == [2 * BURST_BYTES, BURST_BYTES]).all()
    sustained = 1.5 * (1 - memory_port.REFRESH_CYCLES / memory_port.REFRESH_PERIOD)
    waits = 2 * memory_port.READ_LATENCY + memory_port.WRITE_LATENCY
    assert np.diff(full.finished).mean() == pytest.approx(
        3 * BURST_BYTES / sustained + waits, rel=0.01
    )


def test_memory_that_was_never_written_holds_garbage(master):
    assert run(master, "strays").outputs[0].item() != 0


@pytest.mark.parametrize("mode", FAULTS)
def test_a_broken_rule_is_named(master, mode):
    with pytest.raises(TargetError, match=FAULTS[mode]):
        run(master, mode, samples=20, seed=1)


@pytest.mark.parametrize("failing", ["read", "write"])
def test_an_error_response_must_raise_the_flag_for_good(master, failing):
    with pytest.raises(MemoryFailed, match=r"raised dram_error\. Its results are discarded"):
        run(master, "sound", failing=failing)
    for mode in "deaf", "forgetful":
        with pytest.raises(TargetError, match="dram_error is low after an error response"):
            run(master, mode, failing=failing)

"""Simulates what Yosys makes of an export."""

import json
import re
from collections import Counter
from pathlib import Path

from hwexport.tools import locate

# Yosys models every cell but this one, whose behaviour is written here from Xilinx's UG473.
_RAMB18E1 = """
module RAMB18E1 (
    input CLKARDCLK, CLKBWRCLK, ENARDEN, ENBWREN, REGCEAREGCE, REGCEB,
    input RSTRAMARSTRAM, RSTRAMB, RSTREGARSTREG, RSTREGB,
    input [13:0] ADDRARDADDR, ADDRBWRADDR, input [15:0] DIADI, DIBDI,
    input [1:0] DIPADIP, DIPBDIP, WEA, input [3:0] WEBWE,
    output [15:0] DOADO, DOBDO, output [1:0] DOPADOP, DOPBDOP);
  parameter RAM_MODE = "TDP", WRITE_MODE_A = "", WRITE_MODE_B = "", RAM_EXTENSION_A = "";
  parameter READ_WIDTH_A = 0, READ_WIDTH_B = 0, WRITE_WIDTH_A = 0, WRITE_WIDTH_B = 0;
  parameter DOA_REG = 0, DOB_REG = 0, INIT_A = 0, INIT_B = 0, SRVAL_A = 0, SRVAL_B = 0;
  parameter [255:0] DECLARED;
  localparam SDP = RAM_MODE == "SDP";
  reg [16383:0] data = {DATA};
  reg [2047:0] parity = {PARITY};
  reg [35:0] a = 0, b = 0;
  assign {DOPADOP, DOADO} = {a[33:32], a[15:0]};
  assign {DOPBDOP, DOBDO} = SDP ? {a[35:34], a[31:16]} : {b[33:32], b[15:0]};

  function [35:0] read(input [13:0] address, input integer width);
    reg [13:0] at;
    begin
      at = address & -(width - width / 9);
      read = {parity[at / 8 +: 4], data[at +: 32]};
    end
  endfunction

  task write(input [13:0] address, input integer width, input [3:0] enables, input [35:0] word);
    integer n;
    reg [13:0] at;
    begin
      at = address & -(width - width / 9);
      for (n = 0; n < width - width / 9; n = n + 1) if (enables[n / 8]) data[at + n] <= word[n];
      for (n = 0; n < width / 9; n = n + 1) if (enables[n]) parity[at / 8 + n] <= word[32 + n];
    end
  endtask

  always @(posedge CLKARDCLK) if (ENARDEN) begin
    a <= read(ADDRARDADDR, READ_WIDTH_A);
    if (!SDP && WEA) write(ADDRARDADDR, WRITE_WIDTH_A, WEA, {2'b0, DIPADIP, 16'b0, DIADI});
  end
  always @(posedge CLKBWRCLK) if (ENBWREN) begin
    b <= read(ADDRBWRADDR, READ_WIDTH_B);
    if (WEBWE) write(ADDRBWRADDR, WRITE_WIDTH_B, WEBWE,
                     SDP ? {DIPBDIP, DIPADIP, DIBDI, DIADI} : {2'b0, DIPBDIP, 16'b0, DIBDI});
  end
endmodule
"""


def _cell_models(vendor):
    share = Path(locate.find("yosys")[0]).resolve().parents[1] / "share" / "yosys"
    text = (share / vendor / "cells_sim.v").read_text()
    if vendor != "xilinx":
        return text
    data, parity = (
        [f"{name}_{n:02X}" for n in reversed(range(count))]
        for name, count in (("INIT", 64), ("INITP", 8))
    )
    block = _RAMB18E1.replace("DECLARED", ", ".join(f"{name} = 0" for name in data + parity))
    block = block.replace("DATA", ", ".join(data)).replace("PARITY", ", ".join(parity))
    return re.sub(r"^module RAMB18E1 .*?^endmodule", "", text, flags=re.S | re.M) + block


def run_bench(export, top, sources, *options):
    """The export's plain Verilog bench, on any sources."""
    program = export / "tb" / "bench.vvp"
    bench = export / "tb" / f"{top}_tb.v"
    line = ["iverilog", *options, "-s", f"{top}_tb", "-o", program, bench, *sources]
    done = locate.run(line)
    assert done.returncode == 0, done.stdout
    vvp = Path(locate.find("iverilog")[0]).with_name("vvp")
    return locate.run([vvp, program], cwd=export / "rtl")


def simulate_netlist(export, top, vendor):
    """Run the export's Yosys script, and then its bench on the netlist. Gives the cells too."""
    netlist = export / "netlist.v"
    models = export / "cells.v"
    script = f"script syn/yosys.ys; splitnets; opt_clean -purge; write_verilog -noattr {netlist}"
    done = locate.run(["yosys", "-q", "-p", script], cwd=export)
    assert done.returncode == 0, done.stdout
    cells = json.loads((export / "syn" / f"{top}.json").read_text())["modules"][top]["cells"]
    models.write_text(_cell_models(vendor))
    done = run_bench(export, top, [netlist, models], "-g2012", "-DNO_ICE40_DEFAULT_ASSIGNMENTS")
    return Counter(cell["type"] for cell in cells.values()), done

import json
import re

from hwexport.tools import locate


def xilinx_cells(rtl, top):
    """What Yosys makes of an export on a Xilinx 7-series part."""
    report = rtl.parent.with_suffix(".json")
    script = f"synth_xilinx -family xc7 -flatten -noiopad -top {top}; tee -q -o {report} stat -json"
    done = locate.run(["yosys", "-q", "-p", script, *sorted(rtl.glob("*.v"))], cwd=rtl)
    assert done.returncode == 0, done.stdout
    cells = json.loads(report.read_text())["design"]["num_cells_by_type"]

    def count(pattern):
        return sum(n for name, n in cells.items() if re.fullmatch(pattern, name))

    return {
        "lut": count(r"LUT\d|INV|SRL.*")
        + 4 * count(r"RAM\d+M|RAM128X1D")
        + 2 * count(r"RAM(32|64)X1D"),
        "ff": count("FD.E"),
        "dsp": count("DSP48E1"),
        "bram_kbit": 18 * count("RAMB18E1") + 36 * count("RAMB36E1"),
    }

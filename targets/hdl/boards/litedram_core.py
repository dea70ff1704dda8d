"""Writes the Verilog of LiteDRAM's controller for an SDR SDRAM on an ECP5, to stdout.

usage: litedram_core.py MODULE CHIP MHZ

It runs as a program of its own, because Migen names signals after the call stack and keeps every
object that it has seen. LiteDRAM leaves the chip's initialisation to a processor, so that is here.
"""

import re
import sys
from types import SimpleNamespace
from typing import Any

import migen
from litedram import modules
from litedram.core.controller import ControllerSettings, LiteDRAMController
from litedram.core.crossbar import LiteDRAMCrossbar
from litedram.frontend.axi import LiteDRAMAXI2Native, LiteDRAMAXIPort
from litedram.phy import GENSDRPHY
from litex.build.io import DDROutput
from litex.build.lattice.common import lattice_ecp5_trellis_special_overrides
from litex.gen.fhdl import verilog

_STEP_BITS = 4
"""Commands of the initialisation are 16 cycles apart, which is more than any of them takes."""
_REFRESHES = 8
_ALL_BANKS = 1 << 10
_TURN_CYCLES = 128
"""The longest run of reads while a write waits, or the other way round."""
_ADDRESS = "id", "addr", "len", "size", "burst"
_AXI_FIELDS = {
    "aw": _ADDRESS,
    "w": ("data", "strb", "last"),
    "b": ("id", "resp"),
    "ar": _ADDRESS,
    "r": ("id", "data", "resp", "last"),
}


def _initialise(top: Any, phase: Any, cas_latency: int) -> Any:
    """After each reset: close all rows, refresh, and set the mode. Gives the flag for its end."""
    precharge = [phase.ras_n.eq(0), phase.we_n.eq(0), phase.address.eq(_ALL_BANKS)]
    refresh = [phase.ras_n.eq(0), phase.cas_n.eq(0)]
    set_mode = [*refresh, phase.we_n.eq(0), phase.address.eq(cas_latency << 4)]
    commands = [precharge, *[refresh] * _REFRESHES, set_mode]
    cases = {step << _STEP_BITS: command for step, command in enumerate(commands, 1)}
    end = len(commands) + 1 << _STEP_BITS
    age = migen.Signal(max=end + 1)
    ready = migen.Signal()
    top.sync += migen.If(age == end, ready.eq(1)).Else(age.eq(age + 1))
    top.comb += migen.If(~ready, phase.cke.eq(1), phase.cs_n.eq(0), migen.Case(age, cases))
    return ready


def _design(chip: Any, hz: float) -> tuple[Any, dict[str, Any]]:
    """The controller, and its ports by name."""
    top = migen.Module()
    top.clock_domains.cd_sys = system = migen.ClockDomain("sys")
    widths = {"a": chip.geom_settings.addressbits, "ba": chip.geom_settings.bankbits, "dq": 16}
    widths |= {"dm": 2, "cke": 1, "cs_n": 1, "ras_n": 1, "cas_n": 1, "we_n": 1, "clk": 1}
    pads = {name: migen.Signal(bits) for name, bits in widths.items()}
    shifted = migen.Signal()
    top.specials += DDROutput(1, 0, pads["clk"], shifted)
    top.submodules.phy = phy = GENSDRPHY(SimpleNamespace(**pads), hz)
    ready = _initialise(top, phy.dfi.p0, phy.settings.cl)

    inner = migen.Module()
    settings = ControllerSettings(read_time=_TURN_CYCLES, write_time=_TURN_CYCLES)
    inner.submodules.controller = controller = LiteDRAMController(
        phy.settings, chip.geom_settings, chip.timing_settings, hz, settings
    )
    inner.submodules.crossbar = crossbar = LiteDRAMCrossbar(controller.interface)
    axi = LiteDRAMAXIPort(data_width=16, address_width=32, id_width=1)
    inner.submodules.bridge = LiteDRAMAXI2Native(axi, crossbar.get_port())
    native = crossbar.get_port()
    top.submodules.inner = migen.ResetInserter(["sys"])(inner)
    top.comb += [inner.reset_sys.eq(~ready), migen.If(ready, controller.dfi.connect(phy.dfi))]
    top.comb += native.wdata.we.eq(0b11)

    ports = {"clock": system.clk, "shifted": shifted, "reset": system.rst, "ready": ready}
    ports |= {f"sdram_{name}": pad for name, pad in pads.items()}
    for channel, fields in _AXI_FIELDS.items():
        for field in (*fields, "valid", "ready"):
            ports[f"m_axi_{channel}{field}"] = getattr(getattr(axi, channel), field)
    ports |= {"word_valid": native.cmd.valid, "word_ready": native.cmd.ready}
    ports |= {"word_writes": native.cmd.we, "word_address": native.cmd.addr}
    ports |= {"word_write_data": native.wdata.data, "word_written": native.wdata.ready}
    ports |= {"word_read_data": native.rdata.data, "word_read": native.rdata.valid}
    return top, ports


def main(module: str, chip: str, mhz: str) -> None:
    hz = float(mhz) * 1e6
    top, ports = _design(getattr(modules, chip)(hz, "1:1"), hz)
    for name, signal in ports.items():
        signal.name_override = name
    output = verilog.convert(
        top,
        set(ports.values()),
        module,
        platform=SimpleNamespace(),
        special_overrides=lattice_ecp5_trellis_special_overrides,
        attr_translate={},
    )
    # LiteX's comments have the date, and its time scale would reach the files that follow.
    # It takes the data pins for inputs, since only an instance drives them.
    lines = re.sub(r"input (.* sdram_dq,)", r"inout \1", output.main_source).splitlines()
    print("\n".join(x for x in lines if x.strip() and not x.startswith(("//", "`timescale"))))


if __name__ == "__main__":
    main(*sys.argv[1:])

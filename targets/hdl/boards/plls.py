"""Every clock that a family's PLL can make from an oscillator, with the instance that makes it.

The limits are those that icepll, ecppll and gowin_pll apply. An instance has the input `osc`, and
the outputs `clock` and `locked`.
"""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from itertools import product
from typing import NamedTuple

from hwexport.targets.hdl.boards.catalog import SerialBoard


class PllSetting(NamedTuple):
    mhz: float
    primitive: str
    parameters: Mapping[str, int | str]
    pins: Mapping[str, str]
    attributes: Mapping[str, str] = {}


def ice40_settings(board: SerialBoard, source: float) -> Iterator[PllSetting]:
    kind, pin = ("PAD", "PACKAGEPIN") if board.oscillator_at_pll else ("CORE", "REFERENCECLK")
    pins = {pin: "osc", "PLLOUTGLOBAL": "clock", "LOCK": "locked"}
    pins |= {"RESETB": "1'b1", "BYPASS": "1'b0"}
    for divider, feedback, shift in product(range(1, 17), range(1, 129), range(1, 7)):
        detector = source / divider
        vco = detector * feedback
        mhz = vco / 2**shift
        if 10 <= detector <= 133 and 533 <= vco <= 1066 and 16 <= mhz <= 275:
            parameters: dict[str, int | str] = {
                "FEEDBACK_PATH": "SIMPLE",
                "DIVR": divider - 1,
                "DIVF": feedback - 1,
                "DIVQ": shift,
                "FILTER_RANGE": 1 + bisect_right((17, 26, 44, 66, 101), detector),
            }
            yield PllSetting(mhz, f"SB_PLL40_{kind}", parameters, pins)


def ecp5_settings(board: SerialBoard, source: float) -> Iterator[PllSetting]:
    pins = {"CLKI": "osc", "CLKOP": "clock", "CLKFB": "clock", "LOCK": "locked"}
    pins |= dict.fromkeys(("RST", "STDBY", "PLLWAKESYNC", "ENCLKOP"), "1'b0")
    pins |= dict.fromkeys(("PHASESEL0", "PHASESEL1"), "1'b0")
    pins |= dict.fromkeys(("PHASEDIR", "PHASESTEP", "PHASELOADREG"), "1'b1")
    loop_filter = {"ICP_CURRENT": "12", "LPF_RESISTOR": "8"}
    loop_filter |= {"MFG_ENABLE_FILTEROPAMP": "1", "MFG_GMCREF_SEL": "2"}
    for divider, feedback in product(range(1, 129), range(1, 81)):
        detector = source / divider
        mhz = detector * feedback
        output = round(600 / mhz)  # the middle of the VCO's range
        if 3.125 <= detector <= 400 and 400 <= mhz * output <= 800 and output <= 128:
            parameters: dict[str, int | str] = {
                "FEEDBK_PATH": "CLKOP",
                "CLKI_DIV": divider,
                "CLKFB_DIV": feedback,
                "CLKOP_ENABLE": "ENABLED",
                "CLKOP_DIV": output,
                "CLKOP_CPHASE": output // 2,
            }
            rates = {"FREQUENCY_PIN_CLKI": f"{source:g}", "FREQUENCY_PIN_CLKOP": f"{mhz:g}"}
            yield PllSetting(mhz, "EHXPLLL", parameters, pins, rates | loop_filter)


def with_shifted_output(setting: PllSetting) -> PllSetting:
    """An ECP5's PLL that also drives `shifted`, a quarter of a cycle after `clock`."""
    divider = int(setting.parameters["CLKOP_DIV"])
    whole, eighths = divmod(2 * divider, 8)  # in cycles of the VCO
    second: dict[str, int | str] = {
        "CLKOS_ENABLE": "ENABLED",
        "CLKOS_DIV": divider,
        "CLKOS_CPHASE": int(setting.parameters["CLKOP_CPHASE"]) + whole,
        "CLKOS_FPHASE": eighths,
    }
    return setting._replace(
        parameters={**setting.parameters, **second},
        pins={**setting.pins, "CLKOS": "shifted"},
        attributes={**setting.attributes, "FREQUENCY_PIN_CLKOS": f"{setting.mhz:g}"},
    )


def gowin_settings(board: SerialBoard, source: float) -> Iterator[PllSetting]:
    pins = {"CLKIN": "osc", "CLKOUT": "clock", "LOCK": "locked"}
    pins |= dict.fromkeys(("RESET", "RESET_P", "CLKFB"), "1'b0")
    pins |= dict.fromkeys(("IDSEL", "FBDSEL", "ODSEL"), "6'b0")
    pins |= dict.fromkeys(("PSDA", "DUTYDA", "FDLY"), "4'b0")
    for divider, feedback in product(range(1, 65), range(1, 65)):
        detector = source / divider
        mhz = detector * feedback
        output = min((2, 4, 8, 16, 32, 48, 64, 80, 96, 112, 128), key=lambda n: abs(mhz * n - 800))
        if 3 <= detector <= 400 and 400 < mhz * output < 1200 and mhz < 600:
            parameters: dict[str, int | str] = {
                "FCLKIN": f"{source:g}",
                "IDIV_SEL": divider - 1,
                "FBDIV_SEL": feedback - 1,
                "ODIV_SEL": output,
            }
            yield PllSetting(mhz, "rPLL", parameters, pins)


def instance(setting: PllSetting) -> str:
    """The PLL in Verilog."""
    attributes = (f'  (* {key} = "{item}" *)\n' for key, item in setting.attributes.items())
    quoted = {k: f'"{x}"' if isinstance(x, str) else x for k, x in setting.parameters.items()}
    parameters, pins = (
        ",\n".join(f"      .{key}({item})" for key, item in table.items())
        for table in (quoted, setting.pins)
    )
    return f"{''.join(attributes)}  {setting.primitive} #(\n{parameters}\n  ) pll (\n{pins}\n  );"

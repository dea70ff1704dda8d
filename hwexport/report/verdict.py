"""The answers that the page opens with."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from hwexport.bundle.manifest import Manifest
from hwexport.bundle.results import Results, Synthesised, Timed, Verified
from hwexport.ir.error_report import ErrorReport
from hwexport.ir.model import Model
from hwexport.wording import RESOURCES, against, counted, shortened

_POOR_DB = 20


@dataclass(frozen=True)
class Card:
    title: str
    answer: str
    notes: list[str]
    tone: Literal["good", "bad", "open", "plain"] = "plain"


def _bits(found: Verified | None) -> Card:
    if found is None:
        return Card("Bits", "Not verified yet", ["Run hwexport verify on this folder."], "open")
    where = found.device or found.engine
    if found.passed:
        note = f"{counted(found.samples, 'sample')} matched the reference on {where}."
        return Card("Bits", "Bit-exact", [note], "good")
    wrong = f"{found.mismatches:,} of {counted(found.samples, 'sample')} were wrong on {where}."
    return Card("Bits", "Mismatch", [wrong, *found.altered], "bad")


def _accuracy(error_report: ErrorReport) -> Card:
    checked = [f"The float graph was checked {against(error_report.reference)}."]
    checked *= error_report.reference == "onnxruntime"
    if not error_report.outputs and not error_report.layers:
        note = "The model keeps its own integer formats."
        return Card("Accuracy", "As trained", [note, *checked], "good")
    if not error_report.outputs:
        note = "Give --calib with 16 or more real samples."
        return Card("Accuracy", "Unknown", [note, *checked], "open")
    worst = min(x.sqnr_db for x in error_report.outputs)
    notes = []
    for x in error_report.outputs:
        top = "" if x.top1_agreement is None else f", same top class on {x.top1_agreement:.1%}"
        least = x.worst_channel_db
        channel = "" if least is None else f", worst channel {least:.1f} dB"
        notes.append(f"{shortened(x.name)}: {x.sqnr_db:.1f} dB{channel}{top}.")
    held = counted(error_report.held_out_samples, "held-out sample")
    notes.append(f"Measured {against(error_report.reference)}, on {held}.")
    return Card("Accuracy", f"{worst:.1f} dB SQNR", notes, "bad" if worst < _POOR_DB else "plain")


def _kernel_speed(design: dict[str, Any], timed: Timed | None) -> Card:
    work = f"{design['macs']:,} MACs a sample, in {counted(design['kernels'], 'kernel')}."
    if timed is None:
        return Card("Speed", "Not timed yet", [work, "Run hwexport bench on this folder."], "open")
    rate = f"{timed.batch / timed.latency_ms * 1e3:,.0f} samples a second on {timed.device}."
    return Card("Speed", f"{timed.latency_ms:,.3f} ms", [rate, work])


def _memory(design: dict[str, Any]) -> Card:
    weights = design["weights_bytes"] / 1024
    arena = design["arena_bytes"] / 1024
    needs = ", ".join(design["features"]) or "nothing beyond Vulkan 1.1"
    notes = [f"{weights:,.0f} KiB of constants and {arena:,.0f} KiB of activations."]
    return Card("Fit", f"{weights + arena:,.0f} KiB", [*notes, f"The device needs {needs}."])


def _core_speed(design: dict[str, Any], results: Results) -> Card:
    mhz = design["clock_mhz"]
    synth = results.synth
    measured = results.verify
    cycles = f"A sample every {counted(design['ii_cycles'], 'cycle')} at {mhz:g} MHz"
    notes = [f"{cycles}, with a latency of {design['latency_cycles']:,}."]
    if measured and measured.ii_cycles:
        notes.append(
            f"Simulated: every {measured.ii_cycles:,}, latency {measured.latency_cycles:,}."
        )
    reached = synth.fmax_mhz if synth and synth.fmax_mhz else None
    if reached:
        notes.append(f"Routed at {reached:.1f} MHz.")
    elif design["expected_mhz"] < mhz:
        notes.append(f"It is expected to reach only {design['expected_mhz']:.0f} MHz.")
    late = (reached or design["expected_mhz"]) < mhz
    return Card("Speed", f"{design['fps']:,.0f} a second", notes, "bad" if late else "plain")


def _fit(design: dict[str, Any], synth: Synthesised | None) -> Card:
    used = synth.model_dump() if synth else design["estimate"]
    sizes = ", ".join(f"{used[key]:,} {name}" for key, name in RESOURCES.items())
    notes = [f"{'Synthesised' if synth else 'Estimated'}: {sizes}."]
    if synth and synth.fits is False:
        notes.append(f"Short of: {', '.join(synth.short)}.")
        return Card("Fit", f"Too large for {synth.part}", notes, "bad")
    if synth and synth.part:
        return Card("Fit", f"Fits {synth.part}", notes, "good")
    if "part" in design:
        notes.append("Run hwexport synth on this folder.")
        return Card("Fit", f"Should fit {design['part']}", notes, "open")
    return Card("Fit", f"{used['lut']:,} LUTs", [*notes, "Give --part to see whether it fits."])


def cards(manifest: Manifest, model: Model, results: Results) -> Iterator[Card]:
    design = manifest.design
    yield _accuracy(model.error_report)
    if manifest.target == "spirv":
        yield from (_kernel_speed(design, results.bench), _memory(design))
    else:
        yield from (_core_speed(design, results), _fit(design, results.synth))
    yield _bits(results.verify)

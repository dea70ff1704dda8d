"""The cards that every target's page has: accuracy, and whether the bits were verified."""

from hwexport.bundle.results import VerifyResult
from hwexport.ir.error_report import ErrorReport
from hwexport.report.section import Card
from hwexport.wording import against, counted, shortened

_POOR_DB = 20


def bits_card(found: VerifyResult | None) -> Card:
    if found is None:
        return Card("Bits", "Not verified yet", ["Run hwexport verify on this folder."], "open")
    where = found.device or found.engine
    if found.passed:
        note = f"{counted(found.samples, 'sample')} matched the reference on {where}."
        return Card("Bits", "Bit-exact", [note], "good")
    wrong = f"{found.mismatches:,} of {counted(found.samples, 'sample')} were wrong on {where}."
    if found.training_difference:
        wrong += f" Training differs in {found.training_difference}."
    return Card("Bits", "Mismatch", [wrong, *found.altered], "bad")


def accuracy_card(error_report: ErrorReport) -> Card:
    checked = []
    if error_report.reference == "onnxruntime":
        checked.append(f"The float graph was checked {against(error_report.reference)}.")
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

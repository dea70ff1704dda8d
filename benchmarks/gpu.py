"""Verifies, tunes and times hwexport on your GPU, beside other runtimes. See docs/devices.md."""

import argparse
import signal
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import hwexport
from benchmarks import gpu_models, gpu_race
from benchmarks.common import table
from benchmarks.gpu_jobs import Job, run_jobs
from hwexport.kernels.profiles import PROFILES
from hwexport.targets.spirv.vulkan.devices import choose_device

# The shares of the time by which each phase has ended. What one does not use goes to the next.
_PEAK_ENDS = 0.08
_BUILDING_ENDS = 0.6
_LARGE_MACS = 1e8
_LARGE_WEIGHT = 3
"""A large model gets this many times the seconds of a small one for its race."""
_LEAST_RACE_SECONDS = 2


@dataclass
class Row:
    """One model at one batch size."""

    name: str
    batch: int
    model: Path
    folder: Path
    export: Job
    tune: Job
    ms: dict = field(default_factory=dict)

    def __str__(self):
        return f"{self.name} at batch {self.batch}"

    @property
    def weight(self):
        return _LARGE_WEIGHT if self.export.found["macs"] > _LARGE_MACS else 1

    @property
    def kernel_ms(self):
        latest = self.tune if self.tune.found.get("changed") else self.export
        return latest.found.get("kernel_ms")


def parse(arguments):
    def names(text):
        return text.split(",")

    parser = argparse.ArgumentParser("./dev bench gpu", description=__doc__)
    add = parser.add_argument
    add("--device", metavar="NAME|INDEX", help="by default, the best one")
    add("--seconds", type=float, default=450, help="the time for everything (450)")
    add("--models", type=names, default=gpu_models.MODELS, help=",".join(gpu_models.MODELS))
    add("--batches", type=lambda text: sorted(map(int, names(text))), default=[1, 32], help="1,32")
    add("--prepared", type=Path, help=argparse.SUPPRESS)  # a kit's folder of models
    add = parser.add_argument_group("to run on a machine with no network").add_argument
    add("--prepare", type=Path, metavar="DIR", help="only write a kit, which DIR/run.py runs")
    add("--python", metavar="3.N", help="that machine's Python, if it is not this one")
    add("--machine", choices=["x86_64", "aarch64"], help="its processor, if it is not this one")
    add("--without", type=names, default=[], metavar="A,B", help="packages to leave out")
    add("--small", action="store_true", help="convert the models there, and seed MiniLM's weights")
    options = parser.parse_args(arguments)
    if unknown := set(options.models) - set(gpu_models.MODELS):
        parser.error(f"there is no model {min(unknown)!r}")
    if not (options.seconds > 0 and options.batches[0] > 0):
        parser.error("--seconds and --batches must be above 0")
    return options


def model_jobs(name, folder, prepared):
    """The jobs that a model's folder still needs, and those of them that make `model.hwx`."""
    if (folder / "model.hwx").exists():
        return [], ()
    fetch = () if prepared else (Job("model", ("fetch", name, folder)),)
    build = Job("model", ("build", name, folder), fetch)
    quantize, convert = (Job("model", (x, name, folder), (build,)) for x in ("quantize", "convert"))
    return [*fetch, build, quantize, convert], (quantize,)


def plan_jobs(options, work, device):
    """Returns all jobs by priority, the rows, and the job that verifies each profile."""
    jobs = []
    rows = []
    for name in options.models:
        model = work / name
        model.mkdir()
        for path in (options.prepared / name).glob("*") if options.prepared else ():
            (model / path.name).symlink_to(path.resolve())
        needed, quantized = model_jobs(name, model, options.prepared)
        for batch in options.batches:
            folder = work / f"{name} {batch}"
            export = Job("export", (model / "model.hwx", folder / "auto", batch, device), quantized)
            tune = Job("tune", (folder / "auto", device), (export,))
            rows.append(Row(name, batch, model, folder, export, tune))
        jobs += [*needed, rows[-len(options.batches)].export]
    rows.sort(key=lambda row: row.batch)
    firsts = rows[: len(options.models)]
    smallest = [row for row in firsts if row.name in gpu_models.SMALL_MODELS] or firsts[:1]
    sources = [row.model / "model.hwx" for row in smallest]
    after = tuple(job for row in smallest for job in row.export.after)
    profiles = {x: Job("profile", (x, sources, work / x, device), after) for x in PROFILES}
    later = [row.export for row in rows if row.export not in jobs]
    return [*profiles.values(), *jobs, *later, *(row.tune for row in rows)], rows, profiles


def time_rows(rows, device, rivals, deadline, notes):
    """At a larger batch, only the peers' best settings so far take part."""
    for index, row in enumerate(rows):
        left = deadline - time.monotonic()
        seconds = left * row.weight / sum(x.weight for x in rows[index:])
        seconds = min(left, 1.5 * seconds)  # most races end early
        if seconds < _LEAST_RACE_SECONDS or not (row.model / "expected.npy").exists():
            notes.append(f"{row}: no time was left, or the float model did not run")
            continue
        print(f"Timing {row}", file=sys.stderr, flush=True)
        gpu_models.write_batch(row.model, row.folder, row.batch)
        names = rivals
        if earlier := next((x for x in rows[:index] if x.name == row.name and x.ms), None):
            names = list(filter(None, (_fastest(earlier.ms, x) for x in gpu_race.SETTINGS)))
        expected = np.tile(np.load(row.model / "expected.npy").ravel(), row.batch)
        seconds = min(seconds, deadline - time.monotonic())
        row.ms, failures = gpu_race.race(
            [gpu_race.OURS, *names], row.folder, expected, device, seconds
        )
        notes += [f"{row}, {name}: {why}" for name, why in failures.items()]
        for name in names if earlier else ():
            repeated = earlier.ms[name] * row.batch / earlier.batch
            row.ms[f"{name}, {earlier.batch} at a time"] = repeated


def _fastest(ms, peer):
    return min((name for name in ms if name.startswith(peer)), key=ms.get, default=None)


def cells(row, peak):
    label = row.name + " (seeded)" * gpu_models.is_seeded(row.model)
    best = [_fastest(row.ms, peer) for peer in gpu_race.SETTINGS]
    others = [f"{row.ms[x]:.2f} ({x.partition(' ')[2]})" if x else "" for x in best]
    ours = row.ms.get(gpu_race.OURS)
    rival = min((row.ms[x] for x in best if x), default=None)
    kernel_ms = row.kernel_ms
    rate = kernel_ms and row.export.found["macs"] * row.batch / kernel_ms * 1e3
    gain = row.tune.found.get("gain")
    return (
        label,
        row.batch,
        *others,
        f"{ours:.2f}" if ours else "",
        f"{rival / ours:.1f}x" if ours and rival else "",
        f"{gain:.2f}x" + ", in part" * (not row.tune.found["complete"]) if gain else "",
        f"{kernel_ms:.2f}" if kernel_ms else "",
        f"{rate / peak:.1%}" if rate and peak else "",
    )


def verdict(job):
    if job.failure:
        return job.failure
    if "lacks" in job.found:
        return f"not supported: the device lacks {', '.join(job.found['lacks'])}"
    return ", ".join(["bit-exact", *job.found["checks"]])


def measure(options, work):
    """Returns whether no result was wrong, and anything was timed."""
    start = time.monotonic()
    device = choose_device(options.device)
    index = str(device.index)
    print(f"## {device.name}\n\nA {device.kind} device, profile `{device.profile}`\n", flush=True)
    peak = Job("peak", (index,))
    run_jobs([peak], start + _PEAK_ENDS * options.seconds)
    table(("Peak of", "GMAC/s"), ((name, f"{x / 1e9:,.1f}") for name, x in peak.found.items()))

    print("Exporting, verifying and tuning", file=sys.stderr, flush=True)
    jobs, rows, profiles = plan_jobs(options, work, index)
    run_jobs(jobs, start + _BUILDING_ENDS * options.seconds)
    table(("Profile", "Result"), ((name, verdict(job)) for name, job in profiles.items()))

    notes = [f"The peak: {peak.failure}"] if peak.failure else []
    for job in (job for job in jobs if job.name == "model" and job.failure):
        notes.append(f"{job.arguments[1]}, {job.arguments[0]}: {job.failure}")
    for row in rows:
        if job := next((x for x in (row.export, row.tune) if x.failure), None):
            notes.append(f"{row}, {job.name}: {job.failure}")
    verified = [row for row in rows if row.export.found.get("exact")]
    rivals = gpu_race.rivals(device, device == choose_device(None))
    time_rows(verified, device, rivals, start + options.seconds, notes)
    print("Median ms of a whole batch, from host array to host array\n")
    header = (
        "Model",
        "Batch",
        *gpu_race.SETTINGS,
        "hwexport",
        "Lead",
        "Tuning",
        "Kernels",
        "Of peak",
    )
    table(header, (cells(row, max(peak.found.values(), default=0)) for row in rows))
    print("".join(f"- {note}\n" for note in notes))
    print(f"It took {time.monotonic() - start:.0f} s.")
    is_wrong = any(job.found.get("exact") is False for job in jobs)
    return not is_wrong and any(gpu_race.OURS in row.ms for row in rows)


def main(arguments):
    """Returns the exit status."""
    options = parse(arguments)
    if options.prepare:
        from benchmarks import gpu_kit

        gpu_kit.prepare(options)
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the jobs are stopped too
    with tempfile.TemporaryDirectory() as work:
        try:
            return 0 if measure(options, Path(work)) else 1
        except hwexport.Error as error:
            print(f"error: {error}", file=sys.stderr)
            return error.exit_code

"""The GPU benchmark's steps. Each runs in a process of its own, so that it can be stopped.

`python -m benchmarks.gpu_jobs NAME ARGUMENTS` prints its findings as lines of JSON.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

_POLL_SECONDS = 0.05
_TUNING_SHARE = 0.5
"""Of a tuning job's time, the part for the search. The rest is for compiling the whole model."""


@dataclass(eq=False)
class Job:
    name: str
    arguments: tuple
    after: tuple = ()
    """The jobs that must succeed first."""
    found: dict = field(default_factory=dict)
    failure: str | None = "no time was left"

    def start(self, threads, seconds):
        """`seconds` is its fair share of the time. Only tuning heeds it."""
        arguments = json.dumps([seconds, *self.arguments], default=str)
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115 (`finish` closes it)
        self.process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.gpu_jobs", self.name, arguments],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env={"OPENBLAS_NUM_THREADS": str(threads), **os.environ},
            start_new_session=True,
        )

    def finish(self):
        """Stop it if it still runs, with the programs that it started."""
        code = self.process.poll()
        if code is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        with self._log as log:
            log.seek(0)
            lines = log.read().splitlines()
        for line in lines:
            with suppress(ValueError, TypeError):
                self.found |= json.loads(line)
        if code is None:
            self.failure = "its time ran out"
        else:
            self.failure = (lines or [f"exit status {code}"])[-1][:200] if code else None


def run_jobs(jobs, deadline, workers=None):
    """Run the jobs in parallel, the first that is ready first, until the clock `time.monotonic`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers = workers or min(cores, 12)
    waiting = list(jobs)
    running = []
    try:
        while (waiting or running) and (left := deadline - time.monotonic()) > 0:
            for job in [job for job in running if job.process.poll() is not None]:
                running.remove(job)
                job.finish()
            for job in [x for x in waiting if {*waiting, *running}.isdisjoint(x.after)]:
                if failed := next((x for x in job.after if x.failure), None):
                    job.failure = f"{failed.name}: {failed.failure}"
                    waiting.remove(job)
                elif len(running) < workers:
                    alike = sum(x.name == job.name for x in waiting)
                    job.start(max(cores // workers, 1), left * min(workers / alike, 1))
                    waiting.remove(job)
                    running.append(job)
            time.sleep(_POLL_SECONDS)
    finally:
        for job in running:
            job.finish()


def _say(**findings):
    print(json.dumps(findings), flush=True)


def peak(_, device):
    from benchmarks import gpu_peak
    from hwexport.targets.spirv.vulkan.devices import choose_device

    found = choose_device(device)
    for name, body in gpu_peak.kinds(found).items():
        _say(**{name: gpu_peak.rate(found, body)})


def model(_, step, name, folder):
    from benchmarks import gpu_models

    getattr(gpu_models, step)(name, Path(folder))


def _verify(folder, device, samples):
    import hwexport

    report = hwexport.verify(folder, samples=samples, device=device)
    _say(exact=report["passed"], checks=report["checks"])
    if not report["passed"]:
        sys.exit(f"MISMATCH in {report['mismatches']} of {samples} samples")


def profile(_, name, sources, folder, device):
    import hwexport
    from hwexport.targets.spirv.stored import read_plan
    from hwexport.targets.spirv.vulkan.devices import choose_device
    from hwexport.targets.table import open_export

    for source in sources:
        hwexport.spirv(source, folder, profile=name, device=device)
        needs = read_plan(open_export(Path(folder))[1]).needs
        if lacking := sorted(needs - choose_device(device).features):
            _say(lacks=lacking)
            return
        _verify(folder, device, 8)


def _time_kernels(folder, device):
    import numpy as np

    from hwexport.targets.spirv.runner import VulkanRunner
    from hwexport.targets.spirv.tuning import device_to_ourselves
    from hwexport.targets.table import open_export

    with VulkanRunner(open_export(Path(folder))[1], device) as runner, device_to_ourselves():
        if timer := runner.runtime.timer():
            times = []
            end = time.perf_counter() + 0.3
            while time.perf_counter() < end or len(times) < 2:
                times.append(timer().sum())
            _say(kernel_ms=np.median(times[1:]))


def export(_, source, folder, batch, device):
    import hwexport

    _say(macs=hwexport.spirv(source, folder, batch=batch, device=device)["macs"])
    _verify(folder, device, min(batch + 1, 3))
    _time_kernels(folder, device)


def tune(seconds, folder, device):
    """`tune` compares the whole model with the reference before it changes the export."""
    import hwexport

    report = hwexport.tune(folder, device=device, seconds=_TUNING_SHARE * seconds)
    gain = report["before_ms"] / report["after_ms"]
    _say(gain=gain, complete=report["complete"], changed=report["changed"])
    if report["changed"]:
        _time_kernels(folder, device)


if __name__ == "__main__":
    from hwexport.tools.libraries import load_cxx_runtime

    load_cxx_runtime()
    steps = {step.__name__: step for step in (peak, model, profile, export, tune)}
    steps[sys.argv[1]](*json.loads(sys.argv[2]))

"""Runs and times kernels that compute a fixed batch of samples, for any target."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np

from hwexport.bundle.results import BenchResult, KernelTime
from hwexport.ir.codecs import ModelCodec
from hwexport.ir.graph import Array
from hwexport.ir.model import Model
from hwexport.progress import working
from hwexport.targets.base import Runner

_BENCH_SECONDS = 1.0
_FEWEST_RUNS = 10
_MOST_KERNEL_RUNS = 100


class BatchRuntime(Protocol):
    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """The codes of one batch, in and out."""

    def reset(self) -> None: ...

    def close(self) -> None: ...


class BatchRunner(Runner):
    takes_narrow_codes = True

    def __init__(self, model: Model, runtime: BatchRuntime, batch: int) -> None:
        self.model = model
        self.runtime = runtime
        self.batch = batch
        self._codec = ModelCodec(model)

    def reset(self) -> None:
        self.runtime.reset()

    def close(self) -> None:
        self.runtime.close()

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """The last batch is filled up with copies of the last sample."""
        count = len(inputs[0])
        batch = self.batch
        if count == batch:
            return [y.reshape(batch, -1) for y in self.runtime.run(inputs)]
        results = []
        with working("Running", count) as advance:
            for start in range(0, count, batch):
                chosen: slice | Array = slice(start, start + batch)
                if start + batch > count:
                    chosen = np.arange(start, start + batch).clip(max=count - 1)
                outputs = self.runtime.run([x[chosen] for x in inputs])
                results.append([y.reshape(batch, -1) for y in outputs])
                advance(batch)
        return [np.concatenate(column)[:count] for column in zip(*results)]

    def infer(self, samples: Mapping[str, Array]) -> dict[str, Array]:
        """Exactly one batch, from float arrays to float arrays. This is what `bench` times."""
        return self._codec.decode(self.run(self._codec.encode(samples)))


def time_runs(
    runner: BatchRunner,
    timer: Callable[[], Array] | None,
    kernels: Sequence[KernelTime],
    device: str,
    profile: str,
) -> BenchResult:
    """`timer` runs again and gives the milliseconds of each of `kernels`."""
    model = runner.model
    generator = np.random.default_rng(0)
    times: list[float] = []
    kernel_ms = [None] * len(kernels)
    with working("Timing"):
        samples = {}
        for port, x in zip(model.inputs, model.graph.inputs):
            codes = generator.integers(x.bounds.min, x.bounds.max + 1, (runner.batch, *port.shape))
            samples[port.name] = port.decode(codes)
        runner.infer(samples)  # drivers compile at the first dispatch
        end = time.perf_counter() + _BENCH_SECONDS
        while (start := time.perf_counter()) < end or len(times) < _FEWEST_RUNS:
            runner.infer(samples)
            times.append(1e3 * (time.perf_counter() - start))
        if timer:
            kernel_ms = np.median([timer() for _ in times[:_MOST_KERNEL_RUNS]], 0).tolist()
    return BenchResult(
        device=device,
        profile=profile,
        batch=runner.batch,
        runs=len(times),
        latency_ms=float(np.median(times)),
        min_ms=min(times),
        kernels=[kernel.model_copy(update={"ms": ms}) for kernel, ms in zip(kernels, kernel_ms)],
    )

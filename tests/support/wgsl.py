"""Checks WGSL kernels on wgpu, without an export folder."""

import random
from contextlib import closing

import numpy as np

from hwexport.ir.batching import batched
from hwexport.ir.interpreter import run
from hwexport.ir.stimuli import stimuli
from hwexport.kernels.program import FusedGraph, build_program
from hwexport.targets.webgpu.adapters import choose_adapter
from hwexport.targets.webgpu.compiler import package, web_profile
from hwexport.targets.webgpu.renderer import render
from hwexport.targets.webgpu.runtime import WgpuRuntime
from tests.support.kernels import drawn_fusions, schedules_of


def check_wgsl(model, profile="mobile", batch=1, schedules=0, inputs=None, **choices):
    """`schedules` seeds a draw of any schedules, fusions and chaining. Returns the plan."""
    profile = web_profile(profile) if isinstance(profile, str) else profile
    stacked = batched(model.graph, batch)
    if schedules:
        r = random.Random(schedules)
        choices["schedules"] = {i: r.choice(x) for i, x in schedules_of(stacked, profile).items()}
        choices["fusions"] = r.choice([{}, drawn_fusions(stacked, profile, r)])
        choices["dispatch_cost"] = r.choice([None, -1, 1e9])
    program = build_program(FusedGraph.of(stacked), profile, render, **choices)
    plan, files = package(program, model, profile, batch)
    inputs = inputs or stimuli(model, 3 * batch)
    expected = run(model.graph, inputs)
    with closing(WgpuRuntime(files.__getitem__, plan, choose_adapter(None))) as runtime:
        for stop in range(batch, len(inputs[0]) + 1, batch):
            part = slice(stop - batch, stop)
            outputs = runtime.run([x[part] for x in inputs])
            for index, (found, truth) in enumerate(zip(outputs, expected, strict=True)):
                np.testing.assert_array_equal(found.ravel(), truth[part].ravel(), f"output {index}")
    return plan

"""What Mesa's compilers for real GPUs make of our kernels. These are static counts, not times."""

import numpy as np

import hwexport
from benchmarks import networks
from benchmarks.common import table
from hwexport.bundle.folder import read_hwx
from hwexport.kernels.gpu_costs import tile_of
from hwexport.kernels.program import FusedGraph, build_program
from hwexport.kernels.stages.windows import BlockStage
from hwexport.targets.spirv.compiler import compile_kernels
from hwexport.targets.spirv.renderer import render
from hwexport.targets.spirv.vulkan.devices import choose_device, choose_profile
from tests.support import machine_code, mesa
from tests.support.builder import Net

MODELS = "mobilenetv2", "resnet18"
EXPORTS = (
    ("amd:vangogh", "auto"),
    ("nv:172", "gpu"),
    ("adreno:740", "auto"),
    ("amd:navi31", "auto"),
    ("nv:172", "auto"),
)


def _estimate_ratios(graph, profile, kernels):
    """For each loop over a register tile: the cost model's instructions over the compiler's."""
    launches = build_program(FusedGraph.of(graph), profile, render).launches
    for launch, counts in zip(launches, kernels, strict=True):
        stage, *others = launch.stages
        if isinstance(stage, BlockStage) and not others and counts.dots:
            tile = tile_of(stage.problem, stage.schedule)
            if tile.iterations > stage.schedule.team:
                yield tile.instructions / len(counts.loop)


def measure(path, name):
    """This runs on the chip."""
    graph = read_hwx(path).graph
    profile = choose_profile(name, None)
    plan, files = compile_kernels(graph, profile)
    kernels = machine_code.compiled(plan, files, choose_device(None))
    *shares, spilling, failed = machine_code.summary(kernels).values()
    ratios = list(_estimate_ratios(graph, profile, kernels))
    matrices = ", matrices" if "cooperativeMatrix" in plan.needs else ""
    return (
        f"`{profile.name}`{matrices}",
        len(kernels),
        *(f"{share:.2f}" for share in shares),
        spilling + failed,
        f"{np.median(ratios):.2f}" if ratios else "",
    )


def main(work):
    mesa.install()

    def rows():
        for model in MODELS:
            (folder := work / model).mkdir()
            g = Net(model)
            source = g.save(getattr(networks, model)(g), folder)
            hwexport.quantize(source, folder / "model.hwx", calib=g.draw(16))
            for chip, profile in EXPORTS:
                counts = mesa.on_chip(chip, measure, folder / "model.hwx", profile)
                yield model, mesa.CHIPS[chip], *counts

    print("Static counts from Mesa's compilers. They are not times.\n")
    shares = "`dot_share`", "`without_dot`", "`narrow`"
    table(("Model", "Chip", "Profile", "Dispatches", *shares, "Spill or fail", "Estimate"), rows())

"""A plain Verilog test bench and a cocotb bench, with the vectors that they share."""

import numpy as np

from hwexport.ir.stimuli import stimuli
from hwexport.sim.loading import checksum_of
from hwexport.sim.memory_port import ERROR_PIN, SIMULATED_BASE, memory_pins
from hwexport.sim.ports import StreamPort
from hwexport.targets.base import ReferenceRunner
from hwexport.targets.hdl.integration.core import ExportedCore, filled
from hwexport.targets.hdl.integration.memory import memory_instance

_MOST_SAMPLES = 8
_CYCLES = 20_000
"""Samples are added while they take no more cycles than this, so that Icarus stays quick."""


def _keep(stream: StreamPort) -> str:
    last, full = (f"{stream.beat_bytes}'h{x:x}" for x in (stream.last_keep, stream.full_keep))
    return f"({stream.prefix}_tlast ? {last} : {full})"


def _faults(core: ExportedCore) -> list[str]:
    """The conditions on which the Verilog bench fails."""
    faults = [f"{port.prefix}_wrong" for port in core.all_outputs]
    faults += [f"{port.prefix}_{flag}" for port in core.inputs for flag in port.flags]
    faults += [ERROR_PIN] if core.figures.dram else []
    kept = (port for port in core.all_outputs if "tkeep" in port.pins)
    return faults + [f"{x.prefix}_tvalid && {x.prefix}_tkeep !== {_keep(x)}" for x in kept]


def _spacing(core: ExportedCore) -> int:
    """The cycles that a source must leave from one beat to the next."""
    return 1 if core.outputs[0].handshake else core.figures.ii_cycles


def _instance(core: ExportedCore, stream: StreamPort, seed: int) -> str:
    is_input = stream in core.all_inputs
    frames = "SAMPLES" if stream in (*core.inputs, *core.outputs) else 1
    kind = "source" if is_input else "sink"
    prefix = stream.prefix
    bits = 8 * stream.beat_bytes
    pins = ", ".join(f"{prefix}_{pin}" for pin in ("tdata", "tvalid", "tready", "tlast"))
    tied = ""
    pacing = _spacing(core) if is_input else int(stream.handshake)
    if not stream.handshake:  # one seed for all inputs, so that they pause together
        tied = f"  assign {prefix}_{'tready' if is_input else 'tlast'} = 1;\n"
        seed = 1
    flags = f", {prefix}_tuser" if is_input else f", {prefix}_done, {prefix}_wrong"
    if stream.flags:
        tied += f"  wire {', '.join(f'{prefix}_{flag}' for flag in stream.flags)};\n"
    if "tkeep" in stream.pins:
        driven = f" = {_keep(stream)}" if is_input else ""
        tied += f"  wire [{stream.beat_bytes - 1}:0] {prefix}_tkeep{driven};\n"
    file = f'{{VECTORS, "{core.top}_{prefix}.mem"}}'
    return (
        f"  wire [{bits - 1}:0] {prefix}_tdata;\n"
        f"  wire {prefix}_tvalid, {prefix}_tready, {prefix}_tlast{flags};\n{tied}"
        f"  {core.top}_tb_{kind} #({file}, {bits}, {stream.beats}, {frames}, {seed}, {pacing})\n"
        f"      {kind}_{prefix} (aclk, aresetn, {pins}{flags});\n"
    )


def bench_files(core: ExportedCore) -> dict[str, str]:
    interval = core.figures.ii_cycles
    latency = core.figures.latency_cycles
    top = core.top
    samples = min(max(_CYCLES // interval, 2), _MOST_SAMPLES)
    streams = [*core.inputs, *core.outputs]
    inputs = stimuli(core.model, samples)
    vectors = [*inputs, *ReferenceRunner(core.model).run(inputs)]
    limit = 8 * (samples * interval + latency) + 1000
    if core.loads:
        (image,) = core.loads.images
        streams += core.loads.weights, core.loads.checksum
        vectors += (np.frombuffer(data, np.uint8) for data in (image, checksum_of(image)))
        limit += 2 * len(image)
    files = {}
    for stream, codes in zip(streams, vectors):
        lines = (beat[::-1].tobytes().hex() + "\n" for beat in stream.pack(codes))
        files[f"tb/{top}_{stream.prefix}.mem"] = "".join(lines)
    pins = [f"{stream.prefix}_{pin}" for stream in streams for pin in (*stream.pins, *stream.flags)]
    instances = [_instance(core, x, seed) for seed, x in enumerate(streams, 1)]
    if dram := core.figures.dram:
        pins += memory_pins(dram.data_bits)
        instances.append(memory_instance(core))
    waking = max((port.waking_cycles or 0 for port in core.inputs), default=0)
    shared = {"top": top, "samples": samples, "limit": limit, "waking": waking}
    files[f"tb/{top}_tb.v"] = filled(
        "bench.v",
        **shared,
        sources=" ".join(core.sources),
        ends="\n".join(instances),
        pins=",\n".join(f"      .{pin}({pin})" for pin in ("aclk", "aresetn", *pins)),
        done=" && ".join(f"{port.prefix}_done" for port in core.all_outputs),
        wrong=" || ".join(_faults(core)),
    )
    if dram:
        files[f"tb/{top}_tb.v"] += filled("memory_bench.v", top=top)
    files[f"tb/test_{top}.py"] = filled(
        "bench.py.in",
        **shared,
        spacing=_spacing(core),
        sources=list(core.sources),
        memory=repr(dram and (dram.image, SIMULATED_BASE)),
        sizes={stream.prefix: stream.sample_bytes for stream in streams},
        inputs=[port.prefix for port in core.all_inputs],
        outputs=[port.prefix for port in core.all_outputs],
    )
    return files

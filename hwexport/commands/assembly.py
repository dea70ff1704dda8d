"""Puts together the files of an export folder: the target's own, and those that all have."""

from collections.abc import Callable
from typing import Any

from hwexport.bundle.folder import MODEL, README, REPORT, Files
from hwexport.bundle.manifest import (
    MANIFEST,
    JsonObject,
    Manifest,
    PortEntry,
    digest,
    manifest_type,
)
from hwexport.bundle.readme import readme
from hwexport.bundle.results import RecordedResults
from hwexport.ir import hwx
from hwexport.ir.model import Model
from hwexport.report.page import render
from hwexport.targets.base import Exported
from hwexport.targets.table import AnyTarget


def report_page(
    target: AnyTarget,
    manifest: Manifest[Any],
    model: Model,
    read: Callable[[str], bytes],
    results: RecordedResults,
) -> bytes:
    warnings = [*model.warnings, *target.warnings(manifest)]
    return render(manifest, model, target.report(manifest, read, results), warnings, results)


def assemble(
    target: AnyTarget, model: Model, exported: Exported[Any], options: JsonObject, configs: Files
) -> tuple[Manifest[Any], Files]:
    ports = zip((*model.inputs, *model.outputs), model.port_values)
    entries = [
        PortEntry.of(port, x, packing=packing)
        for (port, x), packing in zip(ports, exported.packings, strict=True)
    ]
    manifest = manifest_type(target.figures)(
        format="hwexport",
        version=model.format_version,
        target=target.name,
        options=options,
        top=exported.top,
        inputs=entries[: len(model.inputs)],
        outputs=entries[len(model.inputs) :],
        design=exported.figures,
        files={},
    )
    warnings = [*model.warnings, *target.warnings(manifest)]
    files = exported.files | configs
    files[MODEL] = hwx.dumps(model)
    files[README] = readme(manifest, target.title(manifest), warnings, exported.guide).encode()
    manifest.files = {name: digest(files[name]) for name in sorted(files)}
    files[REPORT] = report_page(target, manifest, model, files.__getitem__, RecordedResults())
    files[MANIFEST] = manifest.dumps()
    return manifest, files

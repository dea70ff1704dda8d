"""Puts together and writes an export folder: the target's own files, and those that all have."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hwexport.bundle.folder import MODEL, README, REPORT, Files, write_folder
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
from hwexport.commands.description import ModelDescription
from hwexport.commands.loading import add_manifest
from hwexport.ir import hwx
from hwexport.ir.model import Model
from hwexport.progress import working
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


def write_export(
    description: ModelDescription,
    target: AnyTarget,
    manifest: Manifest[Any],
    path: Path,
    files: Files,
    notes: Sequence[str] = (),
) -> None:
    """Write the folder, and make the model's description that of the export."""
    with working("Writing the export"):
        all_notes = [*write_folder(path, files), *notes]
    add_manifest(description, target, manifest)
    description.output = str(path)
    if manifest.top is not None:
        description.top = manifest.top
    if all_notes:
        description.notes = all_notes

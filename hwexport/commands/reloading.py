"""`weights`: puts a retrained model into a reloadable export, whose code stays as it is."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from hwexport.bundle.folder import REPORT, Export, Files, built_files, earlier_files
from hwexport.bundle.manifest import JsonObject, digest
from hwexport.bundle.results import RecordedResults, stored_in
from hwexport.commands.assembly import assemble, report_page, write_export
from hwexport.commands.description import ModelDescription
from hwexport.commands.loading import Given, is_hwx, load
from hwexport.config.gathering import recorded
from hwexport.config.options import ModelOptions
from hwexport.errors import InputError
from hwexport.ir.structure import first_difference, with_names_of
from hwexport.targets.table import AnyTarget, gather_options, open_export


def _inherited(export: Export[Any], given: ModelOptions) -> JsonObject:
    """The export's own model options, where none is given now."""
    stored = export.manifest.options
    names = ModelOptions.model_fields.keys() - given.model_fields_set - {"calib"}
    if given.calib is not None:
        names.discard("input_range")
    constants = stored.get("const")
    if "const" in names and isinstance(constants, dict):
        for name in (name for name, item in constants.items() if isinstance(item, str)):
            raise InputError(
                f"{export.path} does not record the values of --const {name}. Give --const again."
            )
    return {name: item for name, item in stored.items() if name in names}


def _options(export: Export[Any], given: Given) -> ModelOptions:
    own = gather_options(ModelOptions, given)
    inherited = gather_options(ModelOptions, _inherited(export, own))
    chosen = {name: getattr(own, name) for name in own.model_fields_set}
    return inherited.model_copy(update=chosen | {"reloadable": True})


def _check_code(target: AnyTarget, export: Export[Any], files: Files) -> None:
    old = {name: x for name, x in export.manifest.files.items() if target.is_code(name)}
    new = {name: digest(data) for name, data in files.items() if target.is_code(name)}
    for name in sorted(name for name in old | new if old.get(name) != new.get(name)):
        raise InputError(
            f"This hwexport would write another {name} than {export.path} has, so its weights "
            "would not suit that export. Use the version that made it, or export again."
        )


def weights(path: Path, source: Path, output: Path, given: Given) -> ModelDescription:
    target, export = open_export(path)
    if not export.model.graph.has_parameters:
        if export.manifest.options.get("reloadable"):
            raise InputError(f"The model in {path} has no weights or scales to replace.")
        raise InputError(
            f"{path} has its weights built in. Export it again with --reloadable, and that export "
            "can take others."
        )
    options = _options(export, given)
    earlier_files(output)  # refuses a folder that is not ours, before the slow work
    model, description, _ = load(source, options, given)
    if not model.graph.has_parameters:
        raise InputError(f"{source} was not quantized with --reloadable. Give the ONNX file.")
    if difference := first_difference(model, export.model):
        advice = "Only the values of weights can change; export this model anew."
        if not (is_hwx(source) or "reloadable" in export.manifest.options):
            advice += " Or, if the export's .hwx file was quantized with options, give them again."
        raise InputError(f"{source} does not have the structure of {path}: {difference}. {advice}")
    model = replace(model, graph=with_names_of(model.graph, export.model.graph))
    exported = target.reload(export, model)
    _check_code(target, export, exported.files)

    kept = {k: x for k, x in export.manifest.options.items() if k not in ("calib", "input_range")}
    layers = {k: x for k, x in kept.items() if k == "layers"}  # they hold the hardware's choices
    record = dict(sorted((kept | recorded(options) | layers).items()))
    manifest, files = assemble(target, model, exported, record, {})
    built = {name: export.read(name) for name in built_files(path) if (path / name).is_file()}
    if built:  # the bitstream holds no weights, so it serves the new export too
        results = RecordedResults(bitstream=stored_in(export.read(REPORT)).bitstream)
        files[REPORT] = report_page(target, manifest, model, files.__getitem__, results)
    edited = export.changed_files() if output.resolve() != path.resolve() else ()
    code = filter(target.is_code, edited)
    notes = [f"{path / name} has your edits, which {output} lacks" for name in code]
    write_export(description, target, manifest, output, files | built, notes)
    return description

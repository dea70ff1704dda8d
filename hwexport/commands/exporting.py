"""`quantize`, and the export command of each target."""

from pathlib import Path
from typing import NoReturn

from hwexport.bundle.folder import TRAINED_ONNX, earlier_files
from hwexport.commands.assembly import assemble, write_export
from hwexport.commands.description import ModelDescription
from hwexport.commands.loading import Given, is_hwx, load
from hwexport.commands.verification import verify
from hwexport.config.gathering import recorded
from hwexport.config.options import ModelOptions
from hwexport.errors import InputError
from hwexport.io.swap import write_file
from hwexport.ir import hwx
from hwexport.targets.table import TARGETS, AnyTarget, gather_options

_WIDTHS = "widths.toml"


def quantize(source: Path, path: Path, given: Given) -> ModelDescription:
    if not is_hwx(path):
        raise InputError(f"-o {path} must end in .hwx, which is how the other commands know it.")
    model, description, widths = load(source, gather_options(ModelOptions, given), given)
    if widths:
        description.config = str(path.with_suffix(f".{_WIDTHS}"))
        write_file(Path(description.config), widths.encode())
    write_file(path, hwx.dumps(model))
    description.output = str(path)
    return description


def _refuse_training(target: AnyTarget) -> NoReturn:
    able = " or ".join(f"`hwexport {x.name}`" for x in TARGETS.values() if x.trains)
    raise InputError(
        f"--train does not serve {target.noun}. Export with {able}, run `hwexport train`, and "
        f"export the {TRAINED_ONNX} that it writes, without --train."
    )


def export(target_name: str, source: Path, output: Path | None, given: Given) -> ModelDescription:
    target = TARGETS[target_name]
    path = Path(f"{source.stem}_{target.name}") if output is None else output
    options = gather_options(target.options, given)
    resolved = target.resolve(options, source)
    earlier_files(path)  # refuses a folder that is not ours, before the slow work
    if options.train and not target.trains:
        _refuse_training(target)
    model, description, widths = load(source, options, given)
    if model.training and not target.trains:
        _refuse_training(target)
    if model.states and not target.holds_state:
        raise InputError(
            f"{source} keeps the state {model.states[0].name!r} from sample to sample, which "
            f"{target.noun} cannot do. `hwexport run` runs the .hwx file itself."
        )
    configs = {_WIDTHS: widths.encode()} if widths else {}
    exported = target.export(model, resolved)
    manifest, files = assemble(target, model, exported, recorded(options), configs)
    write_export(description, target, manifest, path, files)
    if widths:
        description.config = str(path / _WIDTHS)
    if options.verify:
        description.verify = verify(path, device=options.verify_device)
    return description

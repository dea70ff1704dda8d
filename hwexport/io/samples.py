"""Reads the user's samples, in any of the accepted forms, and checks them against the ports."""

import io
import itertools
import math
import os
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hwexport.errors import InputError
from hwexport.io.sheets import read_rows
from hwexport.ir.graph import Array
from hwexport.ir.model import Port
from hwexport.ir.npy import DAMAGE, read_member

_PATHS = str, os.PathLike
TEXT_SUFFIXES = ".csv", ".tsv", ".txt"


@dataclass(frozen=True)
class UserSamples:
    arrays: dict[str, Array]
    """By input name, as [sample, *shape]."""
    in_batch_axis: bool
    """Whether the samples' axis replaced the model's batch axis of one. Results then do too."""
    source: str
    """For the start of a message."""

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def like(self, results: Array) -> Array:
        return results[:, 0] if self.in_batch_axis and results.shape[1:2] == (1,) else results


def _required(ports: Sequence[Port]) -> Sequence[Port]:
    """The ports that data must feed. Noise is optional, unless the model has no other input."""
    return [port for port in ports if not port.noise] or ports


def _places(sizes: Sequence[int], ports: Sequence[Port]) -> dict[int, str]:
    """The port for each unnamed tensor of a test set, which may also hold inputs that have none.

    Tensors and ports have the same order. Extra tensors are told by their size, if that is clear.
    """
    if len(sizes) == len(ports):
        return {index: port.name for index, port in enumerate(ports)}

    def matched(direction: int) -> dict[int, str]:
        left = list(ports[::-direction])
        found = {}
        for index in range(len(sizes))[::direction]:
            if left and sizes[index] == math.prod(left[-1].shape):
                found[index] = left.pop().name
        return {} if left else found

    return matched(1) if matched(1) == matched(-1) else {}


def _read_table(path: Path, port: Port) -> Array:
    rows = read_rows(path, port.name, math.prod(port.shape))
    return np.array(rows, np.float64).reshape(-1, *port.shape[port.shape[:1] == (1,) :])


def _read_test_sets(folder: Path, ports: Sequence[Port]) -> dict[str, Array]:
    import onnx
    from google.protobuf.message import DecodeError

    def numbered(paths: Any) -> list[Path]:
        return sorted(paths, key=lambda path: (len(path.name), path.name))

    columns: dict[str, list[Array]] = {}
    for case in numbered(folder.glob("test_data_set_*")) or [folder]:
        paths = numbered(case.glob("input_*.pb"))
        if not paths:
            raise InputError(f"{case} holds no input_0.pb, nor test_data_set_* folders that do.")
        tensors = []
        for path in paths:
            try:
                tensor = onnx.load_tensor(path)
                tensors.append((tensor.name, onnx.numpy_helper.to_array(tensor)))
            except (DecodeError, LookupError, TypeError, ValueError):
                raise InputError(f"{path} is not an ONNX tensor.") from None
        places = _places([array.size for _, array in tensors], _required(ports))
        names = {port.name for port in ports}
        for index, (name, array) in enumerate(tensors):
            if not name or (name not in names and len(tensors) == len(places)):
                name = places.get(index, f"input_{index}")
            columns.setdefault(name, []).append(array)
    for name, column in columns.items():
        if len({array.shape for array in column}) > 1:
            raise InputError(f"{folder}: the samples of {name!r} differ in shape.")
    return {
        n: np.concatenate(c) if c[0].shape[:1] == (1,) else np.stack(c) for n, c in columns.items()
    }


def _read(path: Path, ports: Sequence[Port], optional: Sequence[Port]) -> Array | dict[str, Array]:
    try:
        if path.is_dir():
            return _read_test_sets(path, ports)
        if path.suffix.lower() in TEXT_SUFFIXES:
            return _read_table(path, _only(ports, str(path)))
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:  # other arrays, such as labels, are left unread
            names = {name.removesuffix(".npy"): name for name in loaded.zip.namelist()}
            wanted = {port.name for port in (*ports, *optional)}
            return {
                key: read_member(loaded.zip, name) if key in wanted else np.empty(0)
                for key, name in names.items()
            }
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from None
    except DAMAGE:
        raise InputError(
            f"{path} is damaged, or holds no arrays of numbers. Give an .npz, .npy or .csv file, "
            "or a folder of ONNX test data."
        ) from None


def _only(ports: Sequence[Port], source: str) -> Port:
    ports = _required(ports)
    if len(ports) > 1:
        names = [port.name for port in ports]
        raise InputError(
            f"{source} can feed one input, and the model has {names}. Give an .npz file."
        )
    return ports[0]


def _shaped(array: Array, port: Port, source: str) -> tuple[Array, bool]:
    """The samples as [sample, *shape], and whether their axis replaced the batch axis."""
    batched = port.shape[:1] == (1,)
    sample = port.shape[batched:]
    if array.ndim and array.shape[1:] in (sample, port.shape):
        return array.reshape(len(array), *port.shape), batched and array.shape[1:] == sample
    if array.shape in (sample, port.shape):
        return array.reshape(1, *port.shape), batched
    hint = ""
    if array.ndim == len(sample) + 1 <= 7:
        for axes in itertools.permutations(range(array.ndim)):
            if tuple(array.shape[axis] for axis in axes[1:]) == sample:
                hint = f" A transpose would fix it: numpy.transpose(x, {axes})."
                break
    if not hint and array.ndim and math.prod(array.shape[1:]) == math.prod(sample):
        hint = " The number of elements is right, so a reshape may fix it."
    wanted = ", ".join(["samples", *map(str, sample)])
    raise InputError(
        f"{source}: input {port.name!r} needs shape ({wanted}), and has {array.shape}.{hint}"
    )


def check_values(array: Array, port: Port, source: str, whole: tuple[int, int] | None) -> None:
    where = f"{source}: input {port.name!r}"
    if array.dtype.kind not in "fiub":
        raise InputError(f"{where} needs real numbers, and has {array.dtype.name}.")
    if not len(array):
        raise InputError(f"{where} needs at least one sample, and has none.")
    if not np.isfinite([array.min(), array.max()]).all():
        index = next(n for n, sample in enumerate(array) if not np.isfinite(sample).all())
        raise InputError(f"{where} needs finite values, and sample {index} has NaN or infinity.")
    if port.noise == "uniform" and not whole and not 0 <= array.min() <= array.max() <= 1:
        raise InputError(
            f"{where} needs uniform noise from 0 to 1, and has values from {array.min()} to "
            f"{array.max()}. Leave it out to have it filled from a seed."
        )
    if whole:
        fractional = array.dtype.kind == "f" and np.any(array != np.rint(array))
        if fractional or array.min().item() < whole[0] or array.max().item() > whole[1]:
            raise InputError(
                f"{where} needs integers from {whole[0]} to {whole[1]}, and has "
                f"{'fractions' if fractional else 'values'} from {array.min()} to {array.max()}."
            )


def load_samples(
    given: Any,
    ports: Sequence[Port],
    integers: Mapping[str, tuple[int, int]],
    optional: Sequence[Port] = (),
) -> UserSamples:
    """As `shaped_samples`, with the values checked. `integers` has the range of integer inputs."""
    samples = shaped_samples(given, ports, optional)
    for port in (port for port in (*ports, *optional) if port.name in samples.arrays):
        check_values(samples.arrays[port.name], port, samples.source, integers.get(port.name))
    return samples


def shaped_samples(given: Any, ports: Sequence[Port], optional: Sequence[Port] = ()) -> UserSamples:
    """From a path, a mapping of arrays or one array.

    The result lacks the noise ports and the `optional` ones that the data has no array for.
    """
    from_file = isinstance(given, _PATHS)
    source = str(given) if from_file else "The data"
    found = _read(Path(given), ports, optional) if from_file else given
    if not isinstance(found, Mapping):
        found = {_only(ports, source).name: found}
    if missing := [port.name for port in _required(ports) if port.name not in found]:
        raise InputError(
            f"{source} needs arrays named {missing}, and has {list(found)}. Name each after its "
            f"input, as in numpy.savez(file, **{{{missing[0]!r}: samples}})."
        )
    arrays = {}
    forms = []
    for port in (*ports, *optional):
        if port.name not in found:
            continue
        try:
            array = np.asarray(found[port.name])
        except ValueError:
            raise InputError(f"{source}: the samples of {port.name!r} differ in shape.") from None
        if array.size == 0:
            array = np.empty((0, *port.shape))
        arrays[port.name], in_batch_axis = _shaped(array, port, source)
        forms.append(in_batch_axis)
    if len(arrays) > 1 and len({len(array) for array in arrays.values()}) > 1:
        counts = ", ".join(f"{name!r} has {len(array)}" for name, array in arrays.items())
        raise InputError(f"{source}: all inputs need the same number of samples, but {counts}.")
    return UserSamples(arrays, any(forms), source)


def npz_bytes(arrays: Mapping[str, Array]) -> bytes:
    """As `numpy.savez`, which cannot take every name as a keyword."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    return buffer.getvalue()

"""Tensors in .npy, .npz and .safetensors files. Nothing is ever unpickled."""

from __future__ import annotations

import functools
import math
import os
import re
import shlex
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from .arrays import DTYPE_NAMES, NUMPY_DTYPES, Array
from .dtypes import COMPLEX, DTYPES, FLOAT8, NOT_IN_NUMPY
from .errors import BadInput, did_you_mean
from .quoting import one_line
from .schema import MAX_RANK
from .system.atomic import replacing, require_writable
from .system.memory import check_fits
from .system.requirements import require_recent

if TYPE_CHECKING:
    from zipfile import ZipFile

SUFFIXES = (".npy", ".npz", ".safetensors")
_MOST_NAMES_SHOWN = 20
_LONGEST_HEADER = 10_000  # of an .npy file, as in NumPy
_LFS_POINTER = b"version https://git-lfs"
_SAFETENSORS_DTYPES = {d.safetensors_type: d.name for d in DTYPES.values() if d.safetensors_type}


@dataclass(frozen=True)
class TensorFile:
    """A file, and perhaps the name of one tensor in it."""

    path: Path
    name: str | None = None

    @staticmethod
    def named(word: str) -> TensorFile | None:
        """Reads `x.npy` or `d.npz:name`; None if the word names no tensor file."""
        match = re.fullmatch(r"(?is)([^\0]*?\.(?:npy|npz|safetensors))(?::(.*))?", word)
        return TensorFile(Path(os.path.expanduser(match[1])), match[2] or None) if match else None

    @property
    def is_archive(self) -> bool:
        return _suffix(self.path) != ".npy"

    def __str__(self) -> str:
        return one_line(str(self.path) if self.name is None else f"{self.path}:{self.name}")


def _suffix(path: Path) -> str:
    return "." + path.name.rpartition(".")[2].lower() if "." in path.name else ""


def shape_problem(shape: Sequence[int], dtype: np.dtype[Any]) -> str | None:
    """Why no array can have this shape, as the rest of a sentence about it."""
    if len(shape) > MAX_RANK:
        return f"has {len(shape)} dims, but the limit on rank is {MAX_RANK}"
    if min(shape, default=0) < 0:
        return f"has a negative size, {min(shape)}"
    if math.prod(size or 1 for size in shape) * dtype.itemsize >= 2**63:
        return "is past the limit on memory: its sizes and strides do not fit 64 bits"
    return None


def tensor_names(path: Path) -> list[str]:
    """What an .npz file holds, in its own order, or a .safetensors file, in sorted order."""
    with _archive(path) as (names, _, _):
        return names


def load_tensor(file: TensorFile) -> Array:
    """A writable array in this machine's byte order. Fortran order is kept."""
    if file.is_archive:
        with _archive(file.path) as (names, _, read):
            return read(_pick(file, names))
    if file.name is not None:
        raise BadInput(f"{file}: an .npy file holds one tensor, which has no name")
    with _reading(file.path), file.path.open("rb") as stream:
        return _read_npy(stream, file.path.stat().st_size, file)


def load_tensors(path: Path) -> dict[str, Array]:
    """All of an archive, in the order of `tensor_names`."""
    with _archive(path) as (names, size, read):
        check_fits(size, f"{path}: unpacked, it")
        return {name: read(name) for name in names}


@contextmanager
def _archive(path: Path) -> Iterator[tuple[list[str], int, Callable[[str], Array]]]:
    """The names, the size of all the tensors, and a function that reads one."""
    with _reading(path):
        if _suffix(path) == ".safetensors":
            from safetensors import safe_open

            opener: Any = safe_open
            with opener(path, framework="np") as archive:
                read = functools.partial(_read_safetensors, archive, path)
                yield list(archive.keys()), path.stat().st_size, read
            return

        import zipfile

        with zipfile.ZipFile(path) as npz:
            members = [each for each in npz.infolist() if each.filename.endswith(".npy")]
            names = [each.filename.removesuffix(".npy") for each in members]
            size = sum(each.file_size for each in members)
            yield names, size, functools.partial(_read_member, npz, path)


def _pick(file: TensorFile, names: list[str]) -> str:
    if file.name in names:
        return file.name
    if not names:
        raise BadInput(f"{file.path}: it holds no tensors")
    if file.name is None and len(names) == 1:
        return names[0]
    listed = ", ".join(map(one_line, names[:_MOST_NAMES_SHOWN]))
    if len(names) > _MOST_NAMES_SHOWN:
        listed += f" and {len(names) - _MOST_NAMES_SHOWN} more"
    if file.name is None:
        example = shlex.quote(str(TensorFile(file.path, names[0])))
        raise BadInput(f"{file}: it holds {listed}; name one, as in {example}")
    advice = did_you_mean(file.name, map(one_line, names))
    raise BadInput(f"{file.path}: it holds no '{one_line(file.name)}', only {listed}{advice}")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        is_regular = stat.S_ISREG(path.stat().st_mode)
    except OSError as error:
        cause = "there is no such file" if isinstance(error, FileNotFoundError) else error.strerror
        raise BadInput(f"{one_line(str(path))}: {cause}") from None
    if not is_regular:
        raise BadInput(f"{path}: it is not a regular file")
    try:
        yield
    except (BadInput, MemoryError):
        raise
    except PermissionError as error:
        raise BadInput(f"{path}: permission to read it is denied") from error
    except Exception as error:  # zipfile, zlib, tokenize and safetensors each raise their own
        require_recent()  # an old safetensors fails on sound files
        with suppress(OSError), path.open("rb") as stream:
            if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise BadInput(
                    f"{path}: it is a pointer; `git lfs pull` fetches the data"
                ) from None
        raise BadInput(f"{path}: it is damaged, or not a {_suffix(path)} file: {error}") from error


def _check_header(file: TensorFile, shape: Sequence[int], dtype: np.dtype[Any]) -> int:
    """The size in bytes of a tensor that may be loaded."""
    if dtype.hasobject:
        raise BadInput(f"{file}: it holds pickled Python objects, which are never opened")
    if dtype == np.dtype("V2"):
        raise BadInput(f"{file}: it holds untyped 2-byte items; store bfloat16 in .safetensors")
    if dtype == np.dtype("V1"):
        raise BadInput(f"{file}: it holds untyped 1-byte items; store float8 in .safetensors")
    if dtype.newbyteorder("=") not in DTYPE_NAMES and dtype not in DTYPE_NAMES:
        raise _unknown_dtype(file, str(dtype))
    if problem := shape_problem(shape, dtype):
        raise BadInput(f"{file}: it {problem}")
    return math.prod(shape) * dtype.itemsize


def _unknown_dtype(file: TensorFile, dtype: str) -> BadInput:
    is_safetensors = _suffix(file.path) == ".safetensors"
    known = _SAFETENSORS_DTYPES.values() if is_safetensors else NUMPY_DTYPES.keys()
    return BadInput(f"{file}: its dtype is {dtype}, not one of {', '.join(known)}")


def _read_member(archive: ZipFile, path: Path, name: str) -> Array:
    from zipfile import ZIP_DEFLATED, ZIP_STORED

    file, member = TensorFile(path, name), archive.getinfo(f"{name}.npy")
    if member.compress_type not in (ZIP_STORED, ZIP_DEFLATED):  # others unpack with no bound
        raise BadInput(f"{file}: it is not compressed as NumPy does it; use np.savez_compressed")
    with archive.open(member) as stream:
        return _read_npy(stream, member.file_size, file)


def _read_npy(stream: IO[bytes], length: int, file: TensorFile) -> Array:
    npy: Any = np.lib.format
    major, minor = npy.read_magic(stream)
    if (major, minor) > (3, 0):
        raise BadInput(f"{file}: it is in version {major}.{minor} of .npy; the newest known is 3.0")
    start = stream.tell()
    if (header := int.from_bytes(stream.read(2 if major == 1 else 4), "little")) > _LONGEST_HEADER:
        raise BadInput(f"{file}: its header has {header:,} bytes; the limit is {_LONGEST_HEADER:,}")
    stream.seek(start)
    # Version 3 differs from 2 only in how field names are encoded.
    read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
    try:
        shape, _, dtype = read_header(stream)
    except MemoryError:  # which is how Python's parser says it
        raise BadInput(f"{file}: it is damaged: its header nests too deep") from None
    promised, held = _check_header(file, shape, dtype), length - stream.tell()
    if promised > held:
        raise BadInput(f"{file}: it is cut short, with {held:,} of {promised:,} bytes of data")
    check_fits(promised, str(file))
    stream.seek(0)
    return _plain(npy.read_array(stream, allow_pickle=False))


def _read_safetensors(archive: Any, path: Path, name: str) -> Array:
    file, entry = TensorFile(path, name), archive.get_slice(name)
    if entry.get_dtype() not in _SAFETENSORS_DTYPES:
        raise _unknown_dtype(file, entry.get_dtype())
    dtype = NUMPY_DTYPES[_SAFETENSORS_DTYPES[entry.get_dtype()]]
    check_fits(_check_header(file, entry.get_shape(), dtype), str(file))
    if dtype.name in FLOAT8:  # for which the library looks in NumPy itself
        return _stored_bytes(path, name).view(dtype).reshape(entry.get_shape())
    return _plain(archive.get_tensor(name))


def _stored_bytes(path: Path, name: str) -> Array:
    """Of a safetensors file whose header the library has validated."""
    import json

    with path.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        start, end = header[name]["data_offsets"]
        return np.fromfile(stream, np.uint8, end - start, offset=start)


def _plain(array: Array) -> Array:
    array = array if array.flags.writeable else array.copy()
    if array.dtype == np.bool_:  # in C, any byte but 0 and 1 is undefined
        np.minimum(array.view(np.uint8), 1, out=array.view(np.uint8))
    if array.dtype.isnative:
        return array
    return array.byteswap(inplace=True).view(array.dtype.newbyteorder("="))


def check_target(path: Path, dtypes: Iterable[str] = ()) -> None:
    """Refuses a path that could not take tensors of these dtypes, before any work is done."""
    dtypes = list(dtypes)
    suffix = _suffix(path)
    if suffix not in SUFFIXES:
        cause = "its name must end in .npy, .npz or .safetensors"
    elif path.exists() and not path.is_file():
        cause = "it is not a regular file"
    elif suffix != ".safetensors" and (lacking := [n for n in dtypes if n in NOT_IN_NUMPY]):
        cause = f"{suffix} has no {lacking[0]}; use .safetensors"
    elif suffix == ".safetensors" and any(name in COMPLEX for name in dtypes):
        cause = "complex tensors go in .npy or .npz"
    elif suffix == ".npy" and len(dtypes) > 1:
        cause = f".npy holds one tensor, not {len(dtypes)}; use .npz or .safetensors"
    else:
        require_writable(path)
        return
    raise BadInput(f"cannot save to {path}: {cause}")


def save_tensors(path: Path, tensors: Mapping[str, Array]) -> None:
    """Writes the whole file or leaves it as it was."""
    check_target(path, [array.dtype.name for array in tensors.values()])
    if not tensors and _suffix(path) == ".npy":
        raise BadInput(f"cannot save to {path}: there is no tensor; use .npz or .safetensors")
    with replacing(path) as stream:
        _write(stream, _suffix(path), tensors)


def _write(stream: IO[bytes], suffix: str, tensors: Mapping[str, Array]) -> None:
    if suffix == ".npy":
        # Given a real file, NumPy writes to it in C, and loses the cause of a failure.
        sink: Any = SimpleNamespace(write=stream.write)
        np.save(sink, next(iter(tensors.values())), allow_pickle=False)
    elif suffix == ".npz":
        import zipfile

        # np.savez would take a tensor named `file` for its own argument.
        with zipfile.ZipFile(stream, "w") as archive:
            for name, array in tensors.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
    else:
        from safetensors.numpy import save

        # The library reads raw memory, whatever the strides.
        stream.write(save({name: np.asarray(array, order="C") for name, array in tensors.items()}))

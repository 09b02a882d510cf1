"""The members of a zip file that PyTorch wrote, as bytes, JSON or arrays."""

from __future__ import annotations

import contextlib
import io
import json
import math
import mmap
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opforge.core.arrays import NUMPY_DTYPES, Array
from opforge.core.errors import BadInput
from opforge.core.schema import MAX_RANK
from opforge.core.system.memory import check_fits

MOST_JSON_BYTES = 256 << 20
MOST_GROWTH = 100  # in unpacking; weights hardly compress, and PyTorch does not try
ALWAYS_UNPACKED = 16 << 20
MAPPED_FROM = 32 << 20  # a smaller file is read, and so may change once it is open
_JSON_GROWTH = 8  # as Python objects
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_CHUNK = 1 << 20


class Damage(Exception):
    """What is wrong with an archive's contents."""


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Reports data that lacks the expected structure, whichever access trips over it."""
    try:
        yield
    except BadInput:
        raise
    except (Damage, LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise BadInput(f"{name} is damaged: {cause[:200]}; export it again") from error


class Archive:
    """Members are named without the folder that holds them all."""

    def __init__(self, name: str, contents: bytes | mmap.mmap, descriptor: int | None = None):
        self.name = name
        self._contents = contents
        self._file = None if descriptor is None else io.FileIO(os.dup(descriptor))
        self._stamp = self._current_stamp()
        self._unpacked: dict[str, bytes] = {}
        self._verified: set[str] = set()
        try:
            with zipfile.ZipFile(self._file or io.BytesIO(contents)) as listing:
                entries = [entry for entry in listing.infolist() if not entry.is_dir()]
                if min(entry.header_offset for entry in listing.infolist()) != 0:
                    raise ValueError  # the index is that of a zip file inside this one
        except (zipfile.BadZipFile, NotImplementedError, ValueError, IndexError, OSError):
            raise BadInput(
                f"{name} is truncated or damaged: it starts as a zip archive, but has no readable "
                "index; copy or export it again"
            ) from None
        self._entries = {e.filename.partition("/")[2] or e.filename: e for e in entries}
        unpacked = sum(e.file_size for e in entries if e.compress_type != zipfile.ZIP_STORED)
        if unpacked > max(ALWAYS_UNPACKED, MOST_GROWTH * len(contents)):
            raise BadInput(
                f"{name} unpacks to {unpacked:,} bytes, but the limit is {MOST_GROWTH} times its "
                "size; use the uncompressed file that torch.export.save wrote"
            )
        check_fits(unpacked, f"{name}: unpacking it")

    @staticmethod
    def open(path: Path) -> Archive:
        with path.open("rb") as stream:
            if os.fstat(stream.fileno()).st_size < MAPPED_FROM:
                return Archive(str(path), stream.read())
            mapped = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
            return Archive(str(path), mapped, stream.fileno())

    def __del__(self) -> None:
        if file := getattr(self, "_file", None):
            file.close()

    def __contains__(self, member: str) -> bool:
        return member in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def require_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise BadInput(f"{self.name} was overwritten while its weights were in use; reload it")

    def release(self) -> None:
        """Gives back the pages of a mapped file, which are read again when they are next used."""
        if isinstance(self._contents, mmap.mmap):
            self._contents.madvise(mmap.MADV_DONTNEED)

    def is_empty(self, member: str) -> bool:
        return not self._entry(member).file_size

    def read(self, member: str) -> bytes:
        self.verify(member)
        return bytes(self._view(member))

    def json(self, member: str) -> Any:
        if (size := self._entry(member).file_size) > MOST_JSON_BYTES:
            limit = f"the limit is {MOST_JSON_BYTES >> 20} MB"
            raise BadInput(f"{self.name}: {member} has {size:,} bytes, but {limit}")
        check_fits(size * _JSON_GROWTH, f"{self.name}: reading {member}")
        try:
            return json.loads(self.read(member))
        except (ValueError, RecursionError) as error:
            raise Damage(f"{member} is not JSON ({error})") from None

    def array(
        self, member: str, dtype: str, shape: Sequence[int], strides: Sequence[int], offset: int
    ) -> Array:
        """Read-only, and in place where it can be. Strides and offset count elements."""
        numbers = [*shape, *strides, offset]
        if len(shape) > MAX_RANK:
            raise BadInput(f"{self.name}: {member} has {len(shape)} dims; the limit is {MAX_RANK}")
        if len(shape) != len(strides) or not all(type(n) is int and n >= 0 for n in numbers):
            raise Damage(f"{member} has the shape {list(shape)} and the strides {list(strides)}")
        kind, stored = NUMPY_DTYPES[dtype], self._view(member)
        if 0 in shape:
            array = np.empty(shape, kind)
        else:
            last = offset + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
            if (needed := (last + 1) * kind.itemsize) > len(stored):
                promised = f"{dtype}{list(shape)} takes {needed:,}"
                raise Damage(f"{member} holds {len(stored):,} bytes, but its {promised}")
            if (size := math.prod(shape) * kind.itemsize) > needed:
                check_fits(size, f"{self.name}: {member}")
            steps = [step * kind.itemsize * (n > 1) for n, step in zip(shape, strides, strict=True)]
            array = np.ndarray(shape, kind, stored, offset * kind.itemsize, steps)
        array.flags.writeable = False
        return array

    def verify(self, member: str) -> None:
        """Compares its checksum, without making the pages of a mapped file resident."""
        entry = self._entry(member)
        if member in self._verified or not entry.CRC:  # PyTorch can be told to write none
            return
        if self._file and entry.compress_type == zipfile.ZIP_STORED:
            start, end = self._extent(member)
            checksum, chunks = 0, range(start, end, _CHUNK)
            for at in chunks:
                chunk = os.pread(self._file.fileno(), min(_CHUNK, end - at), at)
                checksum = zlib.crc32(chunk, checksum)
        else:
            checksum = zlib.crc32(self._view(member))
        if checksum != entry.CRC:
            raise Damage(f"{member} fails its checksum")
        self._verified.add(member)

    def _current_stamp(self) -> tuple[int, int] | None:
        status = self._file and os.fstat(self._file.fileno())
        return (status.st_size, status.st_mtime_ns) if status else None

    def _entry(self, member: str) -> zipfile.ZipInfo:
        if member not in self._entries:
            raise Damage(f"it has no {member}")
        return self._entries[member]

    def _extent(self, member: str) -> tuple[int, int]:
        entry = self._entry(member)
        at = entry.header_offset
        header = self._contents[at : at + _LOCAL_HEADER.size] if at >= 0 else b""
        if len(header) < _LOCAL_HEADER.size or not header.startswith(b"PK\x03\x04"):
            raise Damage(f"{member} is not where the index says")
        start = at + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(header)[1:])
        if start + entry.compress_size > len(self._contents):
            raise Damage(f"{member} is said to run past the end of the file")
        return start, start + entry.compress_size

    def _view(self, member: str) -> memoryview:
        entry = self._entry(member)
        view = memoryview(self._contents)[slice(*self._extent(member))]
        if entry.flag_bits & 1:
            raise Damage(f"{member} is encrypted")
        if entry.compress_type == zipfile.ZIP_DEFLATED:
            if member not in self._unpacked:
                try:
                    unpacker = zlib.decompressobj(-zlib.MAX_WBITS)
                    self._unpacked[member] = unpacker.decompress(view, entry.file_size + 1)
                except zlib.error as error:
                    raise Damage(f"{member} cannot be unpacked ({error})") from None
            view = memoryview(self._unpacked[member])
        elif entry.compress_type != zipfile.ZIP_STORED:
            raise Damage(f"{member} is compressed in a way that PyTorch does not read")
        if len(view) != entry.file_size:
            raise Damage(f"{member} does not hold the {entry.file_size:,} bytes that it promises")
        return view

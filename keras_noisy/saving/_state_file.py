"""Stores a nested state in HDF5, as a JSON manifest and raw arrays, with no pickle.

The dataset `manifest` holds `{"kind", "format_version", "state"}` as UTF-8 JSON. In the state, an
array is `{"__array__": dataset, "dtype", "shape", "crc32"}`, and its dataset holds its bytes. The
dataset `manifest_crc32` holds the manifest's checksum in decimal.
"""

import contextlib
import functools
import json
import math
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

import h5py
import numpy as np

from keras_noisy._common import paths
from keras_noisy.saving import _limits as limits
from keras_noisy.saving import _migrate

_PIECE_BYTES = 1 << 24
# What HDF5, JSON and NumPy raise for contents that are not what they should be.
_SIGNS_OF_DAMAGE = (OSError, KeyError, ValueError, TypeError, AttributeError, RuntimeError)


class DamagedFileError(ValueError, OSError):
    """It is an `OSError` too, since that makes `BackupAndRestore` try the backup before."""


class OtherKindError(ValueError):
    """The file is whole, and holds something else."""


class ByteRows:
    """A uint8 matrix given as one encoded `bytes` for each row. It is written piece by piece."""

    def __init__(self, rows: list[bytes], decode: Callable[[bytes], bytes]) -> None:
        self.rows = rows
        self.decode = decode
        self.dtype = np.dtype(np.uint8)
        self.shape = (len(rows), len(decode(rows[0])) if rows else 0)


def write_state(path: paths.PathLike, kind: str, state: Any) -> None:
    """Writes nested dicts and lists of JSON values, arrays and `ByteRows`."""
    contents = {"kind": kind, "format_version": _migrate.FORMAT_VERSION, "state": state}
    try:
        # Through a Python file, a full disk is an ordinary OSError.
        with open(path, "w+b") as stream, h5py.File(stream, "w") as file:
            manifest = json.dumps(contents, default=functools.partial(_write_array, file)).encode()
            _require_readable(manifest)
            file["manifest"] = np.frombuffer(manifest, np.uint8)
            file["manifest_crc32"] = np.frombuffer(b"%d" % zlib.crc32(manifest), np.uint8)
    except SystemError as error:  # As h5py reports a failed write on Python 3.13.
        if isinstance(error.__cause__, OSError):
            raise error.__cause__ from None
        raise


def read_state(source: paths.PathLike | IO[bytes], kind: str, *, label: str | None = None) -> Any:
    """Reads what `write_state` wrote in this or an earlier release, and returns today's format.

    Args:
        source: A path, or an open file.
        kind: What the file must hold.
        label: The file's name in errors. It defaults to `source`.

    Raises:
        ValueError: If the file is cut short, damaged, of another kind or of a later version, or
            if it declares more data than it holds.
    """
    label = label or str(source)
    with contextlib.ExitStack() as opened:
        if isinstance(source, str | os.PathLike):
            source = opened.enter_context(paths.local_copy(source))
        with _reporting_damage(label, kind):
            file = opened.enter_context(h5py.File(source, "r"))
            if "manifest" not in file:
                raise OtherKindError(f"'{label}' is not a keras_noisy {kind} file.")
            manifest = _Manifest(file)
        if manifest.kind != kind:
            raise OtherKindError(f"'{label}' is not a keras_noisy {kind} file.")
        _migrate.require_known_format(f"'{label}'", manifest.version)
        with _reporting_damage(label, kind):
            return _migrate.migrate_state(kind, manifest.version, manifest.read_state())


def read_archived_state(path: paths.PathLike, member: str, kind: str) -> Any:
    """As `read_state`, for a state file that is a `member` of the zip archive at `path`."""
    with contextlib.ExitStack() as opened:
        local = opened.enter_context(paths.local_copy(path))
        try:
            archive = opened.enter_context(zipfile.ZipFile(local))
            entry = archive.getinfo(member)
            limits.check_member(entry, archive_size=local.stat().st_size)
            stream = opened.enter_context(archive.open(entry))
            if entry.compress_type != zipfile.ZIP_STORED:
                # HDF5 seeks back and forth, and each step back would unpack from the start.
                unpacked = opened.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(stream, unpacked)
                stream = unpacked
            return read_state(stream, kind, label=str(path))
        except (limits.LimitError, zipfile.BadZipFile, zlib.error, EOFError, KeyError) as error:
            raise _damaged(str(path), kind, error) from error


class _Manifest:
    """The manifest of an open state file, checked against its limits and its checksum."""

    def __init__(self, file: h5py.File) -> None:
        self._file = file
        limits.check_datasets(file, ["manifest"])
        limits.check_manifest_size(len(file["manifest"]))
        self._text = file["manifest"][()].tobytes()
        has_checksum = "manifest_crc32" in file
        if has_checksum:
            limits.check_datasets(file, ["manifest_crc32"])
            _verify("the manifest", self._text, int(file["manifest_crc32"][()].tobytes()))
        self._array_names: list[str] = []
        try:
            contents = json.loads(self._text, object_hook=self._note_array)
        except RecursionError:
            raise limits.nesting_error() from None
        limits.check_nesting(contents)
        self.kind: str = contents["kind"]
        self.version = int(contents["format_version"])
        if not (has_checksum or _migrate.may_lack_checksum(self.version)):
            raise ValueError("the checksum of the manifest is missing")

    def read_state(self) -> Any:
        """Returns the state, with each array in the place of its reference."""
        limits.check_datasets(self._file, self._array_names)
        return json.loads(self._text, object_hook=self._read_array)["state"]

    def _note_array(self, entry: dict[str, Any]) -> dict[str, Any]:
        if "__array__" in entry:
            self._array_names.append(entry["__array__"])
        return entry

    def _read_array(self, entry: dict[str, Any]) -> dict[str, Any] | np.ndarray:
        if "__array__" not in entry:
            return entry
        data = self._file[entry["__array__"]][()]
        _verify(entry["__array__"], data.data, entry["crc32"])
        return data.view(np.dtype(entry["dtype"])).reshape(entry["shape"])


def _write_array(file: h5py.File, value: object) -> Any:
    """Writes a value that JSON cannot hold, and returns what stands for it in the manifest."""
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, np.ndarray | ByteRows) or value.dtype.hasobject:
        raise TypeError(f"A state holds JSON values and arrays only. Received: {value!r}")
    name = f"array_{len(file)}"
    size = math.prod(value.shape) * value.dtype.itemsize
    dataset = file.create_dataset(name, (size,), np.uint8)
    start = 0
    checksum = 0
    for piece in _pieces(value):
        dataset[start : start + len(piece)] = piece
        start += len(piece)
        checksum = zlib.crc32(piece.data, checksum)
    dtype = value.dtype.str if value.dtype.kind in "SU" else value.dtype.name
    return {"__array__": name, "dtype": dtype, "shape": value.shape, "crc32": checksum}


def _pieces(value: np.ndarray | ByteRows) -> Iterator[np.ndarray]:
    if isinstance(value, ByteRows):
        count = max(1, _PIECE_BYTES // max(1, value.shape[1]))
        for start in range(0, len(value.rows), count):
            rows = map(value.decode, value.rows[start : start + count])
            yield np.frombuffer(b"".join(rows), np.uint8)
    else:
        flat = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        for start in range(0, len(flat), _PIECE_BYTES):
            yield flat[start : start + _PIECE_BYTES]


def _require_readable(manifest: bytes) -> None:
    try:
        limits.check_manifest_size(len(manifest))
        limits.check_nesting(json.loads(manifest))
    except limits.LimitError as error:
        raise ValueError(
            f"Cannot save this state, since {error}. Keep large values in NumPy arrays, which "
            "have no limit."
        ) from None


def _verify(name: str, data: bytes | memoryview, checksum: int) -> None:
    if zlib.crc32(data) != checksum:
        raise ValueError(f"the checksum of {name} is wrong")


@contextlib.contextmanager
def _reporting_damage(label: str, kind: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError, OtherKindError):
        raise
    except _SIGNS_OF_DAMAGE as error:
        raise _damaged(label, kind, error) from error


def _damaged(label: str, kind: str, cause: Exception) -> DamagedFileError:
    if isinstance(cause, limits.LimitError):
        return DamagedFileError(f"Cannot read '{label}': {cause}.")
    return DamagedFileError(
        f"Cannot read '{label}': it is truncated or damaged, or is not a keras_noisy {kind} "
        f"file ({cause})."
    )

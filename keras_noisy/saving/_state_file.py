"""Stores a nested state in HDF5, as a JSON manifest and raw arrays, with no pickle.

The dataset `manifest` holds `{"kind", "format_version", "state"}` as UTF-8 JSON. In the state, an
array is `{"__array__": dataset, "dtype", "shape", "crc32"}`, and its dataset holds its bytes. The
dataset `manifest_crc32` holds the manifest's checksum in decimal. Files from 0.1.0 lack it.
"""

import contextlib
import json
import math
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

import h5py
import numpy as np

from keras_noisy._common import paths
from keras_noisy.saving import _limits as limits

#: Of every file. Read docs/file-formats.md before changing what is saved.
FORMAT_VERSION = 1
_PIECE_BYTES = 1 << 24


class DamagedFileError(ValueError, OSError):
    """It is an `OSError` too, since that makes `BackupAndRestore` try its older backup."""


class OtherKindError(ValueError):
    """The file is whole, and holds something else."""


class ByteRows:
    """A uint8 matrix given as one `bytes` for each row. It is written without being joined."""

    def __init__(self, rows: list[bytes]) -> None:
        self.rows = rows
        self.dtype = np.dtype(np.uint8)
        self.shape = (len(rows), len(rows[0]) if rows else 0)


def write_state(path: str | os.PathLike[str], kind: str, version: int, state: Any) -> None:
    """Writes nested dicts and lists of JSON values, arrays and `ByteRows`."""
    try:
        _write(path, kind, version, state)
    except SystemError as error:  # As h5py reports a failed write on Python 3.13.
        raise (error.__cause__ if isinstance(error.__cause__, OSError) else error) from None


def _write(path: str | os.PathLike[str], kind: str, version: int, state: Any) -> None:
    # Through a Python file, a full disk is an ordinary OSError.
    with open(path, "w+b") as stream, h5py.File(stream, "w") as file:

        def store(value: Any) -> Any:
            if isinstance(value, np.generic):
                return value.item()
            if not isinstance(value, np.ndarray | ByteRows) or value.dtype.hasobject:
                raise TypeError(f"A state holds JSON values and arrays only. Received: {value!r}")
            name, start, checksum = f"array_{len(file)}", 0, 0
            size = math.prod(value.shape) * value.dtype.itemsize
            dataset = file.create_dataset(name, (size,), np.uint8)
            for piece in _pieces(value):
                dataset[start : start + len(piece)] = piece
                start, checksum = start + len(piece), zlib.crc32(piece.data, checksum)
            dtype = value.dtype.str if value.dtype.kind in "SU" else value.dtype.name
            return {"__array__": name, "dtype": dtype, "shape": value.shape, "crc32": checksum}

        manifest = json.dumps(
            {"kind": kind, "format_version": version, "state": state}, default=store
        )
        _require_readable(manifest)
        file["manifest"] = np.frombuffer(manifest.encode(), np.uint8)
        file["manifest_crc32"] = np.frombuffer(b"%d" % zlib.crc32(manifest.encode()), np.uint8)


def _require_readable(manifest: str) -> None:
    try:
        limits.check_manifest_size(len(manifest))
        limits.check_nesting(json.loads(manifest))
    except limits.LimitError as error:
        raise ValueError(
            f"Cannot save this state, since {error}. Keep large values in NumPy arrays, which "
            "have no limit."
        ) from None


def read_state(
    source: str | os.PathLike[str] | IO[bytes],
    kind: str,
    version: int,
    *,
    label: str | None = None,
) -> Any:
    """Reads what `write_state` wrote.

    Raises:
        ValueError: If the file is cut short, damaged, of another kind or of a later version, or
            if it declares more data than it holds.
    """
    label = label or str(source)
    with contextlib.ExitStack() as opened:
        if isinstance(source, str | os.PathLike):
            source = opened.enter_context(paths.local_copy(source))
        return _read(source, kind, version, label)


def read_archived_state(path: paths.PathLike, member: str, kind: str, version: int) -> Any:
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
            return _read(stream, kind, version, label=str(path))
        except limits.LimitError as error:
            raise DamagedFileError(f"Cannot read '{path}': {error}.") from None
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError) as error:
            raise _damaged(str(path), kind, error) from error


def _read(source: Any, kind: str, version: int, label: str) -> Any:
    try:
        with h5py.File(source, "r") as file:
            file_size = file.id.get_filesize()
            text = _read_manifest(file, file_size)
            header, array_names = _parse(text)
            if header.get("kind") == kind and header["format_version"] <= version:
                limits.check_datasets(file, array_names, file_size)

                def restore(entry: dict[str, Any]) -> Any:
                    return _read_array(file, entry) if "__array__" in entry else entry

                return json.loads(text, object_hook=restore)["state"]
    except (FileNotFoundError, PermissionError):
        raise
    except limits.LimitError as error:
        raise DamagedFileError(f"Cannot read '{label}': {error}.") from None
    except (OSError, KeyError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise _damaged(label, kind, error) from error
    if header.get("kind") != kind:
        raise OtherKindError(f"'{label}' is not a keras_noisy {kind} file.")
    raise newer_format_error(f"'{label}'", header["format_version"], version)


def _damaged(label: str, kind: str, cause: Exception) -> DamagedFileError:
    return DamagedFileError(
        f"Cannot read '{label}': it is truncated or damaged, or is not a keras_noisy {kind} "
        f"file ({cause})."
    )


def _read_manifest(file: h5py.File, file_size: int) -> bytes:
    if "manifest" not in file:
        return b"{}"
    limits.check_datasets(file, ["manifest"], file_size)
    limits.check_manifest_size(len(file["manifest"]))
    text = file["manifest"][()].tobytes()
    if "manifest_crc32" in file:
        limits.check_datasets(file, ["manifest_crc32"], file_size)
        _verify("the manifest", text, int(file["manifest_crc32"][()].tobytes()))
    return text


def _parse(manifest: bytes) -> tuple[dict[str, Any], list[str]]:
    """Returns a manifest's contents, and the name of each dataset that it refers to."""
    array_names = []

    def note_array(entry: dict[str, Any]) -> dict[str, Any]:
        if "__array__" in entry:
            array_names.append(entry["__array__"])
        return entry

    try:
        contents = json.loads(manifest, object_hook=note_array)
    except RecursionError:
        raise limits.nesting_error() from None
    limits.check_nesting(contents)
    return contents, array_names


def newer_format_error(what: str, found: int, known: int) -> ValueError:
    return ValueError(
        f"{what} has format version {found}, from a newer keras_noisy. This one reads up to "
        f"version {known}: upgrade keras_noisy."
    )


def _pieces(value: np.ndarray | ByteRows) -> Iterator[np.ndarray]:
    if isinstance(value, ByteRows):
        count = max(1, _PIECE_BYTES // max(1, value.shape[1]))
        for start in range(0, len(value.rows), count):
            yield np.frombuffer(b"".join(value.rows[start : start + count]), np.uint8)
    else:
        flat = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        for start in range(0, len(flat), _PIECE_BYTES):
            yield flat[start : start + _PIECE_BYTES]


def _verify(name: str, data: Any, checksum: int) -> None:
    if zlib.crc32(data) != checksum:
        raise ValueError(f"the checksum of {name} is wrong")


def _read_array(file: h5py.File, entry: dict[str, Any]) -> np.ndarray:
    data = file[entry["__array__"]][()]
    _verify(entry["__array__"], data.data, entry["crc32"])
    return data.view(np.dtype(entry["dtype"])).reshape(entry["shape"])

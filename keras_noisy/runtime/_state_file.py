"""Stores a nested state in HDF5, as a JSON manifest and raw arrays, with no pickle.

The dataset `manifest` holds `{"kind", "format_version", "state"}` as UTF-8 JSON. In the state, an
array is `{"__array__": dataset, "dtype", "shape", "crc32"}`, and its dataset holds its bytes. The
dataset `manifest_crc32` holds the manifest's checksum in decimal. Files from 0.1.0 lack it.
"""

import contextlib
import json
import math
import os
import zlib
from collections.abc import Iterator
from typing import IO, Any

import h5py
import numpy as np

from keras_noisy._common import paths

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
        file["manifest"] = np.frombuffer(manifest.encode(), np.uint8)
        file["manifest_crc32"] = np.frombuffer(b"%d" % zlib.crc32(manifest.encode()), np.uint8)


def read_state(
    source: str | os.PathLike[str] | IO[bytes],
    kind: str,
    version: int,
    *,
    label: str | None = None,
) -> Any:
    """Reads what `write_state` wrote.

    Raises:
        ValueError: If the file is cut short, damaged, of another kind, or of a later version.
    """
    label = label or str(source)
    with contextlib.ExitStack() as opened:
        if isinstance(source, str | os.PathLike):
            source = opened.enter_context(paths.local_copy(source))
        return _read(source, kind, version, label)


def _read(source: Any, kind: str, version: int, label: str) -> Any:
    try:
        with h5py.File(source, "r") as file:
            text = _read_bytes(file, "manifest").tobytes() if "manifest" in file else b"{}"
            if "manifest_crc32" in file:
                _verify("the manifest", text, int(_read_bytes(file, "manifest_crc32").tobytes()))
            header = json.loads(text)
            if header.get("kind") == kind and header["format_version"] <= version:

                def restore(entry: dict[str, Any]) -> Any:
                    return _read_array(file, entry) if "__array__" in entry else entry

                return json.loads(text, object_hook=restore)["state"]
    except (FileNotFoundError, PermissionError):
        raise
    except (OSError, KeyError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise DamagedFileError(
            f"Cannot read '{label}': it is truncated or damaged, or is not a keras_noisy {kind} "
            f"file ({error})."
        ) from error
    if header.get("kind") != kind:
        raise OtherKindError(f"'{label}' is not a keras_noisy {kind} file.")
    raise newer_format_error(f"'{label}'", header["format_version"], version)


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


def _read_bytes(file: h5py.File, name: str) -> np.ndarray:
    # HDF5 lets a file point into other files. Ours never do.
    linked = "/" in name or not isinstance(file.get(name, getlink=True), h5py.HardLink)
    if linked or file[name].external or file[name].is_virtual:
        raise ValueError(f"{name} is missing, or is stored outside the file")
    return file[name][()]


def _verify(name: str, data: Any, checksum: int) -> None:
    if zlib.crc32(data) != checksum:
        raise ValueError(f"the checksum of {name} is wrong")


def _read_array(file: h5py.File, entry: dict[str, Any]) -> np.ndarray:
    data = _read_bytes(file, entry["__array__"])
    _verify(entry["__array__"], data.data, entry["crc32"])
    return data.view(np.dtype(entry["dtype"])).reshape(entry["shape"])

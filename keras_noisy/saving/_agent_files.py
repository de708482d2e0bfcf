"""An agent's files. Each of the three kinds holds the same state file."""

import contextlib
import io
import os
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import tensorflow as tf

from keras_noisy._common import checks, paths
from keras_noisy.saving._atomic import atomic_path
from keras_noisy.saving._state_file import (
    FORMAT_VERSION,
    OtherKindError,
    read_archived_state,
    read_state,
    write_state,
)

#: The name of the state among the assets of a `.keras` file.
ASSET = "agent.h5"

_KIND = "agent"
# The name of the state among the variables of a file that `keras.saving.save_weights` wrote.
_EMBEDDED = "agent_state"


@contextlib.contextmanager
def writing(path: Any, suffix: str, overwrite: bool) -> Iterator[Path]:
    if not os.fspath(path).endswith(suffix):
        raise ValueError(f"The file's name must end in `{suffix}`. Received: {path}")
    if not checks.truth("overwrite", overwrite) and tf.io.gfile.exists(paths.resolve(path)):
        raise FileExistsError(f"'{path}' exists, and `overwrite` is false.")
    with atomic_path(path) as partial:
        yield partial


def write_agent(path: str | Path, contents: dict[str, Any]) -> None:
    write_state(path, _KIND, FORMAT_VERSION, contents)


def add_asset(archive: Path, write: Callable[[Path], None]) -> None:
    """Adds the state to a `.keras` file. Keras would stage it where a kill leaves it for good."""
    write(asset := archive.with_name(ASSET))
    with zipfile.ZipFile(archive, "a") as opened:
        opened.write(asset, f"assets/{ASSET}")
    asset.unlink()


def read_agent(path: Any) -> dict[str, Any]:
    if os.fspath(path).endswith(".keras"):
        return read_archived_state(path, f"assets/{ASSET}", _KIND, FORMAT_VERSION)
    try:
        return read_state(path, _KIND, FORMAT_VERSION)
    except OtherKindError:
        with paths.local_copy(path) as local, h5py.File(local, "r") as file:
            is_here = isinstance(file.get("vars", getlink=True), h5py.HardLink)
            contents = embedded(file["vars"], label=str(path)) if is_here else None
        if contents is None:
            raise
        return contents


def embed(store: Any, write: Callable[[Path], None]) -> None:
    """Puts the bytes of a state file among a layer's saved variables."""
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, ASSET))
        store[_EMBEDDED] = np.fromfile(path, np.uint8)


def embedded(store: Any, label: str = "the file") -> dict[str, Any] | None:
    """Reads what `embed` wrote, if it did."""
    if _EMBEDDED not in list(store.keys()):
        return None
    data = store[_EMBEDDED]
    if isinstance(data, h5py.Dataset) and (
        data.external or data.id.get_storage_size() < data.nbytes
    ):
        raise ValueError(f"'{label}' declares {data.nbytes:,} bytes that it does not hold.")
    return read_state(io.BytesIO(data[()]), _KIND, FORMAT_VERSION, label=label)

"""An agent's files. Each of the three kinds holds the same state file.

The agent's own `.weights.h5` is that state file. A `.keras` archive has it as an asset, and a file
from `keras.saving.save_weights` has its bytes as a variable.
"""

import contextlib
import io
import os
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import tensorflow as tf

from keras_noisy._common import checks, paths
from keras_noisy.saving._atomic import atomic_path
from keras_noisy.saving._state_file import (
    OtherKindError,
    read_archived_state,
    read_state,
    write_state,
)

#: The name of the state among the assets of a `.keras` file.
ASSET = "agent.h5"

#: What a file holds of an agent. docs/architecture.md lists the keys.
Contents = dict[str, Any]

_KIND = "agent"
_VARIABLE = "agent_state"


@contextlib.contextmanager
def writing(path: paths.PathLike, suffix: str, overwrite: bool) -> Iterator[Path]:
    """As `atomic_path`, after checking the arguments of an agent's `save` or `save_weights`."""
    if not os.fspath(path).endswith(suffix):
        raise ValueError(f"The file's name must end in `{suffix}`. Received: {path}")
    if not checks.truth("overwrite", overwrite) and tf.io.gfile.exists(paths.resolve(path)):
        raise FileExistsError(f"'{path}' exists, and `overwrite` is false.")
    with atomic_path(path) as partial:
        yield partial


def write_agent(path: paths.PathLike, contents: Contents) -> None:
    write_state(path, _KIND, contents)


def add_asset(archive: Path, contents: Contents) -> None:
    """Adds the state to a `.keras` file. Keras would stage it where a kill leaves it for good."""
    asset = archive.with_name(ASSET)
    write_agent(asset, contents)
    with zipfile.ZipFile(archive, "a") as opened:
        opened.write(asset, f"assets/{ASSET}")
    asset.unlink()


def embed(store: Any, contents: Contents) -> None:
    """Puts the bytes of a state file into the `store` of a layer's `save_own_variables`."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, ASSET)
        write_agent(path, contents)
        store[_VARIABLE] = np.fromfile(path, np.uint8)


def read_agent(path: paths.PathLike) -> Contents:
    """Reads any of the three kinds of file, and returns its contents in today's format."""
    if os.fspath(path).endswith(".keras"):
        return read_archived_state(path, f"assets/{ASSET}", _KIND)
    try:
        return read_state(path, _KIND)
    except OtherKindError:
        contents = _read_keras_weights(path)
        if contents is None:
            raise
        return contents


def embedded(store: Any, label: str = "the file") -> Contents | None:
    """Reads what `embed` wrote, if it did."""
    if _VARIABLE not in list(store.keys()):
        return None
    data = store[_VARIABLE]
    if isinstance(data, h5py.Dataset):
        is_in_file = not data.external and data.id.get_storage_size() >= data.nbytes
        if not is_in_file:
            raise ValueError(f"'{label}' declares {data.nbytes:,} bytes that it does not hold.")
    return read_state(io.BytesIO(data[()]), _KIND, label=label)


def _read_keras_weights(path: paths.PathLike) -> Contents | None:
    with paths.local_copy(path) as local, h5py.File(local, "r") as file:
        # Any other kind of link could lead into another file.
        if not isinstance(file.get("vars", getlink=True), h5py.HardLink):
            return None
        contents = embedded(file["vars"], label=str(path))
    if contents is None:
        raise OtherKindError(
            f"'{path}' is not a keras_noisy agent file, but has weights in Keras's layout. Build "
            "the agent with `build_for`. Then pass a network's file to "
            "`agent.network.load_weights`, or an agent's to `keras.saving.load_weights(agent, "
            "filepath)`."
        ) from None
    return contents

"""Replaces a file in one step, so that a crash leaves the old one."""

import contextlib
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from keras_noisy._common import paths
from keras_noisy.runtime._interrupts import uninterrupted

_STAGING = re.compile(r"\..+\.partial-\d+-\w{8}")
# This marker in a staging folder says that the file there is complete, and is the only copy.
_KEEP = ".keep"


@contextlib.contextmanager
def atomic_path(path: paths.PathLike) -> Iterator[Path]:
    """Yields a local path with the same file name, which replaces `path` if the block ends well.

    Files that the block writes beside it, as a SavedModel has, go beside `path`. It is absent
    while they are moved, so that nothing loads a mix of old and new.
    """
    path = paths.resolve(path)
    path = path if paths.is_url(path) else os.path.realpath(path)
    parent, name = os.path.split(path)
    if os.path.isdir(path):
        raise IsADirectoryError(f"Cannot write '{path}', which is a folder.")
    # Ctrl-C waits, since HDF5 would swallow it in the middle of a write.
    with uninterrupted(), _staging(parent, name) as folder:
        yield (partial := folder / name)
        others = [file for file in folder.rglob("*") if file.is_file() and file != partial]
        for file in (*others, partial):
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
        try:
            with paths.os_errors():
                if others and tf.io.gfile.exists(path):
                    tf.io.gfile.remove(path)
                for file in (*others, partial):
                    _move(file, f"{parent}/{file.relative_to(folder).as_posix()}")
        except OSError as error:
            (folder / _KEEP).touch()
            message = f"Cannot replace '{path}': {error}. The new file is kept as '{partial}'."
            raise type(error)(message) from error


def _move(file: Path, path: str) -> None:
    tf.io.gfile.makedirs(os.path.dirname(path))
    if paths.is_url(path):
        upload = f"{path}.partial-{uuid.uuid4().hex}"
        tf.io.gfile.copy(str(file), upload)
        tf.io.gfile.rename(upload, path, overwrite=True)
        return
    if os.path.exists(path):
        shutil.copymode(path, file)
    file.replace(path)


@contextlib.contextmanager
def _staging(parent: str, name: str) -> Iterator[Path]:
    """Yields a new folder, on the same disk if `parent` is local."""
    local = Path(tempfile.gettempdir() if paths.is_url(parent) else parent)
    local.mkdir(parents=True, exist_ok=True)
    for entry in local.glob(".*.partial-*"):
        with contextlib.suppress(OSError):
            _remove_if_abandoned(entry)
    folder = Path(tempfile.mkdtemp(prefix=f".{name}.partial-{os.getpid()}-", dir=local))
    try:
        with _locked(folder):
            yield folder
    finally:
        _remove(folder)


def _remove_if_abandoned(folder: Path) -> None:
    """Removes what a killed process left. A new, empty folder may not be locked yet."""
    is_started = any(folder.iterdir()) or time.time() - folder.stat().st_mtime > 1
    if is_started and _STAGING.fullmatch(folder.name):
        with _locked(folder) as is_abandoned:
            if is_abandoned:
                _remove(folder)


def _remove(folder: Path) -> None:
    if not (folder / _KEEP).exists():
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Says whether it got the folder's lock. Unlike a process id, that ends with its owner."""
    with contextlib.ExitStack() as opened:
        try:
            import fcntl

            opened.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_locked = True
        except (ImportError, OSError):
            is_locked = False
        yield is_locked

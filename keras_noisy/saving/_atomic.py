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
from keras_noisy._common.interrupts import uninterrupted
from keras_noisy._common.locks import folder_lock

_STAGING = re.compile(r"\..+\.partial-\d+-\w{8}")
# This marker in a staging folder says that the file there is complete, and is the only copy.
_KEEP = ".keep"
_FAILURES = OSError, tf.errors.OpError
_MOST_COMPARED_BYTES = 1 << 24


@contextlib.contextmanager
def atomic_path(path: paths.PathLike) -> Iterator[Path]:
    """Yields a local path with the same file name, which replaces `path` if the block ends well.

    Files that the block writes beside it, as a SavedModel has, go beside `path`. Those that are
    there already, with the same bytes, are left alone. If any other differs, one step is not
    enough, and `_replace_several` takes over.
    """
    path = paths.resolve(path)
    if not paths.is_url(path):
        path = os.path.realpath(path)
    parent, name = os.path.split(path)
    if os.path.isdir(path):
        raise IsADirectoryError(f"Cannot write '{path}', which is a folder.")
    # Ctrl-C waits, since HDF5 would swallow it in the middle of a write.
    with uninterrupted(), _staging(parent, name) as folder:
        partial = folder / name
        yield partial
        others = sorted(file for file in folder.rglob("*") if file.is_file() and file != partial)
        for file in (*others, partial):
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
        try:
            with paths.os_errors():
                _replace(partial, path, [file.relative_to(folder).as_posix() for file in others])
        except OSError as error:
            (folder / _KEEP).touch()
            message = f"Cannot replace '{path}': {error}. The new file is kept as '{partial}'."
            raise type(error)(message) from error


def _replace(partial: Path, path: str, others: list[str]) -> None:
    """Moves `partial` to `path`. `others` names the files beside it, which go along."""
    folder = partial.parent
    parent, main = os.path.split(path)
    changed = [name for name in others if not _is_same(folder / name, f"{parent}/{name}")]
    if changed:
        _replace_several(folder, parent, changed=[*changed, main], names=[*others, main])
    else:
        with _brought_beside(partial, path) as arrived:
            _rename(arrived, path)


def _replace_several(folder: Path, parent: str, changed: list[str], names: list[str]) -> None:
    """Replaces the `changed` files among `names` by those in `folder`, or else none of them.

    Every upload is over before the first file is replaced. The last name is the main file, which
    is absent while the others change, so that nothing loads a mix. Meanwhile a hidden folder holds
    a whole copy of the earlier files, from which a failure is undone.
    """
    main = f"{parent}/{names[-1]}"
    backup = f"{parent}/.earlier-{uuid.uuid4().hex[:8]}"
    with contextlib.ExitStack() as uploads:
        arrived = {
            name: uploads.enter_context(_brought_beside(folder / name, f"{parent}/{name}"))
            for name in changed
        }
        earlier = [name for name in names if tf.io.gfile.exists(f"{parent}/{name}")]
        try:
            for name in earlier:
                tf.io.gfile.makedirs(os.path.dirname(f"{backup}/{name}"))
                tf.io.gfile.copy(f"{parent}/{name}", f"{backup}/{name}")
        except _FAILURES:
            _discard(backup)
            raise
        try:
            if tf.io.gfile.exists(main):
                tf.io.gfile.remove(main)
            for name in changed:
                _rename(arrived[name], f"{parent}/{name}")
        except _FAILURES:
            _restore(backup, parent, earlier)
            raise
        _discard(backup)


def _restore(backup: str, parent: str, names: list[str]) -> None:
    try:
        for name in names:
            tf.io.gfile.copy(f"{backup}/{name}", f"{parent}/{name}", overwrite=True)
    except _FAILURES as error:
        raise OSError(f"{error}. The earlier files are whole in '{backup}'") from error
    _discard(backup)


@contextlib.contextmanager
def _brought_beside(file: Path, path: str) -> Iterator[str]:
    """Yields a path with the contents of a staged `file`, which one rename can move to `path`."""
    tf.io.gfile.makedirs(os.path.dirname(path))
    if not paths.is_url(path):
        if os.path.exists(path):
            shutil.copymode(path, file)
        yield str(file)
        return
    parent, name = os.path.split(path)
    upload = f"{parent}/.{name}.partial-{uuid.uuid4().hex}"
    try:
        tf.io.gfile.copy(str(file), upload)
        yield upload
    except _FAILURES:
        with contextlib.suppress(*_FAILURES):
            tf.io.gfile.remove(upload)
        raise


def _rename(source: str, path: str) -> None:
    if paths.is_url(path):
        tf.io.gfile.rename(source, path, overwrite=True)
    else:
        os.replace(source, path)


def _is_same(file: Path, path: str) -> bool:
    """Whether `path` holds the bytes of a small `file`. A large one counts as different."""
    size = file.stat().st_size
    if size > _MOST_COMPARED_BYTES or not tf.io.gfile.exists(path):
        return False
    if tf.io.gfile.stat(path).length != size:
        return False
    with tf.io.gfile.GFile(path, "rb") as stream:
        return stream.read() == file.read_bytes()


def _discard(folder: str) -> None:
    with contextlib.suppress(*_FAILURES):
        tf.io.gfile.rmtree(folder)


@contextlib.contextmanager
def _staging(parent: str, name: str) -> Iterator[Path]:
    """Yields a new folder, on the same disk if `parent` is local."""
    local = Path(tempfile.gettempdir() if paths.is_url(parent) else parent)
    local.mkdir(parents=True, exist_ok=True)
    for entry in local.glob(".*.partial-*"):
        with contextlib.suppress(OSError):
            _remove_if_abandoned(entry)
    # On Windows, `mkdtemp` shuts others out in a way that a file keeps when it is moved. There,
    # `chmod` shuts nobody out, and elsewhere it acts on the folder alone.
    folder = local / f".{name}.partial-{os.getpid()}-{uuid.uuid4().hex[:8]}"
    folder.mkdir()
    with contextlib.suppress(OSError):  # Some disks have no permissions.
        folder.chmod(folder.stat().st_mode & ~0o077)
    try:
        with folder_lock(folder, wait=False):
            yield folder
    finally:
        _remove(folder)


def _remove_if_abandoned(folder: Path) -> None:
    """Removes what a killed process left. A new, empty folder may not be locked yet."""
    is_started = any(folder.iterdir()) or time.time() - folder.stat().st_mtime > 1
    if is_started and _STAGING.fullmatch(folder.name):
        with folder_lock(folder, wait=False) as is_abandoned:
            if is_abandoned:
                _remove(folder)


def _remove(folder: Path) -> None:
    if not (folder / _KEEP).exists():
        shutil.rmtree(folder, ignore_errors=True)

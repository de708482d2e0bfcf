"""Locks between processes."""

import contextlib
import os
import random
import time
import uuid
from collections.abc import Iterator

import tensorflow as tf

from keras_noisy._common import paths

# A marker that has been there for this long was left by a process that was killed.
_ABANDONED_SECONDS = 60.0
_LONGEST_PAUSE_SECONDS = 2.0


@contextlib.contextmanager
def exclusive(path: str) -> Iterator[None]:
    """Waits until nobody else holds the lock of `path`, whose folder must exist."""
    if not paths.is_url(path):
        with folder_lock(os.path.dirname(os.path.realpath(path)), wait=True) as is_locked:
            if is_locked:
                yield
                return
    with _marked(path):
        yield


@contextlib.contextmanager
def folder_lock(folder: paths.PathLike, *, wait: bool) -> Iterator[bool]:
    """Takes the system's lock on a local folder, which leaves no file and ends with its process.

    Yields:
        Whether it got the lock. Windows and some network disks have no such locks.
    """
    with contextlib.ExitStack() as opened:
        try:
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            opened.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_locked = True
        except (ImportError, OSError):
            is_locked = False
        yield is_locked


@contextlib.contextmanager
def _marked(path: str) -> Iterator[None]:
    """Locks with a marker file beside `path`, since an object store has no locks.

    A run writes its marker and then looks for others. Of two that do so together, at least one
    sees the other's marker, removes its own and tries again.
    """
    folder, name = os.path.split(path)
    prefix = os.path.join(folder or ".", f".{name}.lock-")
    first_seen: dict[str, float] = {}
    pause = 0.01
    while True:
        marker = prefix + uuid.uuid4().hex
        try:
            with paths.os_errors():
                with tf.io.gfile.GFile(marker, "w") as file:
                    file.write("locked")
                others = [other for other in _markers(prefix) if other != marker]
            if not others:
                yield
                return
        finally:
            _remove(marker)
        for other in others:
            seen = first_seen.setdefault(other, time.monotonic())
            if time.monotonic() - seen >= _ABANDONED_SECONDS:
                with paths.os_errors(), contextlib.suppress(tf.errors.NotFoundError):
                    tf.io.gfile.remove(other)
        # A generator of its own, so that runs which set the same seed do not pause in step.
        time.sleep(random.SystemRandom().uniform(0, pause))
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _markers(prefix: str) -> list[str]:
    folder, start = os.path.split(prefix)
    names = map(os.path.basename, tf.io.gfile.listdir(folder))
    return [os.path.join(folder, name) for name in names if name.startswith(start)]


def _remove(marker: str) -> None:
    with contextlib.suppress(tf.errors.OpError):
        tf.io.gfile.remove(marker)

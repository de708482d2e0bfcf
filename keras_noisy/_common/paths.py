"""Hands a user's path to `tf.io.gfile`, which serves local files and URLs alike."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import tensorflow as tf

PathLike = str | os.PathLike[str]


def resolve(path: PathLike) -> str:
    """Returns a local path, or a URL for `tf.io.gfile`.

    A URL that cannot be served is refused, or Keras would write to a local folder of that name.
    """
    text = os.path.expanduser(os.fspath(path).removeprefix("file://"))
    scheme = urlsplit(text).scheme
    if is_url(text):
        served = sorted(filter(None, tf.io.gfile.get_registered_schemes()))
        if scheme not in served:
            raise ValueError(
                f"TensorFlow has no file system for '{scheme}://', only for {served}. Use a local "
                "path, and copy the file to or from there with that service's own client."
            )
    elif len(scheme) > 1 and text.startswith(f"{scheme}:/"):  # One letter is a Windows drive.
        raise ValueError(
            f"'{text}' is a URL that has lost a slash, as in a `pathlib.Path`. Pass it as a string."
        )
    return text


def is_url(path: PathLike) -> bool:
    return "://" in os.fspath(path)


@contextlib.contextmanager
def os_errors() -> Iterator[None]:
    """Re-raises `tf.io.gfile` errors as `FileNotFoundError` or `OSError`."""
    try:
        yield
    except tf.errors.NotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, error.message) from error
    except tf.errors.OpError as error:
        raise OSError(error.message) from error


def read_bytes(path: PathLike) -> bytes:
    with local_copy(path) as local:
        return local.read_bytes()


@contextlib.contextmanager
def local_copy(path: PathLike) -> Iterator[Path]:
    """Yields a local path: the file itself, or a temporary copy if `path` is a URL."""
    path = resolve(path)
    if not is_url(path):
        yield Path(path)
        return
    with tempfile.TemporaryDirectory() as folder:
        local = Path(folder, os.path.basename(path))
        with os_errors():
            if not tf.io.gfile.exists(path):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
            tf.io.gfile.copy(path, str(local))
        yield local

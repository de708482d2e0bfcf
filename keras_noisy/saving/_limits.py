"""Limits on what a state file may declare, checked before memory is allocated for it.

No limit caps a real state: the arrays may be as large as the file that holds them.
"""

import math
import zipfile
from collections.abc import Sequence

import h5py
import numpy as np

# A real manifest has some tens of kilobytes, and about ten levels.
MOST_MANIFEST_BYTES = 16_000_000
MOST_LEVELS = 100
# An archive is written uncompressed, but a user may have packed it again. Keras allows the same.
_MOST_EXPANSION = 100
_FREE_EXPANSION_BYTES = 1 << 26


class LimitError(ValueError):
    """A file declares more than it may. The message is a fragment, which follows its name."""


def check_manifest_size(size: int) -> None:
    if size > MOST_MANIFEST_BYTES:
        raise LimitError(
            f"its manifest has {size:,} bytes, and the limit is {MOST_MANIFEST_BYTES:,}"
        )


def check_nesting(value: object) -> None:
    """Refuses nested dicts and lists that are too deep for the code that will walk them."""
    level = [value]
    for _ in range(MOST_LEVELS + 1):
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        if not containers:
            return
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    raise nesting_error()


def nesting_error() -> LimitError:
    return LimitError(f"its manifest is nested more than {MOST_LEVELS} levels deep")


def check_datasets(file: h5py.File, names: Sequence[str]) -> None:
    """Refuses datasets that are not plain bytes in the file, or that add up to more than it.

    Args:
        file: The open file.
        names: The name of each dataset that will be read, as often as it will be read.
    """
    file_size = file.id.get_filesize()
    datasets = {name: _dataset(file, name) for name in dict.fromkeys(names)}
    sizes = {name: math.prod(each.shape) * each.dtype.itemsize for name, each in datasets.items()}
    declared = sum(sizes[name] for name in names)
    if declared > file_size:
        raise LimitError(f"it declares {declared:,} bytes of data, but has only {file_size:,}")
    if len(names) > len(datasets):
        raise LimitError(f"it refers {len(names):,} times to only {len(datasets):,} arrays")
    for name, dataset in datasets.items():
        # To read one byte of a chunk, HDF5 unpacks all of it.
        if dataset.chunks is not None:
            chunk_size = math.prod(dataset.chunks) * dataset.dtype.itemsize
            raise LimitError(
                f"{name} is stored in chunks of {chunk_size:,} bytes, and a state file has none"
            )
        if dataset.dtype != np.uint8 or dataset.ndim != 1:
            raise ValueError(f"{name} is not a row of bytes")


def check_member(member: zipfile.ZipInfo, archive_size: int) -> None:
    """Refuses a member of a zip archive that unpacks to far more than the archive's size."""
    limit = archive_size
    if member.compress_type != zipfile.ZIP_STORED:
        limit = max(_FREE_EXPANSION_BYTES, _MOST_EXPANSION * archive_size)
    if member.file_size > limit:
        raise LimitError(
            f"it declares {member.file_size:,} bytes of data, and the limit for an archive of "
            f"{archive_size:,} is {limit:,}"
        )
    # With the other methods, `zipfile` does not stop unpacking at the declared size.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise LimitError("it is compressed by another method than Deflate")


def _dataset(file: h5py.File, name: str) -> h5py.Dataset:
    # HDF5 lets a file point into other files. Ours never do.
    is_linked = "/" in name or not isinstance(file.get(name, getlink=True), h5py.HardLink)
    if is_linked or file[name].external or file[name].is_virtual:
        raise ValueError(f"{name} is missing, or is stored outside the file")
    return file[name]

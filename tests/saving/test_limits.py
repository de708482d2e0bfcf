"""A small state file cannot make its reader allocate much."""

import json
import tracemalloc
import zipfile

import h5py
import numpy as np
import pytest

from keras_noisy.saving import _limits, read_archived_state, read_state, write_state

HUGE = 2_000_000_000
ENTRY = {"__array__": "array_0", "dtype": "uint8", "shape": [-1], "crc32": 0}


def write(path, state_text, **dataset):
    with h5py.File(path, "w") as file:
        text = f'{{"kind": "thing", "format_version": 1, "state": {state_text}}}'
        file["manifest"] = np.frombuffer(text.encode(), np.uint8)
        file.create_dataset("array_0", **{"shape": (1,), "dtype": np.uint8} | dataset)


def pack(path, method):
    archive_path = path.with_suffix(".zip")
    with zipfile.ZipFile(archive_path, "w", method) as archive:
        archive.write(path, "member")
    return archive_path


def assert_refused(path, figure):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"{path.name}.*{figure}"):
            if path.suffix == ".zip":
                read_archived_state(path, "member", "thing")
            else:
                read_state(path, "thing")
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("dataset", "figure"),
    [
        ({"shape": (HUGE,), "fillvalue": 1}, "2,000,000,000 bytes"),
        ({"shape": (HUGE,), "compression": "gzip"}, "2,000,000,000 bytes"),
        ({"chunks": (HUGE,), "maxshape": (None,)}, "2,000,000,000 bytes"),
        ({"dtype": f"S{HUGE}"}, "2,000,000,000 bytes"),
        ({"dtype": h5py.string_dtype()}, "not a row of bytes"),
    ],
    ids=["fill value", "compression", "one chunk", "one item", "variable length"],
)
def test_an_array_that_is_not_in_the_file_is_refused(tmp_path, dataset, figure):
    write(path := tmp_path / "state.h5", json.dumps(ENTRY), **dataset)
    assert_refused(path, figure)
    assert_refused(pack(path, zipfile.ZIP_STORED), figure)


@pytest.mark.parametrize(("size", "figure"), [(1_000_000, "2,000,000,000"), (0, "2,000 times")])
def test_many_references_to_one_array_are_refused(tmp_path, size, figure):
    array = np.zeros(size, np.uint8)
    write(path := tmp_path / "state.h5", json.dumps([ENTRY] * 2000), shape=(size,), data=array)
    assert_refused(path, figure)


@pytest.mark.parametrize("name", ["manifest", "manifest_crc32"])
def test_a_manifest_that_is_not_in_the_file_is_refused(tmp_path, name):
    write_state(path := tmp_path / "state.h5", "thing", {})
    with h5py.File(path, "r+") as file:
        del file[name]
        file.create_dataset(name, (HUGE,), np.uint8)
    assert_refused(path, "2,000,000,000 bytes")


@pytest.mark.parametrize("levels", [101, 100_000])
def test_a_deep_manifest_is_refused(tmp_path, levels):
    write(path := tmp_path / "state.h5", "[" * levels + "]" * levels)
    assert_refused(path, "100 levels")


def test_a_long_manifest_is_neither_read_nor_written(tmp_path):
    text = " " * _limits.MOST_MANIFEST_BYTES
    write(path := tmp_path / "state.h5", f'"{text}"')
    assert_refused(path, "limit is 16,000,000")
    with pytest.raises(ValueError, match="16,000,000.*NumPy arrays"):
        write_state(path, "thing", text)


def test_an_array_may_be_as_large_as_its_file_but_not_far_larger_than_its_archive(tmp_path):
    write_state(path := tmp_path / "state.h5", "thing", np.zeros(70_000_000, np.uint8))
    stored = pack(path, zipfile.ZIP_STORED)
    assert len(read_archived_state(stored, "member", "thing")) == 70_000_000
    assert_refused(pack(path, zipfile.ZIP_DEFLATED), r"declares 70,00\d,\d+ bytes")


def test_an_archive_that_was_packed_again_with_deflate_opens(tmp_path):
    write_state(path := tmp_path / "state.h5", "thing", np.arange(3))
    state = read_archived_state(pack(path, zipfile.ZIP_DEFLATED), "member", "thing")
    assert state.tolist() == [0, 1, 2]
    assert_refused(pack(path, zipfile.ZIP_BZIP2), "Deflate")

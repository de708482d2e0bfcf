import os
import signal

import h5py
import numpy as np
import pytest

from keras_noisy._common.interrupts import uninterrupted
from keras_noisy.saving import atomic_path, read_state, write_state
from tests.helpers import assert_same


def test_a_state_comes_back_whole(tmp_path):
    state = {"big": 2**100, "list": [np.zeros((0, 3)), np.array(True), np.eye(3, dtype="i1")[::2]]}
    write_state(tmp_path / "s", "thing", state)
    assert_same(read_state(tmp_path / "s", "thing"), state)
    with pytest.raises(TypeError, match="JSON values and arrays only"):
        write_state(tmp_path / "s", "thing", np.array([object()]))


def test_a_flipped_byte_is_noticed(tmp_path):
    write_state(tmp_path / "s", "thing", np.ones(9))
    with h5py.File(tmp_path / "s", "r+") as file:
        file["array_0"][3] = 7
    with pytest.raises(ValueError, match="checksum"):
        read_state(tmp_path / "s", "thing")


def test_a_manifest_that_has_lost_its_checksum_is_refused(tmp_path):
    write_state(tmp_path / "s", "thing", 1)
    with h5py.File(tmp_path / "s", "r+") as file:
        del file["manifest_crc32"]
    with pytest.raises(ValueError, match="checksum of the manifest is missing"):
        read_state(tmp_path / "s", "thing")


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(RuntimeError), atomic_path(tmp_path / "file") as partial:
        partial.write_text("new")
        raise RuntimeError
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


def test_ctrl_c_waits_for_the_block(request):
    # A shell's background job starts with the signal ignored.
    before, done = signal.signal(signal.SIGINT, signal.default_int_handler), []
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        os.kill(os.getpid(), signal.SIGINT)
        done.append(sum(range(10_000)))
    assert done


def write(path, text="new"):
    with atomic_path(path) as partial:
        partial.write_text(text)


def test_what_a_killed_process_left_is_removed_and_a_running_write_is_not(tmp_path):
    for name in ("file", "other"):  # In a container, the next process has the same id.
        (left := tmp_path / f".{name}.partial-{os.getpid()}-abcd1234").mkdir()
        (left / name).write_text("half")
    with atomic_path(tmp_path / "slow") as partial:
        partial.write_text("slow")
        write(tmp_path / "file")
    assert {x.name: x.read_text() for x in tmp_path.iterdir()} == {"file": "new", "slow": "slow"}


def test_a_file_keeps_its_mode(tmp_path):
    (tmp_path / "file").touch(0o600)
    write(tmp_path / "file")
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600


def test_a_file_that_cannot_take_its_place_is_kept_and_named(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError("in use")

    write(tmp_path / "file", "old")
    with monkeypatch.context() as patch, pytest.raises(PermissionError, match="in use") as caught:
        patch.setattr(os, "replace", refuse)
        write(tmp_path / "file")
    write(tmp_path / "other")
    [kept] = tmp_path.glob(".*/file")
    assert str(kept) in str(caught.value)
    assert (kept.read_text(), (tmp_path / "file").read_text()) == ("new", "old")

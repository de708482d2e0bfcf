"""Files that replace earlier ones together, on a file system that fails."""

import itertools
import os
import re
import uuid

import pytest
import tensorflow as tf

from keras_noisy.saving import atomic_path

OLD = {"main": "old", "part/index": "old", "part/data": "old"}


@pytest.fixture(params=["ram", "local"])
def root(request, tmp_path):
    return f"ram://{uuid.uuid4().hex}" if request.param == "ram" else str(tmp_path)


def write(folder, files):
    with atomic_path(f"{folder}/main") as partial:
        for name, text in files.items():
            (partial.parent / name).parent.mkdir(exist_ok=True)
            (partial.parent / name).write_text(text)


def read(folder):
    present = [name for name in OLD if tf.io.gfile.exists(f"{folder}/{name}")]
    return {name: tf.io.gfile.GFile(f"{folder}/{name}").read() for name in present}


def failures(root, new, lasting):
    """Yields a folder and the error, after a failure at each step in turn of replacing `OLD`."""
    for failing_step in itertools.count():
        write(folder := f"{root}/{failing_step}", OLD)
        steps = itertools.count()

        def unreliable(function, steps=steps, failing_step=failing_step):
            def call(*arguments, **options):
                step = next(steps)
                if step == failing_step or (lasting and step > failing_step):
                    raise tf.errors.UnavailableError(None, None, "no connection")
                return function(*arguments, **options)

            return call

        try:
            with pytest.MonkeyPatch.context() as patch:
                for name in ("copy", "rename", "remove", "makedirs", "rmtree"):
                    patch.setattr(tf.io.gfile, name, unreliable(getattr(tf.io.gfile, name)))
                patch.setattr(os, "replace", unreliable(os.replace))
                write(folder, new)
        except OSError as error:
            yield folder, str(error)
        else:
            assert failing_step > 1 and read(folder) == new
            return


@pytest.fixture(autouse=True)
def _kept_files_go_to_the_tests_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def test_a_new_main_file_takes_one_step_so_that_no_outage_can_hurt(root):
    for folder, _ in failures(root, OLD | {"main": "new"}, lasting=True):
        assert read(folder) == OLD


def test_a_failure_among_several_files_is_undone(root):
    for folder, _ in failures(root, dict.fromkeys(OLD, "new"), lasting=False):
        assert read(folder) == OLD
        assert not tf.io.gfile.glob(f"{folder}/part/.*.partial-*")


def test_an_outage_among_several_files_leaves_no_mix_and_names_the_earlier_ones(root):
    for folder, message in failures(root, dict.fromkeys(OLD, "new"), lasting=True):
        if read(folder) != OLD:
            assert "main" not in read(folder)
            assert read(re.search("whole in '(.*?)'", message)[1]) == OLD


def test_the_staging_folder_is_made_with_the_usual_permissions(tmp_path, monkeypatch):
    """On Windows, a folder made with the mode 0o700 passes its limits on to a moved file."""
    modes = []
    make_folder = os.mkdir
    monkeypatch.setattr(os, "mkdir", lambda path, mode: (modes.append(mode), make_folder(path)))
    with atomic_path(tmp_path / "file") as partial:
        assert partial.parent.stat().st_mode & 0o077 == 0
        partial.write_text("new")
    assert set(modes) == {0o777}

"""Runs the manual's and the examples' code that uses workers, on the stand-in for Ray."""

import runpy

import pytest

import keras_noisy as kn
from tests.distributed.in_process import InProcess
from tests.test_docs import (
    EXAMPLES,
    LIMITS,
    PAGES,
    _in_a_scratch_folder,  # noqa: F401
    blocks,
    run_page,
    shorten,
)

pytestmark = pytest.mark.slow  # tests/test_docs.py runs these pages without their workers.


@pytest.fixture(autouse=True)
def _short_and_in_process(monkeypatch):
    shorten(monkeypatch, LIMITS)
    monkeypatch.setattr(kn.distributed, "Ray", InProcess)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "kn.distributed" in "".join(blocks(p))], ids=lambda p: p.name
)
def test_a_pages_code_runs(page):
    assert run_page(page, with_ray=True)["agent"].built


@pytest.mark.parametrize(
    "path", [p for p in EXAMPLES if "kn.distributed" in p.read_text()], ids=lambda p: p.name
)
def test_an_example_runs(path):
    assert runpy.run_path(str(path), run_name="__main__")["agent"].env_steps >= LIMITS["steps"]

"""Runs the code of the README, the manual, the docstrings and the examples, with short training."""

import doctest
import importlib
import inspect
import os
import pkgutil
import re
import runpy

import keras
import numpy as np
import pytest

import keras_noisy as kn
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
REGRESSION = ROOT / "examples/regression_uncertainty.py"
EXAMPLES = sorted(set(ROOT.glob("examples/*.py")) - {REGRESSION})
LIMITS = {
    "steps": 100,
    "learning_starts": 80,
    "updates": 10,
    "epochs": 1,
    "batches_per_epoch": 10,
    "episodes": 1,
    "validation_episodes": 1,
}


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def shorten(patch, limits):
    """Caps how long `fit` and `evaluate` run. A `fit` must still reach its first updates."""

    def capped(method):
        def call(*args, **kwargs):
            bound = inspect.signature(method).bind(*args, **kwargs)
            bound.apply_defaults()
            for name in limits.keys() & bound.arguments.keys():
                bound.arguments[name] = min(bound.arguments[name], limits[name])
            return method(*bound.args, **bound.kwargs)

        return call

    def learning(fit):
        def call(agent, *args, **kwargs):
            before, history = agent.updates, fit(agent, *args, **kwargs)
            assert agent.updates > before
            return history

        return call

    for cls in (kn.agents.Agent, kn.agents.SupervisedAgent):
        patch.setattr(cls, "evaluate", capped(cls.evaluate))
        patch.setattr(cls, "fit", learning(capped(cls.fit)))
    supervised = kn.agents.SupervisedAgent
    patch.setattr(supervised, "__init__", capped(supervised.__init__))
    replaying = kn.agents.OffPolicyAgent
    patch.setattr(replaying, "fit_offline", learning(capped(replaying.fit_offline)))
    patch.setattr(replaying, "__init__", capped(replaying.__init__))


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Compiling would take most of the time, and the agents' contract covers XLA.
    monkeypatch.setattr("keras_noisy.runtime.suits_xla", lambda *_: False)
    for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        monkeypatch.setenv(driver, "dummy")
    monkeypatch.syspath_prepend(ROOT / "examples")
    os.symlink(ROOT / "examples", "examples")


def run_page(page, with_ray):
    namespace = {"__name__": "page"}
    for block in blocks(page):
        if with_ray or "kn.distributed" not in block:
            exec(compile(block, str(page), "exec"), namespace)
    return namespace


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda p: p.name)
def test_a_pages_code_runs(page, monkeypatch):
    shorten(monkeypatch, LIMITS)
    assert run_page(page, with_ray=False)["kn"] is kn


@pytest.mark.parametrize(
    "path", [p for p in EXAMPLES if "kn.distributed" not in p.read_text()], ids=lambda p: p.name
)
def test_an_example_runs(path, monkeypatch):
    shorten(monkeypatch, LIMITS)
    monkeypatch.setattr("sys.argv", [str(path)])
    assert runpy.run_path(str(path), run_name="__main__")["agent"].built


def test_the_regression_examples_samples_spread_away_from_the_data():
    example = runpy.run_path(str(REGRESSION))
    model = example["train"](example["posterior_model"]())
    found = [example["spread_and_error"](model, *x) for x in example["DISTANCES"].values()]
    (on, error), (near, _), (far, _) = found
    assert error < 0.05 and 5 * on < near < far


def test_the_docstrings_examples_hold():
    attempted = 0
    for found in pkgutil.walk_packages(kn.__path__, "keras_noisy."):
        module, names = importlib.import_module(found.name), {"keras": keras, "kn": kn, "np": np}
        result = doctest.testmod(module, globs=names)
        assert not result.failed, found.name
        attempted += result.attempted
    assert attempted > 20


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target

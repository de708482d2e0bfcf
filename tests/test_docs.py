"""Runs the code of the README, the manual, the docstrings and the examples, with short training."""

import doctest
import functools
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
from tests.helpers import ROOT, events, slow_but_for

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FIRST_PAGES = [ROOT / "README.md", ROOT / "docs/tutorial.md", ROOT / "docs/layers.md"]
REGRESSION = ROOT / "examples/regression_uncertainty.py"
GRADIENT_TAPE = ROOT / "examples/gradient_tape.py"
EXAMPLES = sorted(set(ROOT.glob("examples/*.py")) - {REGRESSION, GRADIENT_TAPE})
#: The most that each argument may be. `None` and "auto" count as more.
LIMITS = {
    "steps": 32,
    "updates": 2,
    "epochs": 1,
    "episodes": 1,
    "validation_episodes": 1,
    "learning_starts": 16,
    "updates_per_step": 0.1,
    "batch_size": 16,
    "batches_per_epoch": 2,
    "rollouts_per_epoch": 2,
    "proposition_layers": 1,
}
HIDDEN_UNITS = 8


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def capped(method, limits):
    """Lowers the arguments of each call to their limits, and makes a default network small."""
    signature = inspect.signature(method)

    @functools.wraps(method)
    def call(*args, **kwargs):
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = bound.arguments
        for name in limits.keys() & arguments.keys():
            if arguments[name] in (None, "auto") or arguments[name] > limits[name]:
                arguments[name] = limits[name]
        if "hidden_units" in arguments and arguments.get("network") is None:
            arguments["hidden_units"] = HIDDEN_UNITS
        return method(*bound.args, **bound.kwargs)

    call.__signature__ = signature  # Keras reads a constructor's, and does not follow `wraps`.
    return call


def is_stock(agent):
    """Whether this is one of the library's agents, on a default network."""
    return type(agent).__module__.startswith("keras_noisy") and not agent.get_config()["network"]


def must_update(fit):
    """Checks that an agent learns. A stock one does so eagerly: the contract traces those."""

    @functools.wraps(fit)
    def call(agent, *args, **kwargs):
        before = agent.updates
        was_eager = agent.run_eagerly
        if is_stock(agent) and not kwargs.get("workers"):
            agent.compile(run_eagerly=True)
        history = fit(agent, *args, **kwargs)
        assert agent.updates > before
        if agent.run_eagerly != was_eager:
            agent.compile(run_eagerly=False)
        return history

    return call


def shorten(patch, limits):
    """Makes networks small and runs short. An agent's `fit` must still reach its first updates."""
    agents = kn.agents
    for cls in (agents.Agent, agents.SupervisedAgent):
        patch.setattr(cls, "evaluate", capped(cls.evaluate, limits))
        patch.setattr(cls, "fit", must_update(capped(cls.fit, limits)))
    fit_offline = agents.OffPolicyAgent.fit_offline
    patch.setattr(agents.OffPolicyAgent, "fit_offline", must_update(capped(fit_offline, limits)))
    patch.setattr(keras.Model, "fit", capped(keras.Model.fit, {"epochs": 1}))
    for cls in (agents.OffPolicyAgent, agents.SupervisedAgent, kn.planning.ASNet):
        patch.setattr(cls, "__init__", capped(cls.__init__, limits))
    # An on-policy agent's `None` has a meaning, so only PPO's own numbers are lowered.
    short_rollouts = {"update_epochs": 1, "rollout_steps": 256}
    patch.setattr(agents.PPO, "__init__", capped(agents.PPO.__init__, short_rollouts))
    patch.setattr(agents.OnPolicyAgent, "__init__", capped(agents.OnPolicyAgent.__init__, {}))


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Compiling would take most of the time, and the agents' contract covers XLA.
    monkeypatch.setattr("keras_noisy.runtime.suits_xla", lambda *_, **__: False)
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


@pytest.mark.parametrize(
    "page", slow_but_for(FIRST_PAGES, filter(blocks, PAGES)), ids=lambda page: page.name
)
def test_a_pages_code_runs(page, monkeypatch):
    shorten(monkeypatch, LIMITS)
    assert run_page(page, with_ray=False)["kn"] is kn


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", [p for p in EXAMPLES if "kn.distributed" not in p.read_text()], ids=lambda p: p.name
)
def test_an_example_runs(path, monkeypatch):
    shorten(monkeypatch, LIMITS)
    if "keras_tuner" in path.read_text():
        search = importlib.import_module("keras_tuner").GridSearch
        monkeypatch.setattr(search, "__init__", capped(search.__init__, {"max_trials": 2}))
    monkeypatch.setattr("sys.argv", [str(path)])
    assert runpy.run_path(str(path), run_name="__main__")["agent"].built


@pytest.mark.slow
def test_the_regression_examples_samples_spread_away_from_the_data():
    example = runpy.run_path(str(REGRESSION))
    model = example["train"](example["posterior_model"]())
    found = [example["spread_and_error"](model, *x) for x in example["DISTANCES"].values()]
    (on, error), (near, _), (far, _) = found
    assert error < 0.05 and 5 * on < near < far


@pytest.mark.slow
def test_the_gradient_tape_example_trains_sigma_and_logs(monkeypatch):
    monkeypatch.setattr("sys.argv", [str(GRADIENT_TAPE), "--steps=2000"])
    runpy.run_path(str(GRADIENT_TAPE), run_name="__main__")
    log = events("logs/gradient_tape/0")
    [sigma] = [tag for tag in log.Tags()["scalars"] if tag.endswith("sigma/online/hidden")]
    first, last = log.Scalars(sigma)
    assert (first.step, last.step) == (0, 2000) and first.value != last.value


@pytest.mark.slow
def test_the_docstrings_examples_hold():
    attempted = 0
    for found in pkgutil.walk_packages(kn.__path__, "keras_noisy."):
        module = importlib.import_module(found.name)
        result = doctest.testmod(module, globs={"keras": keras, "kn": kn, "np": np})
        assert not result.failed, found.name
        attempted += result.attempted
    assert attempted > 20


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_index_and_the_navigation_list_every_page():
    pages = {page.name for page in ROOT.glob("docs/*.md")}
    in_navigation = re.findall(r"^  - (\S+\.md)$", (ROOT / "mkdocs.yml").read_text(), re.MULTILINE)
    in_index = re.findall(r"\]\(([\w-]+\.md)\)", (ROOT / "docs/index.md").read_text())
    assert set(in_navigation) == pages
    assert {"index.md", *in_index} == pages

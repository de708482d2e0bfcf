"""Completion in a shell offers a package's public names, and nothing else."""

import rlcompleter

import pytest

import keras_noisy as kn

PACKAGES = [name for name in kn.__all__ if hasattr(getattr(kn, name), "__path__")]


@pytest.mark.parametrize("name", ["keras_noisy", *PACKAGES])
def test_completion_offers_only_public_names(name):
    package = getattr(kn, name, kn)
    offered = rlcompleter.Completer({"package": package}).attr_matches("package.")
    names = [text.removeprefix("package.").rstrip("()") for text in offered]
    assert sorted(names) == sorted(package.__all__)

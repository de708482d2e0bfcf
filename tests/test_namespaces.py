"""Completion in a shell and the manual's list both offer the public names, and nothing else."""

import inspect
import re
import rlcompleter

import pytest

import keras_noisy as kn
from tests.helpers import ROOT

PACKAGES = [name for name in kn.__all__ if hasattr(getattr(kn, name), "__path__")]


@pytest.mark.parametrize("name", ["keras_noisy", *PACKAGES])
def test_completion_offers_only_public_names(name):
    package = getattr(kn, name, kn)
    offered = rlcompleter.Completer({"package": package}).attr_matches("package.")
    names = [text.removeprefix("package.").rstrip("()") for text in offered]
    assert sorted(names) == sorted(package.__all__)


def test_the_manual_lists_each_public_name_once():
    public = []
    for name in kn.__all__:
        value = getattr(kn, name)
        if inspect.ismodule(value):
            public += [f"kn.{name}.{member}" for member in value.__all__]
        else:
            public.append(f"kn.{name}")

    listed = []
    for section in (ROOT / "docs/api.md").read_text().split("\n## ")[1:]:
        module = section.partition("\n")[0].strip("`")
        rows = re.findall(r"^\| \[?`(\w+)`", section, re.MULTILINE)
        listed += [f"{module}.{name}" for name in rows]
    assert sorted(listed) == sorted(public)

"""Recognises an unnamed problem by its contents, also in another process.

A script that is run again must find its problem's labels in a loaded agent, and a different problem
must not. A default name cannot tell the two apart. Where the contents cannot either, the problem
counts as new, since it then learns from its own teacher alone.
"""

import functools
import hashlib
import pickle
import sys
import types
import uuid
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import keras

_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
# A space sets these when it is sampled or printed, and stays the same space.
_CACHES_OF_A_SPACE = ("_np_random", "low_repr", "high_repr")


def fingerprint(value: object) -> str:
    """Returns a digest of all that `value` holds, with the user's code and what that code reads.

    A value that cannot be read in full, such as one with an open connection, gets a random digest,
    so that it is taken for nothing else.
    """
    digest = hashlib.sha256()
    try:
        _ContentPickler(types.SimpleNamespace(write=digest.update), protocol=4).dump(value)
    except Exception:  # An object's own pickling code may raise anything.
        return uuid.uuid4().hex
    return digest.hexdigest()[:32]


class _ContentPickler(pickle.Pickler):
    """Writes bytes that are only ever hashed. Plain pickle would write just a function's name."""

    def persistent_id(self, value: object) -> list[bytes] | None:
        """Sorts a set, since the order of a set of strings differs from process to process."""
        if isinstance(value, set | frozenset):
            return sorted(map(pickle.dumps, value))
        return None

    def reducer_override(self, value: object) -> Any:
        contents = _contents(value)
        if contents is None:
            return NotImplemented
        # As an object's state, the contents may refer back to the value.
        return object, (), contents


def _contents(value: Any) -> list[object] | None:
    """Returns what stands for `value`, or `None` if its own pickle does."""
    if isinstance(value, keras.Layer):
        return [type(value), [weight.numpy() for weight in value.weights]]
    if isinstance(value, gym.Space):
        own = [item for item in vars(value).items() if item[0] not in _CACHES_OF_A_SPACE]
        return [type(value), own]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, types.ModuleType):
        if _is_installed(value.__name__):
            return [value.__name__]
        return _members(value)
    if isinstance(value, type):
        if _is_installed(value.__module__):
            return None
        return [value.__qualname__, value.__bases__, _members(value)]
    if isinstance(value, types.FunctionType):
        return _function_contents(value)
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, classmethod | staticmethod):
        return [value.__func__]
    if callable(value) and hasattr(type(value), "cache_info"):  # From `functools.cache`.
        return [value.__wrapped__]
    return None


def _function_contents(function: types.FunctionType) -> list[object] | None:
    is_installed = _is_installed(function.__globals__.get("__name__", ""))
    if is_installed and not function.__closure__ and "<" not in function.__qualname__:
        return None
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    defaults = function.__defaults__, function.__kwdefaults__
    contents: list[object] = [function.__code__, defaults, captured]
    if is_installed:
        return contents
    names = sorted(set(_names_in(function.__code__)) & function.__globals__.keys())
    return [*contents, [function.__globals__[name] for name in names]]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _members(owner: type | types.ModuleType) -> list[object]:
    """Returns the attributes of a class or a module, without those that Python adds itself."""
    return [
        (name, member)
        for name, member in vars(owner).items()
        if isinstance(member, types.FunctionType) or not name.startswith(("__", "_abc_"))
    ]


def _is_installed(module_name: str) -> bool:
    """Whether a module is a library's, whose code is the same in every run."""
    package = module_name.partition(".")[0]
    if package == "keras_noisy" or package in sys.stdlib_module_names:
        return True
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return any(folder in path for folder in _PACKAGE_FOLDERS)

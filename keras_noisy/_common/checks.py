"""Argument checks that name what was expected and echo what was received."""

import difflib
import functools
import importlib
import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any, TypeGuard, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])

#: Observations, rewards and actions must stay below it: a larger square overflows float32.
LARGEST_VALUE = 1e18


def integer(name: str, value: object, minimum: int = 1) -> int:
    """Returns `value` as an int. A whole float such as `1e5` passes."""
    if not (_is_finite_number(value) and value == int(value) and value >= minimum):
        raise ValueError(
            f"`{name}` must be an integer of at least {minimum}. Received: {name}={value!r}"
        )
    return int(value)


def optional_integer(name: str, value: object, minimum: int = 1) -> int | None:
    return None if value is None else integer(name, value, minimum)


def number(name: str, value: object, low: float = 0.0, high: float = math.inf) -> float:
    """Returns `value` as a finite float in `[low, high]`."""
    if not (_is_finite_number(value) and low <= value <= high):
        if low == -math.inf:
            bounds = ""
        elif high == math.inf:
            bounds = f" of at least {low:g}"
        else:
            bounds = f" from {low:g} to {high:g}"
        raise ValueError(f"`{name}` must be a finite number{bounds}. Received: {name}={value!r}")
    return float(value)


def number_or_auto(name: str, value: object, low: float = 0.0) -> float | str:
    if isinstance(value, str):
        return choice(name, value, ("auto",))
    return number(name, value, low)


def positive(name: str, value: object, high: float = math.inf) -> float:
    """Returns `value` as a finite float in `(0, high]`."""
    if not (_is_finite_number(value) and 0 < value <= high):
        limit = f" and at most {high:g}" if high < math.inf else ""
        raise ValueError(f"`{name}` must be a number above 0{limit}. Received: {name}={value!r}")
    return float(value)


def optional_positive(name: str, value: object) -> float | None:
    return None if value is None else positive(name, value)


def choice(name: str, value: object, options: Sequence[Any]) -> Any:
    if value not in options:
        raise ValueError(f"`{name}` must be one of {tuple(options)}. Received: {name}={value!r}")
    return value


def choice_or_integer(name: str, value: object, options: Sequence[str]) -> str | int:
    if isinstance(value, str):
        return choice(name, value, options)
    return integer(name, value)


def flag(name: str, value: object) -> bool:
    return bool(choice(name, value, (True, False)))


def flag_or_auto(name: str, value: object) -> bool | str:
    if choice(name, value, ("auto", True, False)) == "auto":
        return "auto"
    return bool(value)


def truth(name: str, value: object) -> bool:
    """Returns `bool(value)`, but rejects a string, since `"False"` would count as true."""
    if isinstance(value, str):
        return flag(name, value)
    return bool(value)


def keywords(agent_class: type, given: Iterable[str]) -> None:
    """Rejects a keyword that no constructor of the class takes, and suggests a fix."""
    known = {"name", "input_shape", "input_dim"}
    for base in agent_class.__mro__:
        known.update(inspect.signature(base.__init__).parameters)  # type: ignore[misc]
    known -= {"self", "args", "kwargs"}
    for name in sorted(set(given) - known):
        near = difflib.get_close_matches(name, sorted(known), 1)
        hint = f"Did you mean `{near[0]}`?" if near else f"See `help({agent_class.__name__})`."
        if name in ("learning_rate", "lr"):
            hint = "Pass it to `compile`: `agent.compile(keras.optimizers.Adam(learning_rate))`."
        for method in ("fit", "compile"):
            if name in inspect.signature(getattr(agent_class, method)).parameters:
                hint = f"Pass it to `{method}`."
        raise ValueError(f"{agent_class.__name__} takes no argument `{name}`. {hint}")


def widths(name: str, value: object) -> tuple[int, ...]:
    """Returns layer widths, given as one integer or a sequence of them."""
    values = value if isinstance(value, list | tuple) else [value]
    return tuple(integer(name, width) for width in values)


def shaping(network: object, **settings: Any) -> dict[str, Any]:
    """Checks the arguments that configure a default network: `hidden_units`, and flags."""
    for name, value in settings.items():
        if value is not None and network is not None:
            raise ValueError(
                f"`{name}` applies only to the default network, and you passed your own. Leave it "
                f"out, or leave out your network. Received: {name}={value!r}"
            )
        if value is not None:
            settings[name] = widths(name, value) if name == "hidden_units" else flag(name, value)
    return settings


def explaining(hints: dict[str, str]) -> Callable[[_Function], _Function]:
    """Refuses the keywords in `hints`, which users expect of a method, each with its hint."""

    def decorate(method: _Function) -> _Function:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            for name in hints:
                if name in kwargs:
                    raise TypeError(f"`{method.__name__}` takes no `{name}`. {hints[name]}")
            return method(*args, **kwargs)

        return cast(_Function, call)

    return decorate


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This needs `{module}`, from the `{extra}` extra. In your clone of keras_noisy, "
            f'run: pip install ".[{extra}]"'
        ) from error


def _is_finite_number(value: object) -> TypeGuard[float]:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)

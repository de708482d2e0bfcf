"""Gymnasium spaces as JSON."""

import inspect
from typing import Any

import numpy as np
from gymnasium import spaces


def space_to_config(space: spaces.Space) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"kind": "Dict", "parts": [[k, space_to_config(v)] for k, v in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"kind": "Tuple", "parts": [space_to_config(part) for part in space]}
    common = {"shape": list(space.shape or ()), "dtype": np.dtype(space.dtype).name}
    if isinstance(space, spaces.Box):
        return {"kind": "Box", "low": _bound(space.low), "high": _bound(space.high), **common}
    if isinstance(space, spaces.Discrete):
        return {"kind": "Discrete", "n": int(space.n), "start": int(space.start), **common}
    if isinstance(space, spaces.MultiDiscrete):
        sizes = {"n": space.nvec.tolist(), "start": space.start.tolist()}
        return {"kind": "MultiDiscrete", **sizes, **common}
    return {"kind": "MultiBinary", **common}


def space_from_config(config: dict[str, Any]) -> spaces.Space:
    kind = config["kind"]
    if kind == "Dict":
        return spaces.Dict([(key, space_from_config(part)) for key, part in config["parts"]])
    if kind == "Tuple":
        return spaces.Tuple(space_from_config(part) for part in config["parts"])
    shape = tuple(config["shape"])
    dtype = np.dtype(config["dtype"]).type
    if kind == "Box":
        low = np.full(shape, np.array(config["low"], dtype))
        high = np.full(shape, np.array(config["high"], dtype))
        return spaces.Box(low, high, shape, dtype)
    if kind == "Discrete":
        if dtype is np.int64:
            return spaces.Discrete(config["n"], start=config["start"])
        if "dtype" not in inspect.signature(spaces.Discrete).parameters:
            raise ValueError(f"A `Discrete` of {config['dtype']} needs Gymnasium 1.2.2 or later.")
        return spaces.Discrete(config["n"], start=config["start"], dtype=dtype)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(config["n"], dtype, start=config["start"])
    return spaces.MultiBinary(shape)


def _bound(values: np.ndarray) -> Any:
    """Returns a bound for JSON: a scalar if uniform, and floats as text to allow infinity."""
    if values.size and (values == values.flat[0]).all():
        values = np.asarray(values.flat[0])
    if values.dtype.kind == "f":
        values = values.astype(str)
    return values.tolist()

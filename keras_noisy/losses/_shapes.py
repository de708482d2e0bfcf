"""Shape checks: `(B,)` against `(B, 1)` would broadcast silently."""

from typing import Any

from keras import ops

Tensor = Any


def with_rank(rank: int, **tensors: Tensor) -> list[Tensor]:
    """Returns the arguments as tensors, after checking their rank."""
    converted = [ops.convert_to_tensor(tensor) for tensor in tensors.values()]
    for name, tensor in zip(tensors, converted, strict=True):
        if len(tensor.shape) != rank:
            raise ValueError(
                f"`{name}` must have rank {rank}. Received: shape {tuple(tensor.shape)}"
            )
    return converted


def alike(**tensors: Tensor) -> list[Tensor]:
    """Returns the arguments in the float dtype of the first, after checking that shapes agree."""
    converted = [ops.convert_to_tensor(tensor) for tensor in tensors.values()]
    shapes = {name: tuple(x.shape) for name, x in zip(tensors, converted, strict=True)}
    first = tuple(converted[0].shape)
    for shape in shapes.values():
        known = [pair for pair in zip(shape, first, strict=False) if None not in pair]
        if len(shape) != len(first) or any(size != wanted for size, wanted in known):
            raise ValueError(f"These must have one shape. Received: {shapes}")
    dtype = ops.dtype(converted[0])
    return [ops.cast(tensor, dtype if "float" in dtype else "float32") for tensor in converted]

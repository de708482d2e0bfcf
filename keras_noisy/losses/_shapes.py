"""Shape checks: `(B,)` against `(B, 1)` would broadcast without a word."""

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

"""One layer of an Action Schema Network."""

from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

Tensor = Any


class Modules(keras.layers.Layer):
    """One layer: a dense module for each schema, or for each predicate.

    Args:
        counts: For each wiring table, how many neighbours an item has: its slots or its pools.
        neighbour_size, own_size: The feature widths of a neighbour and of the item itself.
        width: `None` gives one logit.
    """

    def __init__(
        self,
        counts: dict[str, int],
        neighbour_size: int,
        own_size: int,
        width: int | None,
        dropout: float,
        seeds: Iterator[int | None],
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.counts, dense = tuple(counts.items()), []
        for key, count in self.counts:
            module = keras.layers.Dense(
                width or 1,
                activation="elu" if width else None,
                kernel_initializer=keras.initializers.GlorotUniform(next(seeds)),
                name=key.partition("_")[2].replace("/", "_"),
                dtype=self.dtype_policy,
            )
            module.build((None, count * neighbour_size + own_size))
            dense.append(module)
        self.dense = dense
        # One dropout mask per batch: a mask per row would take three quarters of an update's time.
        self.drop = keras.layers.Dropout(
            dropout, (None, 1, None), seed=next(seeds), name="dropout", dtype=self.dtype_policy
        )
        self.built = True

    def call(
        self, others: Tensor, own: Tensor, wiring: dict[str, Tensor], training: bool = False
    ) -> Tensor:
        """Takes `(neighbours, B, size)` and `(items, B, size)`, and returns `(items, B, width)`."""
        if self.counts[0][0].startswith("pools"):
            # Padding indexes this row of -1. No ELU output is lower, and an empty pool gives -1.
            others = ops.concatenate([others, ops.zeros_like(others[:1]) - 1], 0)
        parts, start = [], 0
        for (key, count), module in zip(self.counts, self.dense, strict=True):
            if key not in wiring:
                continue
            items, seen = wiring[key].shape[0], ops.take(others, wiring[key], axis=0)
            if len(wiring[key].shape) == 3:
                seen = ops.max(seen, 2)
            x = ops.concatenate([*ops.unstack(seen, count, 1), own[start : start + items]], -1)
            x = module(ops.reshape(x, (-1, x.shape[-1])))
            parts.append(ops.reshape(x, (items, -1, module.units)))
            start += items
        return self.drop(ops.concatenate(parts, 0), training=training)

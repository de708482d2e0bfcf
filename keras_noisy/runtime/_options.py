"""How an agent's graphs run."""

import dataclasses
from collections.abc import Iterable
from typing import Literal

import keras

from keras_noisy.layers import layers_by_path
from keras_noisy.runtime._compiling import keras_allows_xla

Mode = Literal["xla", "graph", "eager"]


@dataclasses.dataclass
class CompileOptions:
    """The arguments of `Agent.compile` but the optimizer. The policy and the learner share them.

    Attributes:
        allows_xla: What `check_xla` last found.
    """

    steps_per_execution: int | str = "auto"
    jit_compile: bool | str = "auto"
    run_eagerly: bool = False
    overlap: bool | str = "auto"
    allows_xla: bool = dataclasses.field(default=True, compare=False)

    @property
    def mode(self) -> Mode:
        """The fastest way to run that the options allow. A graph's ops may still rule XLA out."""
        if self.run_eagerly:
            return "eager"
        if self.jit_compile and self.allows_xla:
            return "xla"
        return "graph"

    def check_xla(self, models: Iterable[keras.layers.Layer]) -> None:
        """Finds out whether Keras allows XLA in this process, and for every layer of `models`."""
        layers = [layer for model in models for layer in (model, *layers_by_path(model).values())]
        # With a GPU, Keras rules XLA out for an RNN that might use cuDNN. Only a trace can tell.
        others = [x for x in layers if not isinstance(x, keras.layers.GRU | keras.layers.LSTM)]
        self.allows_xla = all(layer.supports_jit for layer in others) and keras_allows_xla()

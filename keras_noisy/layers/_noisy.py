"""What makes a layer noisy, and how a noise sample reaches it."""

import contextlib
import contextvars
import inspect
import math
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, ClassVar, NamedTuple, Self

import keras
from keras import ops

from keras_noisy._common import checks
from keras_noisy.layers._generators import making_layers, noise_generator

Tensor = Any
Shape = tuple[Any, ...]
LayerSample = dict[str, Tensor]


class _Supply(NamedTuple):
    samples: dict[int, LayerSample]
    others_draw: bool


# Keras passes only `training` to nested layers, so noise samples go through a context variable.
_SUPPLIED: contextvars.ContextVar[_Supply | None] = contextvars.ContextVar(
    "keras_noisy_samples", default=None
)

# For each plain layer class, the last defined noisy class that names it in `plain_classes`.
_NOISY_CLASSES: dict[type, type["NoisyLayer"]] = {}


@contextlib.contextmanager
def supply(samples: dict[int, LayerSample], others_draw: bool = False) -> Iterator[None]:
    """Within the block, a layer uses the sample under its `id`.

    A layer with no sample uses its means, or with `others_draw` draws its own noise.
    """
    token = _SUPPLIED.set(_Supply(samples, others_draw))
    try:
        yield
    finally:
        _SUPPLIED.reset(token)


def is_noise_supplied() -> bool:
    """Whether this is inside a `supply` block."""
    return _SUPPLIED.get() is not None


class NoisyLayer(keras.layers.Layer):
    """The base of noisy layers, which are pure functions of weights, inputs and a noise sample.

    A subclass sets `plain_classes`, defines `noise_shapes` and `means_and_sigmas`, and gets its
    sample in `call` from `current_noise`. It names its arguments and its means as the plain layer
    does. `add_noise`, `strip_noise`, exploration, export and the sigma logs then work with it.

    Args:
        per_sample: Whether each row of a training batch gets its own noise.
        seed: Seeds the noise. A cloned or loaded layer draws other noise than its original.
    """

    #: The classes that `add_noise` replaces by this one. `strip_noise` goes back to the first.
    plain_classes: ClassVar[tuple[type[keras.layers.Layer], ...]] = ()
    #: Whether `add_noise` replaces those layers when it is given no list of layers.
    is_added_by_default: ClassVar[bool] = True
    # Whether its noise is learned. `noisy_layers`, and so the sigma logs, list only those.
    has_sigma: ClassVar[bool] = True
    # Whether a sample may hold several draws on its second axis, which becomes the output's last.
    takes_many_draws: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A subclass that only inherits `plain_classes` does not take its parent's place.
        for plain_class in vars(cls).get("plain_classes", ()):
            _NOISY_CLASSES[plain_class] = cls

    def __init__(self, *, per_sample: bool = False, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.per_sample = checks.flag("per_sample", per_sample)
        self.seed = checks.optional_integer("seed", seed, 0)
        self.seed_generator = noise_generator(self.seed)

    def noise_shapes(self) -> dict[str, Shape]:
        """Returns the shape of each array of a sample, without its leading axis."""
        raise NotImplementedError

    def means_and_sigmas(self) -> dict[str, tuple[keras.Variable, keras.Variable]]:
        """Returns the main weight and its sigma under "kernel", and any bias's under "bias"."""
        raise NotImplementedError

    def from_normal(self, normal: Tensor, xp: ModuleType) -> Tensor:
        """Turns standard normal values into noise. `xp` is `numpy` or `keras.ops`."""
        return normal

    def current_noise(self, inputs: Tensor, training: bool | None) -> LayerSample | None:
        """Returns the sample for this call, or `None` if the layer should use its means.

        Each array has a leading axis of 1, or of the batch size.
        """
        supplied = _SUPPLIED.get() or _Supply({}, others_draw=bool(training))
        sample = supplied.samples.get(id(self))
        if sample is None and supplied.others_draw:
            rows = ops.shape(inputs)[0] if self.per_sample else 1
            [sample] = draw_samples([self], rows)
        if sample is None:
            return None
        return {name: ops.cast(value, self.compute_dtype) for name, value in sample.items()}

    @classmethod
    def from_plain(cls, layer: keras.layers.Layer, **noisy_arguments: Any) -> Self:
        """Returns an unbuilt noisy layer with the settings of a plain `layer`."""
        config = _config_for(cls, layer)
        for name, value in layer.get_config().items():
            # The weights are copied, with any LoRA merged into them.
            is_in_weights = name.endswith("_initializer") or name.startswith("lora_")
            if value and name not in config and not is_in_weights:
                raise ValueError(
                    f"Cannot add noise to '{layer.name}', since {cls.__name__} takes no `{name}`. "
                    f"Pass the other layers as `layers`. Received: {name}={value!r}"
                )
        try:
            return cls.from_config(config | noisy_arguments)
        except (TypeError, ValueError) as error:
            unknown = sorted(noisy_arguments.keys() - _argument_names(cls))
            if not unknown:
                raise
            raise ValueError(
                f"Cannot add noise to '{layer.name}', since {cls.__name__} takes no "
                f"`{unknown[0]}`. Give its constructor that argument, or convert this layer in "
                f"another call without it: add_noise(model, layers=['{layer.name}'])."
            ) from error

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        with making_layers(as_copies=True):
            return super().from_config(config)

    def without_noise(self) -> keras.layers.Layer:
        """Returns an unbuilt plain layer whose weights are named like this layer's means."""
        if not self.plain_classes:
            raise NotImplementedError(
                f"{type(self).__name__} must set `plain_classes`, or define `without_noise`."
            )
        plain_class = self.plain_classes[0]
        return plain_class.from_config(_config_for(plain_class, self))


def draw_samples(
    layers: Sequence[NoisyLayer], rows: Any, generator: keras.random.SeedGenerator | None = None
) -> list[LayerSample]:
    """Draws a sample of tensors for each layer, from `generator` or else from the first layer's.

    All come from one random op, since XLA is slow to compile each, and to start it.
    """
    if not layers:
        return []
    size = sum(math.prod(shape) for layer in layers for shape in layer.noise_shapes().values())
    generator = generator or layers[0].seed_generator
    normal = keras.random.normal((rows, size), dtype="float32", seed=generator)
    samples = []
    start = 0
    for layer in layers:
        sample = {}
        for name, shape in layer.noise_shapes().items():
            end = start + math.prod(shape)
            sample[name] = layer.from_normal(ops.reshape(normal[:, start:end], (-1, *shape)), ops)
            start = end
        samples.append(sample)
    return samples


def noisy_class_for(layer: keras.layers.Layer) -> type[NoisyLayer] | None:
    """Returns the class that replaces `layer`. A subclass may compute anything, so it has none."""
    return _NOISY_CLASSES.get(type(layer))


def _argument_names(layer_class: type) -> set[str]:
    names: set[str] = set()
    for base in layer_class.__mro__:
        names.update(inspect.signature(base.__init__).parameters)  # type: ignore[misc]
    return names


def _config_for(layer_class: type, layer: keras.layers.Layer) -> dict[str, Any]:
    """Returns the part of `layer`'s config that the constructor of `layer_class` takes."""
    known = _argument_names(layer_class)
    config = {name: value for name, value in layer.get_config().items() if name in known}
    if "activation" in config:  # A plain function has no config, so it is passed as it is.
        config["activation"] = _own_activation(layer.activation)
    return config


def _own_activation(activation: Any) -> Any:
    """An activation that is a layer, as `PReLU` is, may have weights that must not be shared."""
    if not isinstance(activation, keras.layers.Layer):
        return activation
    copy = type(activation).from_config(activation.get_config())
    if activation.weights:
        copy.build_from_config(activation.get_build_config())
        copy.set_weights(activation.get_weights())
    return copy


def spread(noise: Tensor, rank: int, axis: int = -1) -> Tensor:
    """Reshapes `(rows, n)` to broadcast over a tensor of `rank` with its features on `axis`."""
    if rank == 2:
        return noise
    shape = [-1] + [1] * (rank - 1)
    shape[axis] = noise.shape[-1]
    return ops.reshape(noise, shape)

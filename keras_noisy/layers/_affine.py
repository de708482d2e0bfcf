"""The weights and the noise that dense, einsum and convolutional noisy layers have in common."""

import math
from types import ModuleType
from typing import Any, Self

import keras
from keras import activations, constraints, initializers, ops, regularizers

from keras_noisy._common import checks, configs
from keras_noisy._common.seeds import seed_stream
from keras_noisy.layers._arguments import Activation, Constraint, Initializer, Regularizer
from keras_noisy.layers._noisy import LayerSample, NoisyLayer, Shape, Tensor, spread

# Starting values from Fortunato et al. (2018), "Noisy Networks for Exploration".
_FACTORIZED_SIGMA0 = 0.5
_INDEPENDENT_SIGMA = 0.017

NOISE_ARGUMENTS = ("factorized", "sigma0", "per_sample", "sigma_regularizer", "seed")
# The arguments that a plain layer has too. They apply to the means alone.
_MEAN_ARGUMENTS = (
    "kernel_initializer",
    "bias_initializer",
    "kernel_regularizer",
    "bias_regularizer",
    "kernel_constraint",
    "bias_constraint",
)


class NoisyAffine(NoisyLayer):
    """`activation(transform(inputs, kernel) + bias)`, with learned noise on both weights."""

    _feature_axis = -1
    _features: int

    def __init__(
        self,
        *,
        activation: Activation,
        use_bias: bool,
        factorized: bool = True,
        sigma0: float | None = None,
        per_sample: bool = False,
        sigma_regularizer: Regularizer = None,
        seed: int | None = None,
        kernel_initializer: Initializer = None,
        bias_initializer: Initializer = None,
        kernel_regularizer: Regularizer = None,
        bias_regularizer: Regularizer = None,
        kernel_constraint: Constraint = None,
        bias_constraint: Constraint = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(per_sample=per_sample, seed=seed, **kwargs)
        if per_sample and not factorized:
            raise ValueError(
                "`per_sample=True` needs `factorized=True`: independent noise would take a whole "
                "kernel for each row. Received: factorized=False"
            )
        self.activation = activations.get(activation)
        self.use_bias = checks.flag("use_bias", use_bias)
        self.factorized = checks.flag("factorized", factorized)
        self.sigma0 = None if sigma0 is None else checks.number("sigma0", sigma0)
        self.sigma_regularizer = regularizers.get(sigma_regularizer)
        self.kernel_initializer = initializers.get(kernel_initializer)
        self.bias_initializer = initializers.get(bias_initializer)
        self.kernel_regularizer = regularizers.get(kernel_regularizer)
        self.bias_regularizer = regularizers.get(bias_regularizer)
        self.kernel_constraint = constraints.get(kernel_constraint)
        self.bias_constraint = constraints.get(bias_constraint)

    def _transform(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        raise NotImplementedError

    def _transform_rows(self, inputs: Tensor, kernels: Tensor) -> Tensor:
        """Transforms each row of `inputs` with its own kernel."""
        raise NotImplementedError

    def _count_features(self, input_shape: Shape) -> int:
        features = input_shape[self._feature_axis]
        if features is None:
            raise ValueError(
                f"Layer '{self.name}' needs a known number of input features. "
                f"Received: input_shape={input_shape}"
            )
        return features

    def _add_weights(self, kernel_shape: Shape, bias_shape: Shape, fan_in: int) -> None:
        limit = math.sqrt((1 if self.factorized else 3) / fan_in)
        if self.sigma0 is not None:
            sigma = self.sigma0 / math.sqrt(fan_in)
        elif self.factorized:
            sigma = _FACTORIZED_SIGMA0 * limit
        else:
            sigma = _INDEPENDENT_SIGMA
        seeds = seed_stream(self.seed)
        kernel_seed = next(seeds)
        bias_seed = next(seeds)

        def uniform(seed: int | None) -> initializers.Initializer:
            return initializers.RandomUniform(-limit, limit, seed)

        # Files store the weights in this order: the means, and then the sigmas.
        self.kernel = self.add_weight(
            name="kernel",
            shape=kernel_shape,
            initializer=self.kernel_initializer or uniform(kernel_seed),
            regularizer=self.kernel_regularizer,
            constraint=self.kernel_constraint,
        )
        self.bias = None
        if self.use_bias:
            self.bias = self.add_weight(
                name="bias",
                shape=bias_shape,
                initializer=self.bias_initializer or uniform(bias_seed),
                regularizer=self.bias_regularizer,
                constraint=self.bias_constraint,
            )
        self.kernel_sigma = self._add_sigma(self.kernel, sigma)
        self.bias_sigma = self._add_sigma(self.bias, sigma) if self.use_bias else None

    def _add_sigma(self, mean: keras.Variable, start: float) -> keras.Variable:
        return self.add_weight(
            name=f"{mean.name}_sigma",
            shape=mean.shape,
            initializer=initializers.Constant(start),
            regularizer=self.sigma_regularizer,
        )

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        inputs = ops.cast(inputs, self.compute_dtype)
        noise = self.current_noise(inputs, training)
        if noise is None:
            outputs = self._apply(inputs, self.kernel, self.bias)
        elif self.factorized:
            outputs = self._apply_factorized(inputs, noise)
        else:
            outputs = self._apply_independent(inputs, noise)
        return self.activation(outputs)

    def _apply(self, inputs: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
        outputs = self._transform(inputs, kernel)
        if bias is None:
            return outputs
        if self._feature_axis != -1:
            bias = self._spread(ops.expand_dims(bias, 0), outputs)
        return outputs + bias

    def _apply_factorized(self, inputs: Tensor, noise: LayerSample) -> Tensor:
        # Scaling the inputs and outputs equals scaling the kernel by the outer product, and it
        # gives each row its own sample at no extra cost.
        scaled = inputs * self._spread(noise["input"], inputs)
        deviation = self._apply(scaled, self.kernel_sigma, self.bias_sigma)
        deviation = deviation * self._spread(noise["output"], deviation)
        return self._apply(inputs, self.kernel, self.bias) + deviation

    def _apply_independent(self, inputs: Tensor, noise: LayerSample) -> Tensor:
        kernels = noise["kernel"] * self.kernel_sigma + self.kernel
        if kernels.shape[0] == 1:
            outputs = self._transform(inputs, ops.squeeze(kernels, 0))
        else:
            outputs = self._transform_rows(inputs, kernels)
        if not self.use_bias:
            return outputs
        return outputs + self._spread_bias(noise["bias"] * self.bias_sigma + self.bias, outputs)

    def _spread_bias(self, biases: Tensor, outputs: Tensor) -> Tensor:
        """Reshapes a bias for each row, to broadcast over `outputs`."""
        return self._spread(biases, outputs)

    def _spread(self, rows: Tensor, like: Tensor) -> Tensor:
        return spread(rows, len(like.shape), self._feature_axis)

    def noise_shapes(self) -> dict[str, Shape]:
        if self.factorized:
            return {"input": (self._features,), "output": (self.kernel.shape[-1],)}
        return {name: tuple(mean.shape) for name, (mean, _) in self.means_and_sigmas().items()}

    def from_normal(self, normal: Tensor, xp: ModuleType) -> Tensor:
        if self.factorized:
            return xp.sign(normal) * xp.sqrt(xp.abs(normal))
        return normal

    def means_and_sigmas(self) -> dict[str, tuple[keras.Variable, keras.Variable]]:
        pairs = {"kernel": (self.kernel, self.kernel_sigma)}
        if self.use_bias:
            pairs["bias"] = (self.bias, self.bias_sigma)
        return pairs

    def _plain_arguments(self) -> dict[str, Any]:
        """Returns arguments for the plain Keras layer, as objects, so that none needs a config."""
        names = (
            "activation",
            "use_bias",
            "name",
            "trainable",
            "activity_regularizer",
            *_MEAN_ARGUMENTS,
        )
        given = {name: getattr(self, name) for name in names} | {"dtype": self.dtype_policy}
        return {name: value for name, value in given.items() if value is not None}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return super().from_config(configs.for_this_keras(config))

    def get_config(self) -> dict[str, Any]:
        config = super().get_config() | {"activation": activations.serialize(self.activation)}
        for name in ("use_bias", *NOISE_ARGUMENTS, *_MEAN_ARGUMENTS):
            config[name] = keras.saving.serialize_keras_object(getattr(self, name))
        return config

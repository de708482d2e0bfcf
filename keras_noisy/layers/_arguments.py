"""The types of the arguments that Keras takes as a name, a config or an object."""

from collections.abc import Callable
from typing import Any, TypeAlias

import keras

Activation: TypeAlias = str | dict[str, Any] | Callable[..., Any] | None
Constraint: TypeAlias = str | dict[str, Any] | keras.constraints.Constraint | None
Initializer: TypeAlias = str | dict[str, Any] | keras.initializers.Initializer | None
Regularizer: TypeAlias = str | dict[str, Any] | keras.regularizers.Regularizer | None

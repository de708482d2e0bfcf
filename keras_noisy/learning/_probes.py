"""Lets a strategy that adapts, such as parameter noise, try the policy on recent states."""

import functools
from collections.abc import Callable

import numpy as np

from keras_noisy.acting import Policy
from keras_noisy.envs import View
from keras_noisy.exploration import Probe
from keras_noisy.runtime import Arrays


def make_probe(
    *,
    policy: Policy,
    draw_states: Callable[[], View],
    step: int,
    rng: np.random.Generator,
) -> Probe:
    def run(view: View, perturbation: np.ndarray | None) -> Arrays:
        outputs = policy.try_on(view, perturbation)
        if "values" in outputs:  # A softmax of the values must not depend on the rewards' units.
            values = outputs["values"]
            outputs["values"] = values / np.asarray(policy.scaling.returns.scale, values.dtype)
        return outputs

    def states() -> tuple[np.ndarray | None, Callable[[np.ndarray | None], Arrays]]:
        view = draw_states()
        mask = None if policy.spaces.mask_key is None else view[-1]
        return mask, functools.partial(run, view)

    return Probe(step=step, rng=rng, perturbation_size=policy.perturbation_size, states=states)

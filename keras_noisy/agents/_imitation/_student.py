"""An agent whose one network serves problems of different sizes."""

import contextlib
from typing import Any

import gymnasium as gym
import keras

from keras_noisy._common import checks
from keras_noisy._common.seeds import seed_stream
from keras_noisy.agents import _networks
from keras_noisy.agents._action_distributions import Categorical, PolicySampling
from keras_noisy.agents._agent import Agent
from keras_noisy.agents._imitation import _sizes
from keras_noisy.agents._imitation._dataset import sizes_of
from keras_noisy.agents._imitation._problem import Problem
from keras_noisy.agents._imitation._watched import watching
from keras_noisy.agents._policy import Policy
from keras_noisy.envs._spaces import Spaces
from keras_noisy.envs._stepper import Stepper
from keras_noisy.exploration import LayerNoise, Strategy

Tensor = Any


class Student(Agent):
    """The acting half of `Imitation`: a policy for each set of sizes, over the same weights."""

    _family = "policy"
    _policies: dict[Any, Policy]

    def build_for(self, env: Any) -> None:
        """Makes the network for a `kn.Problem` or an environment, and checks it."""
        super().build_for(env.env if isinstance(env, Problem) else env)

    def evaluate(
        self,
        env: Any,
        episodes: int = 10,
        *,
        seed: int | None = None,
        explore: bool = False,
        max_episode_steps: int = 30_000,
        verbose: int | str = "auto",
    ) -> dict[str, Any]:
        """As `Agent.evaluate`, on a `kn.Problem` or an environment of any size that fits.

        `explore=True` samples the policy. The results add `success_rate`, except for a
        `VectorEnv`. No teacher is asked.
        """
        limit = checks.integer("max_episode_steps", max_episode_steps)
        if isinstance(env, Problem):
            env, limit = env.env, min(limit, env.max_episode_steps or limit)
        options = {"seed": seed, "explore": explore, "max_episode_steps": limit, "verbose": verbose}
        if isinstance(env, gym.vector.VectorEnv):
            return super().evaluate(env, episodes, **options)  # type: ignore[arg-type]
        with watching(env) as (_, watched):
            watched.limit = limit
            results = super().evaluate(watched, episodes, **options)  # type: ignore[arg-type]
        return results | {"success_rate": watched.successes / len(results["returns"])}

    def _decide(self, outputs: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        return self._distribution.decide(outputs, mask)

    def _default_exploration(self) -> list[Strategy]:
        return [LayerNoise()] if self._policy.noise_layout.size else []

    def _default_network(self) -> keras.Model:
        seeds = seed_stream(self._streams.seed_for("networks"))
        inputs, x = _networks.observe(self._spaces, seeds)
        # As for DQN: the Nature network's width after a screen, and else two small layers.
        widths = self.hidden_units or ((512,) if _networks.has_screen(self._spaces) else (64, 64))
        x = _networks.hidden_layers(x, widths, seeds)
        # A start near the uniform policy lets the first rollouts see the most states.
        start = keras.initializers.Orthogonal(0.01, next(seeds))
        head = keras.layers.Dense(self._spaces.actions.size, kernel_initializer=start, name="head")
        return keras.Model(inputs, head(x), name="policy_network")

    def _build(self) -> None:
        _require_discrete(self._spaces)
        self._distribution = Categorical(self._spaces.actions)
        self._build_policy(self._resolve("network", self._default_network))
        self._policy.require_scores([self._spaces.actions.size], "logits")
        self._policies = {sizes_of(self._spaces): self._policy}
        self._by_shapes: dict[Any, Policy] = {}

    def _build_for(self, spaces: Spaces) -> None:
        if not self.built:
            super()._build_for(spaces)
            self._strategies.insert(0, PolicySampling(self._distribution))
        elif sizes_of(spaces) not in self._policies:
            _require_discrete(spaces)
            try:
                policy = self._new_policy(spaces)
                policy.require_scores([spaces.actions.size], "logits")
            except ValueError as error:
                raise ValueError(
                    f"{error}\nThis agent was built for {self._spaces!s:.300}. Problems may differ "
                    "in size only if the network takes any size, as `kn.planning.ASNet` does."
                ) from error
            self._policies[sizes_of(spaces)] = policy

    def _new_policy(self, spaces: Spaces) -> Policy:
        policy = Policy(self.network, spaces, self._decide)
        policy.snapshot = self._policy.snapshot
        return policy

    def _policy_of(self, spaces: Spaces) -> Policy:
        self._build_for(spaces)
        return self._policies[sizes_of(spaces)]

    def _policy_for(self, stepper: Stepper) -> Policy:
        return self._policy_of(stepper.detect_spaces(self.mask_key))

    def _policy_seeing(self, observation: Any, mask: Any, axes: int) -> Policy:
        # What fits no size goes to the first policy, whose checks say what is wrong with it.
        with contextlib.suppress(KeyError, IndexError, TypeError, ValueError):
            key = _sizes.shapes_of(observation, axes), _sizes.shapes_of(mask, 0)
            if key not in self._by_shapes:
                self._by_shapes[key] = self._resized(observation, mask, axes)
            return self._by_shapes[key]
        return self._policy

    def _resized(self, observation: Any, mask: Any, axes: int) -> Policy:
        spaces = _sizes.resized(self._spaces, observation, mask, axes)
        shapes = [[(x.path, x.space.shape) for x in s.leaves] for s in (spaces, self._spaces)]
        if shapes[0] == shapes[1] and spaces.actions.size == self._spaces.actions.size:
            return self._policy
        if sizes_of(spaces) not in self._policies and mask is None and spaces.mask_leaf is None:
            [size] = self._new_policy(spaces).output_shapes
            actions = gym.spaces.Discrete(size, start=spaces.actions.space.start)
            spaces = Spaces(spaces.observation_space, actions, spaces.mask_key)
        return self._policy_of(spaces)


def _require_discrete(spaces: Spaces) -> None:
    if not spaces.actions.discrete:
        raise ValueError(
            "Imitation needs Discrete actions. Wrap the environment in an ActionWrapper, such as "
            f"`gymnasium.wrappers.DiscretizeAction`. Received: {spaces.actions.space}"
        )

"""Exploration by going where the agent has seldom been."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from keras_noisy._common import checks
from keras_noisy._common.parts import register
from keras_noisy.exploration._atlas import Atlas
from keras_noisy.exploration._cells import Reader, checksum, row_checksum
from keras_noisy.exploration._experience import Experience
from keras_noisy.exploration._options import options_for
from keras_noisy.exploration._strategy import Context, Strategy, Traits
from keras_noisy.exploration._survey import Trail
from keras_noisy.exploration._turns import Turns


@register
class Novelty(Strategy):
    """Guides some episodes to the actions that were tried least, and back to the rewards found.

    It sorts observations into cells, counts where each action led from each cell, and plans on that
    map. It also leads the policy out where that goes round in a circle. No reward is changed. It
    steps back where rewards come often or cells never recur, and fades once a reward is found.

    It overrules the strategies before it, so put it last in a list.

    Args:
        share: The share of the episodes that it guides while no reward is known. 0 is none.

    Examples:
        >>> agent = kn.agents.SAC(exploration=kn.exploration.Novelty())
    """

    _config_names = ("share",)

    def __init__(self, share: float = 0.5) -> None:
        self.share = share
        self._atlas = Atlas()

    @property
    def share(self) -> float:
        """The share of the episodes that it guides while no reward is known."""
        return self._share

    @share.setter
    def share(self, value: float) -> None:
        self._share = checks.number("share", value, 0, 1)

    def attach(self, traits: Traits) -> list[Strategy]:
        if not issubclass(traits.actions.space_class, Discrete | Box):
            raise ValueError(
                f"Novelty is for Discrete or Box actions. Received: {traits.actions.space}"
            )
        self._reader = Reader(traits.leaves)
        self._options = options_for(traits.actions)
        self._atlas = Atlas()
        return [self]

    def observe(self, steps: Experience) -> None:
        if self._atlas.is_resting:
            self._atlas.rest_through(steps.reward, steps.terminated)
        elif self._share:
            self._atlas.add(self._trail_of(steps))

    def on_episode_begin(self, context: Context, envs: Sequence[int]) -> None:
        turns = context.memory(self)
        for env in envs:
            turns.pop(str(env), None)

    def choose(self, context: Context, actions: np.ndarray) -> np.ndarray:
        guidance = self._atlas.guidance
        context.has_guide = guidance is not None
        if guidance is None:
            return actions
        turns = context.memory(self)
        walks = {}
        for env in range(context.num_envs):
            if str(env) not in turns:
                turns[str(env)] = Turns(self._options.count)
            walk = turns[str(env)].next_walk(
                observation=row_checksum(context.observation, env),
                chance=self._share * guidance.need,
                rng=context.rng,
            )
            if walk is not None:
                walks[env] = walk
        if not walks:
            return actions
        readings = self._reader.read(context.observation)
        coordinates = guidance.tiles.coordinates(readings)
        actions = actions.copy()
        for env, walk in walks.items():
            option = walk.choose(
                ways=guidance.ways,
                cell=checksum(np.floor(coordinates[env]), readings.checksums.item(env)),
                place=coordinates[env].tobytes(),
                legal=None if context.mask is None else context.mask[env],
                rng=context.rng,
            )
            actions[env] = self._options.action(option)
        return actions

    def logs(self, step: int) -> dict[str, float]:
        guidance = self._atlas.guidance
        if guidance is None:
            return {"novelty_share": 0.0, "novelty_cells": 0}
        return {
            "novelty_share": self._share * guidance.need,
            "novelty_cells": int(np.count_nonzero(guidance.ways.cells >= 0)),
        }

    def get_state(self) -> dict[str, Any]:
        return self._atlas.get_state()

    def state_for_worker(self) -> dict[str, Any]:
        return self._atlas.only_guidance().get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        self._atlas.set_state(state)

    def _trail_of(self, steps: Experience) -> Trail:
        before = self._reader.read(steps.observation)
        after = self._reader.read(steps.next_observation)
        every_option = np.ones((len(steps.reward), self._options.count), bool)
        return Trail(
            checksums=before.checksums,
            quantities=before.quantities,
            next_checksums=after.checksums,
            next_quantities=after.quantities,
            option=self._options.nearest(steps.action),
            reward=steps.reward,
            terminated=steps.terminated,
            legal=every_option if steps.mask is None else steps.mask,
            next_legal=every_option if steps.next_mask is None else steps.next_mask,
        )

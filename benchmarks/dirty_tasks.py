"""An oven in natural units, and the ways in which its data can be dirty, for screen.py.

A kind of dirt changes what the agent sees of the oven, and never what is scored.
"""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete
from screen_tasks import Policy, Task

_EPISODE_STEPS = 50
_SCORED_EPISODES = 40
# The readings: the oven's temperature, its target and the room's, in kelvin, and the uptime.
_READINGS = 4


class Dirt:
    """Clean data. A subclass draws its faults, given the number of steps that the run will have."""

    #: How many times as long the run is, since the task comes in that many stages.
    stages = 1

    def __init__(self, rng: np.random.Generator, steps: int) -> None:
        self.rng = rng
        self.steps = steps

    def reading(self, readings: np.ndarray, step: int | None) -> np.ndarray:
        """Takes a batch. `step` counts the steps of training, and is `None` once that is over."""
        return readings

    def reward(self, reward: float, step: int) -> float:
        return reward

    def best_excess(self, step: int) -> float:
        """Returns how many kelvin above its target the oven pays best."""
        return 0.0

    def _wild_steps(self) -> dict[int, float]:
        """Returns one to four steps, one of them among the first ten, and a wild size for each."""
        steps = [
            self.rng.integers(1, 10),
            *self.rng.integers(self.steps, size=self.rng.integers(4)),
        ]
        return {int(x): self.rng.choice([-1, 1]) * 10 ** self.rng.uniform(3, 8) for x in steps}


class WildRewards(Dirt):
    def __init__(self, rng: np.random.Generator, steps: int) -> None:
        super().__init__(rng, steps)
        self.wild = self._wild_steps() | {int(rng.integers(steps)): 10 ** rng.uniform(3, 8)}

    def reward(self, reward: float, step: int) -> float:
        return self.wild.get(step, reward)


class WildReadings(Dirt):
    def __init__(self, rng: np.random.Generator, steps: int) -> None:
        super().__init__(rng, steps)
        self.wild = self._wild_steps()

    def reading(self, readings: np.ndarray, step: int | None) -> np.ndarray:
        if step in self.wild:
            readings[:, self.rng.integers(2)] = 10 * self.wild[step]
        return readings


class Sentinels(Dirt):
    """Each of the three thermometers gives -9999 in 1% to 3% of its readings, when scored too."""

    def __init__(self, rng: np.random.Generator, steps: int) -> None:
        super().__init__(rng, steps)
        self.share = rng.uniform(0.01, 0.03)

    def reading(self, readings: np.ndarray, step: int | None) -> np.ndarray:
        thermometers = readings[:, :3]
        thermometers[self.rng.random(thermometers.shape) < self.share] = -9999
        return readings


class Offsets(Dirt):
    """Readings lie near a Unix time, and every reward is 100 to 10,000 higher or lower."""

    def __init__(self, rng: np.random.Generator, steps: int) -> None:
        super().__init__(rng, steps)
        self.added = rng.choice([-1, 1]) * 10 ** rng.uniform(2, 4)

    def reading(self, readings: np.ndarray, step: int | None) -> np.ndarray:
        return readings + 1.7e9

    def reward(self, reward: float, step: int) -> float:
        return reward + self.added


class Drift(Dirt):
    """The sensors' zero wanders by 100 to 200 kelvin in a run, and the uptime counts steps."""

    def __init__(self, rng: np.random.Generator, steps: int) -> None:
        super().__init__(rng, steps)
        self.kelvin = rng.choice([-1, 1]) * rng.uniform(100, 200)

    def reading(self, readings: np.ndarray, step: int | None) -> np.ndarray:
        step = self.steps if step is None else step
        readings[:, :3] += self.kelvin * step / self.steps
        readings[:, 3] = step
        return readings


class RewardStage(Dirt):
    """A first stage pays best 10 kelvin off the target, and 1,000 times as much or as little."""

    stages = 2

    def __init__(self, rng: np.random.Generator, steps: int) -> None:
        super().__init__(rng, steps)
        self.factor = rng.choice([1e3, 1e3, 1e-3])
        self.excess = rng.choice([-10, 10])

    def reward(self, reward: float, step: int) -> float:
        return reward * self.factor if step < self.steps else reward

    def best_excess(self, step: int) -> float:
        return self.excess if step < self.steps else 0.0


class ReadingStage(Dirt):
    """A first stage has its readings in units 1,000 times as large or as small."""

    stages = 2

    def __init__(self, rng: np.random.Generator, steps: int) -> None:
        super().__init__(rng, steps)
        self.factor = rng.choice([1e3, 1e-3])

    def reading(self, readings: np.ndarray, step: int | None) -> np.ndarray:
        return readings * self.factor if step is not None and step < self.steps else readings


DIRT: dict[str, type[Dirt]] = {
    "clean": Dirt,
    "wild-rewards": WildRewards,
    "wild-readings": WildReadings,
    "sentinels": Sentinels,
    "offsets": Offsets,
    "drift": Drift,
    "reward-stage": RewardStage,
    "reading-stage": ReadingStage,
}


class Oven(Task):
    """Holds an oven at a target that is drawn for each episode, and pays for each kelvin off.

    Random actions score 0, and a rule that knows the oven's constants scores 1.

    Args:
        rng: Draws the oven, and then its dirt.
        dirt: A key of `DIRT`.
        steps: Those of one stage of the run.
        is_discrete: Whether the heater has three settings, and not a range of watts.
    """

    observation_space = Box(-np.inf, np.inf, (_READINGS,), np.float64)

    def __init__(self, rng: np.random.Generator, dirt: str, steps: int, is_discrete: bool) -> None:
        self.watts = rng.uniform(1000, 4000)
        self.kelvin_per_step = rng.uniform(12, 20)
        self.leak = self.kelvin_per_step / rng.uniform(280, 360)
        self.cost_per_kelvin = 10 ** rng.uniform(-2, -1)
        self.action_space: gym.Space = Discrete(3) if is_discrete else Box(0, self.watts, (1,))
        self.dirt = DIRT[dirt](rng, steps)
        self.total = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self._starts(self.np_random, 1)
        self.time = 0
        return self.dirt.reading(self.state.copy(), self.total)[0], {}

    def step(self, action):
        power = self._power(np.asarray(action)[None])
        [excess] = self._advance(self.state, power, self.np_random)
        cost = self.cost_per_kelvin * abs(excess - self.dirt.best_excess(self.total))
        reward = self.dirt.reward(-float(cost), self.total)
        self.time += 1
        self.total += 1
        reading = self.dirt.reading(self.state.copy(), self.total)[0]
        return reading, reward, False, self.time == _EPISODE_STEPS, {}

    def score(self, policy: Policy) -> float:
        rng = np.random.default_rng(0)

        def agent(states: np.ndarray) -> np.ndarray:
            return self._power(policy(self.dirt.reading(states.copy(), None)))

        def random(states: np.ndarray) -> np.ndarray:
            return self._rounded(rng.uniform(0, 1, len(states)))

        def rule(states: np.ndarray) -> np.ndarray:
            wanted = states[:, 1] - states[:, 0] + self.leak * (states[:, 0] - states[:, 2])
            return self._rounded(np.clip(wanted / self.kelvin_per_step, 0, 1))

        lowest = self._mean_reward(random)
        return (self._mean_reward(agent) - lowest) / (self._mean_reward(rule) - lowest)

    def _mean_reward(self, choose_power: Policy) -> float:
        rng = np.random.default_rng(1)
        states = self._starts(rng, _SCORED_EPISODES)
        excesses = [self._advance(states, choose_power(states), rng) for _ in range(_EPISODE_STEPS)]
        return -self.cost_per_kelvin * float(np.abs(excesses).mean())

    def _starts(self, rng: np.random.Generator, count: int) -> np.ndarray:
        target = rng.uniform(380, 520, count)
        start = target + rng.uniform(-40, 40, count)
        return np.stack([start, target, rng.uniform(285, 300, count), np.zeros(count)], axis=1)

    def _power(self, actions: np.ndarray) -> np.ndarray:
        """Returns each action as a share of the full power."""
        if isinstance(self.action_space, Discrete):
            return actions / 2
        return np.clip(actions[:, 0] / self.watts, 0, 1)

    def _rounded(self, power: np.ndarray) -> np.ndarray:
        return np.round(2 * power) / 2 if isinstance(self.action_space, Discrete) else power

    def _advance(
        self, states: np.ndarray, power: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Moves `states` on by a step, and returns how far each oven is above its target."""
        lost = self.leak * (states[:, 0] - states[:, 2])
        states[:, 0] += self.kelvin_per_step * power - lost + rng.normal(0, 1, len(states))
        return states[:, 0] - states[:, 1]

"""Small tasks whose best policy is known exactly, for screen.py.

A task draws its sizes, bounds and rewards from the generator that it is given. It needs no
TensorFlow.
"""

from collections.abc import Callable

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

#: Maps a batch of observations to a batch of actions.
Policy = Callable[[np.ndarray], np.ndarray]


class Task(gym.Env):
    """An environment that knows its best policy, and scores any other.

    Attributes:
        gamma: The discount for which that policy is the best.
    """

    gamma = 0.99

    def best_actions(self, observations: np.ndarray) -> np.ndarray:
        """The best policy."""
        raise NotImplementedError

    def score(self, policy: Policy) -> float:
        """Returns 1 for the best policy, and 0 for one that has learned nothing."""
        raise NotImplementedError


def _normalized(value: np.ndarray, baseline: np.ndarray, best: np.ndarray) -> np.ndarray:
    return (value - baseline) / (best - baseline)


def _action_box(low: np.ndarray, high: np.ndarray) -> Box:
    return Box(low.astype(np.float32), high.astype(np.float32))


class Arms(Task):
    """A bandit with a few contexts and noisy rewards. Random actions score 0.

    In each context, one arm pays 1 on average and the others between -1 and 0.5.
    """

    def __init__(self, rng: np.random.Generator) -> None:
        contexts = int(rng.integers(2, 6))
        arms = int(rng.integers(2, 7))
        self.observation_space = Discrete(contexts)
        self.action_space = Discrete(arms)
        self.means = rng.uniform(-1, 0.5, (contexts, arms))
        self.means[np.arange(contexts), rng.integers(arms, size=contexts)] = 1
        self.noise = rng.uniform(0, 0.5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.context = int(self.np_random.integers(len(self.means)))
        return self.context, {}

    def step(self, action):
        reward = self.np_random.normal(self.means[self.context, action], self.noise)
        return self.context, reward, True, False, {}

    def best_actions(self, observations: np.ndarray) -> np.ndarray:
        return self.means[observations].argmax(-1)

    def score(self, policy: Policy) -> float:
        contexts = np.arange(len(self.means))
        value = self.means[contexts, policy(contexts)].mean()
        return float(_normalized(value, self.means.mean(), self.means.max(1).mean()))


class Chain(Task):
    """A row of states, whose far end pays 1 and ends the episode. Random actions score 0.

    In each state one action moves on, though it may slip and stay. One goes back, and one ends the
    episode for a small reward. Which action does what is drawn for each state.
    """

    def __init__(self, rng: np.random.Generator) -> None:
        states = int(rng.integers(3, 7))
        self.observation_space = Discrete(states)
        self.action_space = Discrete(3)
        self.gamma = rng.uniform(0.9, 0.99)
        slip = rng.uniform(0, 0.2)
        small_reward = rng.uniform(0, 0.1)
        # The chance of each next state. The last one stands for the end of the episode.
        self.moves = np.zeros((states, 3, states + 1))
        self.end_rewards = np.zeros((states, 3))
        for state in range(states):
            on, back, stop = rng.permutation(3)
            self.moves[state, on, state + 1] = 1 - slip
            self.moves[state, on, state] = slip
            self.moves[state, back, max(state - 1, 0)] = 1
            self.moves[state, stop, states] = 1
            self.end_rewards[state, on] = 1
            self.end_rewards[state, stop] = small_reward
        self._mean_rewards = self.moves[:, :, -1] * self.end_rewards
        self._best = self._policy_iteration()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(len(self.moves)))
        self.time = 0
        return self.state, {}

    def step(self, action):
        self.time += 1
        following = int(self.np_random.multinomial(1, self.moves[self.state, action]).argmax())
        if following == len(self.moves):
            return self.state, self.end_rewards[self.state, action], True, False, {}
        self.state = following
        return self.state, 0.0, False, self.time == 5 * len(self.moves), {}

    def values(self, probabilities: np.ndarray) -> np.ndarray:
        """Returns each state's value, given the probability of each action in each state."""
        moves = np.einsum("sa,san->sn", probabilities, self.moves[:, :, :-1])
        rewards = (probabilities * self._mean_rewards).sum(1)
        return np.linalg.solve(np.eye(len(moves)) - self.gamma * moves, rewards)

    def best_actions(self, observations: np.ndarray) -> np.ndarray:
        return self._best[observations]

    def score(self, policy: Policy) -> float:
        actions = policy(np.arange(len(self.moves)))
        value = self.values(np.eye(3)[actions]).mean()
        random = self.values(np.full(self.end_rewards.shape, 1 / 3)).mean()
        best = self.values(np.eye(3)[self._best]).mean()
        return float(_normalized(value, random, best))

    def _policy_iteration(self) -> np.ndarray:
        actions = np.zeros(len(self.moves), int)
        while True:
            following = self.moves[:, :, :-1] @ self.values(np.eye(3)[actions])
            improved = (self._mean_rewards + self.gamma * following).argmax(1)
            if (improved == actions).all():
                return actions
            actions = improved


class Aim(Task):
    """A one-step task that pays minus the squared distance from a target. Random actions score 0.

    In half of the draws the target moves with the observation's first entry. The other entries
    are noise. Each entry of the action is scored alone, and the lowest score counts, since the
    widest entry would hide a fault in the others.
    """

    def __init__(self, rng: np.random.Generator) -> None:
        size = int(rng.integers(2, 4))
        low = rng.uniform(-5, 5, size)
        # The widest range is two to three times the narrowest.
        width = rng.uniform(1, 2) * rng.permutation(np.linspace(1, rng.uniform(2, 3), size))
        self.observation_space = Box(-1, 1, (3,))
        self.action_space = _action_box(low, low + width)
        self.centre = low + width * rng.uniform(0.2, 0.8, size)
        self.slope = width * rng.uniform(-0.15, 0.15, size) * rng.integers(2)
        self.scored_observations = rng.uniform(-1, 1, (200, 3)).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation = self.np_random.uniform(-1, 1, 3).astype(np.float32)
        return self.observation, {}

    def step(self, action):
        reward = -np.sum(np.square(action - self.best_actions(self.observation)))
        return self.observation, reward, True, False, {}

    def best_actions(self, observations: np.ndarray) -> np.ndarray:
        return (self.centre + self.slope * observations[..., :1]).astype(np.float32)

    def score(self, policy: Policy) -> float:
        low = self.action_space.low
        high = self.action_space.high
        targets = self.best_actions(self.scored_observations)
        cost = np.square(policy(self.scored_observations) - targets).mean(0)
        random_cost = np.square((low + high) / 2 - targets).mean(0) + np.square(high - low) / 12
        return float((1 - cost / random_cost).min())


class Echo(Task):
    """Pays 1 for repeating the observation to within a quarter of the action's range.

    The observation's [-1, 1] stands for that range. An episode has many steps, but no action
    changes what follows. Random actions score 0.
    """

    _LENGTH = 100
    # One minus the chance that two uniform numbers in [0, 1] differ by over a quarter.
    _RANDOM_REWARD = 1 - 0.75**2

    def __init__(self, rng: np.random.Generator) -> None:
        self.centre = rng.uniform(-5, 5, 1)
        self.radius = rng.uniform(0.5, 5)
        self.observation_space = Box(-1, 1, (1,))
        self.action_space = _action_box(self.centre - self.radius, self.centre + self.radius)
        self.gamma = rng.uniform(0.2, 0.6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._observe(), {}

    def step(self, action):
        self.time += 1
        reward = float(self._hits(self.observation, action).item())
        return self._observe(), reward, False, self.time == self._LENGTH, {}

    def best_actions(self, observations: np.ndarray) -> np.ndarray:
        actions = (self.centre + self.radius * observations).astype(np.float32)
        return actions.clip(self.action_space.low, self.action_space.high)

    def score(self, policy: Policy) -> float:
        observations = np.linspace(-1, 1, 201, dtype=np.float32)[:, None]
        reward = self._hits(observations, policy(observations)).mean()
        return float(_normalized(reward, self._RANDOM_REWARD, 1))

    def _observe(self) -> np.ndarray:
        self.observation = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.observation

    def _hits(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return np.abs(actions - self.best_actions(observations)) <= self.radius / 2


class Regulator(Task):
    """Linear-quadratic control: `x' = A x + B u`, at a cost of `x.x + r u.u` a step.

    The bounds lie outside what the best controller uses, by a drawn factor on each side. Random
    actions cost so much that any policy would score well against them, so `u = 0` scores 0.
    """

    gamma = 0.9
    _LENGTH = 20
    # Scored episodes are so long that the discount leaves a 500th of a lasting cost out.
    _SCORED_LENGTH = 60
    _STATE_LIMIT = 5.0

    def __init__(self, rng: np.random.Generator) -> None:
        size = int(rng.integers(1, 3))
        turn, _ = np.linalg.qr(rng.normal(size=(size, size)))
        self.a = turn @ np.diag(rng.uniform(0.8, 1.0, size)) @ turn.T
        self.b = turn @ np.diag(rng.uniform(0.3, 0.7, size))
        self.r = rng.uniform(0.1, 1.0)
        self.gain = self._riccati_gain()
        self.starts = rng.uniform(-1, 1, (64, size))
        # The best controller's largest action is its first, from a corner of the starts.
        largest = np.abs(self.gain).sum(1)
        below, above = largest * rng.uniform(1.1, 2.0, (2, size))
        self.observation_space = Box(-self._STATE_LIMIT, self._STATE_LIMIT, (size,))
        self.action_space = _action_box(-below, above)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, len(self.a)).astype(np.float32)
        self.time = 0
        return self.state, {}

    def step(self, action):
        self.time += 1
        self.state, cost = self._advance(self.state, action)
        return self.state, -float(cost), False, self.time == self._LENGTH, {}

    def best_actions(self, observations: np.ndarray) -> np.ndarray:
        actions = (-observations @ self.gain.T).astype(np.float32)
        return actions.clip(self.action_space.low, self.action_space.high)

    def score(self, policy: Policy) -> float:
        idle = self.mean_return(np.zeros_like)
        best = self.mean_return(self.best_actions)
        return float(_normalized(self.mean_return(policy), idle, best))

    def mean_return(self, policy: Policy) -> float:
        """Returns the policy's mean discounted return from `starts`."""
        states = self.starts.astype(np.float32)
        total = 0.0
        for time in range(self._SCORED_LENGTH):
            states, costs = self._advance(states, policy(states))
            total -= self.gamma**time * costs.mean()
        return total

    def _advance(self, states: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        costs = np.square(states).sum(-1) + self.r * np.square(actions).sum(-1)
        following = states @ self.a.T + actions @ self.b.T
        return following.clip(-self._STATE_LIMIT, self._STATE_LIMIT).astype(np.float32), costs

    def _riccati_gain(self) -> np.ndarray:
        # The discounted problem is the undiscounted one with these matrices.
        a = np.sqrt(self.gamma) * self.a
        b = np.sqrt(self.gamma) * self.b
        identity = np.eye(len(a))
        cost = identity
        for _ in range(500):
            gain = np.linalg.solve(self.r * identity + b.T @ cost @ b, b.T @ cost @ a)
            cost = identity + a.T @ cost @ (a - b @ gain)
        return gain


TASKS: dict[str, Callable[[np.random.Generator], Task]] = {
    "arms": Arms,
    "chain": Chain,
    "aim": Aim,
    "echo": Echo,
    "regulator": Regulator,
}

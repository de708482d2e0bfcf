"""Small PettingZoo games whose steps can be worked out by hand."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class Turns(AECEnv):
    """Seats a and b move in turn, and see the number of moves made.

    Move `t`, counted from 1, pays the mover `t` and the other seat `10 * t`.
    """

    metadata = {"name": "turns"}
    possible_agents = ("a", "b")

    def __init__(self, moves=5, truncates=False):
        self.moves = moves
        self.truncates = truncates

    def observation_space(self, agent):
        return spaces.Box(0, 100, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.time = 0
        self.agents = list(self.possible_agents)
        self.agent_selection = "a"
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        return np.float32([self.time])

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            self._was_dead_step(action)
            return
        other = "b" if mover == "a" else "a"
        self.time += 1
        self.forget(mover)
        self.rewards = dict(zip((mover, other), self.play(action), strict=True))
        self._accumulate_rewards()
        if self.is_over():
            flags = self.truncations if self.truncates else self.terminations
            flags.update(a=True, b=True)
        self.agent_selection = other

    def forget(self, mover):
        self._cumulative_rewards[mover] = 0.0

    def play(self, action):
        return float(self.time), 10.0 * self.time

    def is_over(self):
        return self.time == self.moves


class Nim(Turns):
    """Take one or two of seven stones. Whoever takes the last wins, as the first seat can."""

    def observation_space(self, agent):
        return spaces.Dict(stones=spaces.Discrete(8), action_mask=spaces.MultiBinary(2))

    def reset(self, seed=None, options=None):
        super().reset()
        self.stones = 7

    def observe(self, agent):
        return {"stones": self.stones, "action_mask": np.int8([self.stones > 0, self.stones > 1])}

    def play(self, action):
        assert action < self.stones
        self.stones -= int(action) + 1
        return (1.0, -1.0) if self.is_over() else (0.0, 0.0)

    def is_over(self):
        return not self.stones


class Shifts(ParallelEnv):
    """Seat a works at steps 1 to 4 and is cut off, b at 1 to 2, and c joins for 3 to 4.

    A seat sees its number and the time, and earns ten times its number plus the time.
    """

    metadata = {"name": "shifts"}
    possible_agents = ("a", "b", "c")

    def __init__(self, actions=None):
        self.actions = actions or spaces.Discrete(2)

    def observation_space(self, agent):
        return spaces.Box(0, 100, (2,))

    def action_space(self, agent):
        return self.actions

    def reset(self, seed=None, options=None):
        self.time = 0
        self.agents = ["a", "b"]
        return self.observe(self.agents), {agent: {} for agent in self.agents}

    def observe(self, agents):
        return {agent: np.float32([" abc".index(agent), self.time]) for agent in agents}

    def step(self, actions):
        assert list(actions) == self.agents and all(map(self.actions.contains, actions.values()))
        self.time += 1
        self.agents = {2: ["a", "c"], 4: []}.get(self.time, self.agents)
        seats = list(dict.fromkeys([*actions, *self.agents]))
        rewards = {x: 10.0 * " abc".index(x) + self.time if x in actions else 0.0 for x in seats}
        terminations = {x: x not in self.agents and x != "a" for x in seats}
        truncations = {x: x not in self.agents and x == "a" for x in seats}
        return self.observe(seats), rewards, terminations, truncations, {x: {} for x in seats}

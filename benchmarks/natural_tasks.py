"""Tasks in their own units, as people write them, each with the rule that one would try first.

The tasks and the rules were fixed before any agent ran on them. Each rule's constants are the best
of a coarse grid, on episodes that no evaluation uses. Do not change either to help an agent.

No random draw depends on an action, so every policy meets the same luck from the same seed.
"""

import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

Observation = dict[str, Any]


def _floats(size: int, low: float = -np.inf) -> Box:
    return Box(low, np.inf, (size,), np.float64)


def _counts(size: int) -> Box:
    return Box(0, np.inf, (size,), np.int64)


class NaturalTask(gym.Env):
    """An episode of `LENGTH` steps. It is terminated if `FINITE`, and else truncated."""

    LENGTH: int
    FINITE = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self.time = 0
        self._start()
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        reward = self._advance(action)
        self.time += 1
        over = self.time == self.LENGTH
        return self._observe(), reward, over and self.FINITE, over and not self.FINITE, {}

    def rule(self, observation: Observation) -> Any:
        """Returns the simple rule's action, from nothing but what an agent sees."""
        raise NotImplementedError

    def _start(self) -> None:
        raise NotImplementedError

    def _advance(self, action: Any) -> float:
        """Plays one step, and returns its reward."""
        raise NotImplementedError

    def _observe(self) -> Observation:
        raise NotImplementedError


class Queue(NaturalTask):
    """Runs one to five servers for each minute of two hours. The costs are thousandths of a dollar.

    Servers cost rent, and a fee to start. Jobs cost for each minute of waiting, and more if they
    find the queue full. The rule rents what the expected arrivals and a share of the queue need.
    """

    observation_space = Dict(
        waiting=_counts(1), arrivals_per_second=_floats(1, 0), running=Discrete(5, start=1)
    )
    action_space = Discrete(5)
    LENGTH = 120
    JOBS_PER_SERVER, ROOM = 20, 100
    RENT, START_FEE, WAITING_COST, DROP_COST = 0.002, 0.001, 0.0001, 0.0005
    QUEUE_SHARE = 0.75

    def rule(self, observation: Observation) -> int:
        jobs = 60 * observation["arrivals_per_second"][0]
        jobs += self.QUEUE_SHARE * observation["waiting"][0]
        return min(max(round(jobs / self.JOBS_PER_SERVER), 1), 5) - 1

    def _start(self) -> None:
        self.waiting, self.running = int(self.np_random.integers(20)), 3
        self.rate = self.np_random.uniform(0.4, 1.2)

    def _advance(self, action: Any) -> float:
        servers, rng = int(action) + 1, self.np_random
        left = max(self.waiting + rng.poisson(60 * self.rate) - servers * self.JOBS_PER_SERVER, 0)
        self.waiting = min(left, self.ROOM)
        cost = self.RENT * servers + self.START_FEE * max(servers - self.running, 0)
        cost += self.WAITING_COST * self.waiting + self.DROP_COST * (left - self.waiting)
        self.running = servers
        self.rate = max(self.rate + 0.05 * (0.8 - self.rate) + rng.normal(0, 0.08), 0.05)
        return -cost

    def _observe(self) -> Observation:
        return {
            "waiting": np.array([self.waiting], np.int64),
            "arrivals_per_second": np.array([self.rate]),
            "running": self.running,
        }


class Thermostat(NaturalTask):
    """Sets a heater's watts for each quarter of an hour of a day, and pays in euros.

    It pays for energy and, from 7:00 to 22:00, for each kelvin away from 294. The rule is a
    proportional thermostat on a timer, which is off for the night.
    """

    observation_space = Dict(
        kelvin=_floats(2, 0),  # Inside and outside.
        second_of_day=_floats(1, 0),
        occupied=MultiBinary(1),
    )
    action_space = Box(0, 4000, (1,), np.float64)
    LENGTH = 96
    SECONDS, JOULES_PER_KELVIN, WATTS_PER_KELVIN = 900, 2e6, 120
    COMFORT, EUROS_PER_JOULE, EUROS_PER_KELVIN = 294.0, 0.3 / 3.6e6, 0.1
    GAIN, USUAL_WATTS, PREHEAT_SECONDS = 4000.0, 1500.0, 7200

    def rule(self, observation: Observation) -> np.ndarray:
        if not 7 * 3600 - self.PREHEAT_SECONDS <= observation["second_of_day"][0] < 22 * 3600:
            return np.zeros(1)
        watts = self.USUAL_WATTS + self.GAIN * (self.COMFORT - observation["kelvin"][0])
        return np.array([min(max(watts, 0.0), 4000.0)])

    def _start(self) -> None:
        self.inside = self.np_random.uniform(289, 295)
        self.weather = self.np_random.uniform(274, 284)

    def _advance(self, action: Any) -> float:
        watts = min(max(float(action[0]), 0.0), 4000.0)
        lost = self.WATTS_PER_KELVIN * (self.inside - self._outside())
        self.inside += (watts - lost) * self.SECONDS / self.JOULES_PER_KELVIN
        self.inside += self.np_random.normal(0, 0.05)
        discomfort = self.EUROS_PER_KELVIN * abs(self.inside - self.COMFORT) * self._occupied()
        return -watts * self.SECONDS * self.EUROS_PER_JOULE - discomfort

    def _second(self) -> int:
        return self.time * self.SECONDS % 86_400

    def _occupied(self) -> bool:
        return 7 * 3600 <= self._second() < 22 * 3600

    def _outside(self) -> float:
        return self.weather + 4 * math.cos(math.tau * (self._second() - 15 * 3600) / 86_400)

    def _observe(self) -> Observation:
        return {
            "kelvin": np.array([self.inside, self._outside()]),
            "second_of_day": np.array([self._second()], np.float64),
            "occupied": np.array([self._occupied()], np.int8),
        }


class Battery(NaturalTask):
    """Charges or drains 4 MWh for each hour of three days, at prices near 1,000 a megawatt-hour.

    The action is in watts, and charging loses a tenth. The rule buys below one price and sells
    above another.
    """

    observation_space = Dict(price=_floats(1), watt_hours=_floats(1, 0), hour=Discrete(24))
    action_space = Box(-1e6, 1e6, (1,), np.float32)
    LENGTH = 72
    WATT_HOURS, EFFICIENCY = 4e6, 0.9
    BUY_BELOW, SELL_ABOVE = 800.0, 1100.0

    def rule(self, observation: Observation) -> np.ndarray:
        price = float(observation["price"][0])
        return np.array([1e6 * ((price < self.BUY_BELOW) - (price > self.SELL_ABOVE))], np.float32)

    def _start(self) -> None:
        self.stored = self.np_random.uniform(0, self.WATT_HOURS / 2)
        self.surprise = self.np_random.normal(0, 80)

    def _advance(self, action: Any) -> float:
        room = (self.WATT_HOURS - self.stored) / self.EFFICIENCY
        bought = min(max(float(action[0]), -1e6, -self.stored), 1e6, room)
        self.stored += bought * self.EFFICIENCY if bought > 0 else bought
        reward = -bought * self._price() / 1e6
        self.surprise = 0.8 * self.surprise + self.np_random.normal(0, 50)
        return reward

    def _price(self) -> float:
        angle = math.tau * self.time / 24  # Cheap at night, with peaks at morning and evening.
        return 1000 - 200 * math.cos(angle - 0.7) - 150 * math.cos(2 * angle - 0.8) + self.surprise

    def _observe(self) -> Observation:
        return {
            "price": np.array([self._price()]),
            "watt_hours": np.array([self.stored]),
            "hour": self.time % 24,
        }


class Scheduling(NaturalTask):
    """Picks the next of up to five jobs for one machine, until a shift's 40 are done.

    Each waiting job costs its own rate, and a change of tool takes five minutes. The mask marks the
    places that hold a job. The rule takes the highest rate for the time, the change included.
    """

    PLACES = 5
    observation_space = Dict(
        seconds=_counts(PLACES),
        cost_per_hour=_floats(PLACES, 0),
        needs_change=MultiBinary(PLACES),
        jobs_left=_counts(1),
        action_mask=MultiBinary(PLACES),
    )
    action_space = Discrete(PLACES)
    LENGTH, FINITE = 40, True
    CHANGE_SECONDS, TOOLS, ARRIVAL_CHANCE = 300, 2, 0.5

    def rule(self, observation: Observation) -> int:
        seconds = observation["seconds"] + observation["needs_change"] * float(self.CHANGE_SECONDS)
        return int(np.argmax(observation["cost_per_hour"] / np.maximum(seconds, 1)))

    def _start(self) -> None:
        rng, size = self.np_random, self.LENGTH
        seconds, rates = rng.integers(60, 1800, size), rng.uniform(500, 5000, size)
        tools = rng.integers(self.TOOLS, size=size)
        self.coming = list(zip(seconds.tolist(), rates.tolist(), tools.tolist(), strict=True))
        self.jobs: list[tuple[int, float, int] | None] = [None] * self.PLACES
        self.tool = 0
        self._admit(self.PLACES)

    def _admit(self, count: int) -> None:
        for place, job in enumerate(self.jobs):
            if job is None and count and self.coming:
                self.jobs[place], count = self.coming.pop(), count - 1

    def _advance(self, action: Any) -> float:
        # An empty place stands for the first job, since `check_env` ignores the mask.
        place = action if self.jobs[action] else next(i for i, job in enumerate(self.jobs) if job)
        (seconds, _, tool), self.jobs[place] = self.jobs[place], None
        seconds += self.CHANGE_SECONDS * (tool != self.tool)
        self.tool = tool
        rates = [job[1] for job in self.jobs if job]
        arrivals = self.np_random.binomial(2, self.ARRIVAL_CHANCE)
        self._admit(max(arrivals, 2 - len(rates)))  # Two jobs, so that there is a choice.
        return -sum(rates) * seconds / 3600

    def _observe(self) -> Observation:
        seconds, rates, tools = zip(*[job or (0, 0.0, self.tool) for job in self.jobs], strict=True)
        return {
            "seconds": np.array(seconds, np.int64),
            "cost_per_hour": np.array(rates),
            "needs_change": np.array([tool != self.tool for tool in tools], np.int8),
            "jobs_left": np.array([self.LENGTH - self.time], np.int64),
            "action_mask": np.array([job is not None for job in self.jobs], np.int8),
        }


class Stock(NaturalTask):
    """Orders none to five cases of four units on each of 84 days. They arrive the next morning.

    Units cost about 1,000 and sell for 1,400. Demand follows the weekday and is lost if it is not
    met, and what stays on the shelf costs rent. The rule orders up to a base stock.
    """

    observation_space = Dict(units=_counts(1), wholesale_price=_floats(1), weekday=Discrete(7))
    action_space: gym.Space = Discrete(6)
    LENGTH = 84
    DEMAND = (7, 7, 8, 9, 11, 13, 8)
    CASE, SHELF, RETAIL_PRICE, RENT = 4, 60, 1400.0, 40.0
    BASE_STOCK = 24

    def rule(self, observation: Observation) -> Any:
        return min(max(round((self.BASE_STOCK - observation["units"][0]) / self.CASE), 0), 5)

    def _ordered(self, action: Any) -> int:
        return self.CASE * int(action)

    def _start(self) -> None:
        self.units = int(self.np_random.integers(5, 25))
        self.price = self.np_random.normal(1000, 30)

    def _advance(self, action: Any) -> float:
        sold = min(self.units, self.np_random.poisson(self.DEMAND[self.time % 7]))
        left = self.units - sold
        ordered = min(self._ordered(action), self.SHELF - left)
        reward = self.RETAIL_PRICE * sold - self.price * ordered - self.RENT * left
        self.units = left + ordered
        self.price += 0.2 * (1000 - self.price) + self.np_random.normal(0, 18)
        return reward

    def _observe(self) -> Observation:
        return {
            "units": np.array([self.units], np.int64),
            "wholesale_price": np.array([self.price]),
            "weekday": self.time % 7,
        }


class StockBox(Stock):
    """`Stock` with an order of any number of units up to 20, which is rounded."""

    action_space = Box(0, 20, (1,), np.float32)

    def rule(self, observation: Observation) -> np.ndarray:
        return np.array([min(max(self.BASE_STOCK - observation["units"][0], 0), 20)], np.float32)

    def _ordered(self, action: Any) -> int:
        return min(max(round(float(action[0])), 0), 20)


NATURAL_TASKS: dict[str, type[NaturalTask]] = {
    task.__name__: task for task in (Queue, Thermostat, Battery, Scheduling, Stock, StockBox)
}


def mean_return(
    env: gym.Env, policy: Callable[[Observation], Any], episodes: int, seed: int
) -> float:
    """Plays the episodes that `agent.evaluate` would: episode `i` is reset with `seed + i`."""
    total = 0.0
    for episode in range(episodes):
        observation, ended = env.reset(seed=seed + episode)[0], False
        while not ended:
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            total, ended = total + float(reward), terminated or truncated
    return total / episodes


def reference_returns(task: NaturalTask, episodes: int, seed: int) -> tuple[float, float]:
    """Returns the mean return of random legal actions, and that of the rule."""
    space = task.action_space
    space.seed(seed)

    def random(observation: Observation) -> Any:
        return space.sample(observation.get("action_mask"))

    return mean_return(task, random, episodes, seed), mean_return(task, task.rule, episodes, seed)

"""Joins consecutive steps into n-step transitions."""

import numpy as np

from keras_noisy.replay._transition import Columns


class NStepWriter:
    """Takes one stream of steps, as `(time, env, ...)` columns, and gives flat transitions.

    Steps have `reward`, `terminated`, `truncated` and `valid`, which is false for a row that only
    reset its environment. Any other column is kept: from a transition's last step if its name
    starts with `next_`, and else from its first. Transitions also get the `STEP_COLUMNS`.

    Attributes:
        last_source: The highest `source` that it has used. Its environments count up from
            `first_source`.
    """

    def __init__(self, n_step: int, gamma: float, first_source: int = 1) -> None:
        self._first_source = first_source
        self.last_source = first_source
        self._n_step, self._gamma = n_step, gamma
        self._held: Columns = {}

    def write(self, steps: Columns) -> Columns:
        """Returns the transitions that are complete. The last `n_step - 1` steps wait."""
        if self._held:
            steps = {name: np.concatenate((self._held[name], steps[name])) for name in steps}
        count = max(0, len(steps["reward"]) - self._n_step + 1)
        if self._n_step > 1:
            self._held = {name: column[count:] for name, column in steps.items()}
        return self._join(steps, count)

    def flush(self) -> Columns:
        """Returns the waiting steps as shorter transitions, as if their episodes were cut."""
        steps, self._held = self._held, {}
        return self._join(steps, len(steps["reward"])) if steps else {}

    def _join(self, steps: Columns, count: int) -> Columns:
        flat = {name: x.reshape(-1, *x.shape[2:]) for name, x in steps.items()}
        rewards, terminated, valid = flat.pop("reward"), flat.pop("terminated"), flat.pop("valid")
        width = steps["reward"].shape[1]
        goes_on = ~(terminated | flat.pop("truncated"))
        goes_on[-width:] = False
        first = valid[: count * width].nonzero()[0]
        discounts = self._gamma * ~terminated
        reward, discount, last = n_step_sums(
            rewards.astype(np.float64), discounts, goes_on, first, self._n_step, stride=width
        )
        columns = {name: x[last if name.startswith("next_") else first] for name, x in flat.items()}
        self.last_source = self._first_source + width - 1
        return columns | {
            "reward": reward,
            "discount": discount,
            "steps": (last - first) // width + 1,
            "first_reward": rewards[first],
            "source": self._first_source + first % width,
        }


def n_step_sums(
    rewards: np.ndarray,
    discounts: np.ndarray,
    goes_on: np.ndarray,
    first: np.ndarray,
    n_step: int,
    stride: int = 1,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sums up to `n_step` rewards from each row in `first`.

    The arrays are flat. Where `goes_on` holds, a row's next step lies `stride` rows later.

    Returns:
        The discounted sums, the products of the discounts, and the row of each last step.
    """
    reward, discount, last = rewards[first], discounts[first], first
    for _ in range(n_step - 1):
        moves = goes_on[last]
        last = last + moves * stride
        reward += moves * discount * rewards[last]
        discount *= np.where(moves, discounts[last], 1)
    return reward, discount, last

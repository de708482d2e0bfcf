"""Takes up a replay that was saved with another class, capacity or gamma."""

from typing import Any, NamedTuple

import numpy as np

from keras_noisy.replay._prioritized import Prioritized
from keras_noisy.replay._replay import Replay
from keras_noisy.replay._uniform import Uniform

_WITHOUT_ROWS = "Pass `include_replay=False` to load it without them"


class SavedReplay(NamedTuple):
    """A replay's entry in its agent's state. The order of the fields is file format."""

    class_name: str
    capacity: int
    state: dict[str, Any]


def saved_form(replay: Replay) -> SavedReplay:
    state = replay.get_state()
    if isinstance(replay, Uniform) and "columns" not in state:
        raise ValueError(
            f"`{type(replay).__name__}.get_state` leaves out the rows. Return "
            "`super().get_state()` with your own keys added, and call `super().set_state` too."
        )
    return SavedReplay(type(replay).__name__, replay.capacity, state)


def restore(replay: Replay, saved: SavedReplay) -> None:
    """Gives a replay the saved rows, or refuses them.

    Rows of another capacity move to other slots, and any state of a subclass's own would not move
    with them. So such a subclass takes only the rows of its own class and capacity.
    """
    is_same_class = saved.class_name == type(replay).__name__
    has_own_state = type(replay).get_state not in (Uniform.get_state, Prioritized.get_state)
    if has_own_state or not isinstance(replay, Uniform):
        if not (is_same_class and saved.capacity == replay.capacity):
            raise _cannot_take(replay, saved)
        replay.set_state(saved.state)
        return
    try:
        if replay.setup.may_grow and saved.capacity > replay.capacity:
            held = len(saved.state["columns"]["reward"])
            if "logged" in saved.state or held > replay.capacity:
                replay.grow(saved.capacity)
        replay.set_state(saved.state)
    except KeyError as error:
        if is_same_class:
            raise
        raise _cannot_take(replay, saved) from error


def with_own_gamma(replay: Replay, saved: SavedReplay, settings: dict[str, Any]) -> SavedReplay:
    """Gives the saved rows the discount of `replay`, or refuses if they hold summed rewards.

    Args:
        replay: The replay that is to take the rows.
        saved: The saved replay.
        settings: Those of the agent that saved it.
    """
    gamma = replay.setup.gamma
    saved_gamma = settings.get("gamma", gamma)
    if saved_gamma == gamma:
        return saved
    if not (isinstance(replay, Uniform) and "columns" in saved.state):
        raise ValueError(
            f"The rows of its {saved.class_name} were made with gamma={saved_gamma}, and this "
            f"agent has gamma={gamma}. {_WITHOUT_ROWS}, or give the agent the file's `gamma`."
        )
    discount = saved.state["columns"]["discount"]
    if not len(discount):
        return saved
    spans = np.zeros(len(discount))  # 0 is an unknown number of steps.
    if "steps" in saved.state:
        spans = saved.state["steps"]["steps"]
    if settings.get("n_step") == 1 or settings.get("sequence_length"):
        spans = np.maximum(spans, 1)
    is_single = (spans == 1) & ((discount == 0) | (discount == np.float32(saved_gamma)))
    if not (saved_gamma and is_single.all()):
        raise ValueError(
            f"The {len(discount):,} rows of its replay hold rewards that were summed with "
            f"gamma={saved_gamma}, and this agent has gamma={gamma}. {_WITHOUT_ROWS}, or give "
            "the agent the file's `gamma`."
        )
    columns = saved.state["columns"] | {"discount": np.float32(gamma) * (discount > 0)}
    return saved._replace(state=saved.state | {"columns": columns})


def _cannot_take(replay: Replay, saved: SavedReplay) -> ValueError:
    return ValueError(
        f"{replay} cannot take the rows of a {saved.class_name} of capacity {saved.capacity:,}. "
        f"{_WITHOUT_ROWS}, or give the agent such a replay."
    )

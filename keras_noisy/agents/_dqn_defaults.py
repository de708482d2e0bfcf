"""The settings that suit DQN for each kind of task, as far as the spaces tell them apart."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras

from keras_noisy.envs import Spaces
from keras_noisy.learning import DecayingAdam
from keras_noisy.networks import has_board, has_large_image, has_screen
from keras_noisy.replay import Prioritized

# The weight of Munchausen's term in its paper.
_MUNCHAUSEN = 0.9
# Each of many decisions needs features of its own, as does each pattern of a game and each entry
# of a goal. Behind a second layer they are learned far later.
_ONE_WIDE_LAYER = (256,)


@dataclasses.dataclass(frozen=True)
class Defaults:
    """What DQN takes for an argument that was left out. These values suit a vector of numbers.

    Attributes:
        hidden_units: `None` leaves the widths to the builder.
        most_capacity: A limit on the default replay, beside that of the memory.
    """

    n_step: int = 3  # Rewards spread faster than with 1, and the bias is below that of 5.
    double: bool = True
    batch_size: int = 64  # It costs little more than 32.
    learning_starts: int = 1000  # Several episodes of most small tasks.
    updates_per_step: float = 0.5  # Updates then take about as long as collecting.
    target_update_interval: int = 25  # A slower target delays long tasks.
    munchausen: float = 0.0
    hidden_units: tuple[int, ...] | None = None
    is_prioritized: bool = False
    make_prioritized: Callable[[int], Prioritized] = Prioritized
    most_capacity: int | None = None
    # High at first, then low enough to resolve small gaps between actions. A shorter decay would
    # be over before a rare reward is found.
    make_optimizer: Callable[[], keras.Optimizer] = functools.partial(
        DecayingAdam, 2e-3, decay_updates=30_000, floor=0.15
    )

    def settings(self) -> dict[str, Any]:
        """Returns the values of the arguments that may be `"auto"`."""
        return {
            "n_step": self.n_step,
            "double": self.double,
            "batch_size": self.batch_size,
            "learning_starts": self.learning_starts,
            "updates_per_step": self.updates_per_step,
            "target_update_interval": self.target_update_interval,
        }


# On a grid, an update costs several times as much, and a task takes more steps.
_FOR_GRIDS = Defaults(
    double=False,
    batch_size=32,
    updates_per_step=0.25,
    target_update_interval=100,
    munchausen=_MUNCHAUSEN,
    is_prioritized=True,  # Beside an image's updates, priorities cost little.
    make_optimizer=functools.partial(DecayingAdam, 1e-3, decay_updates=150_000, floor=0.15),
)

# On a screen, an update's time is that of the images that it reads.
_FOR_SCREENS = Defaults(
    n_step=10,  # A reward often comes tens of frames after the action that earned it.
    double=True,  # Without it, the values are too high by far more than the actions' gaps.
    batch_size=32,
    learning_starts=5000,  # Several games.
    updates_per_step=0.25,
    target_update_interval=250,
    is_prioritized=True,
    # The few steps that decide a point should go on counting for more than the many others.
    make_prioritized=functools.partial(Prioritized, beta=0.5),
    # The decay takes 600,000 steps. Weights before a layer normalisation grow unless they are
    # shrunk, and each update then turns them less.
    make_optimizer=functools.partial(
        DecayingAdam, 1e-3, decay_updates=150_000, floor=0.2, shrinkage=0.1
    ),
)


def defaults_for(spaces: Spaces | None) -> Defaults:
    """Returns the defaults for these spaces, or the usual ones while the spaces are unknown."""
    defaults = Defaults()
    if spaces is None:
        return defaults
    if has_screen(spaces):
        defaults = _FOR_SCREENS
    elif has_large_image(spaces):
        defaults = _FOR_GRIDS
    if spaces.has_goals:
        defaults = dataclasses.replace(defaults, hidden_units=_ONE_WIDE_LAYER)
    if len(spaces.actions.choices) > 1:  # Nearly every later step would explore in some entry.
        defaults = dataclasses.replace(defaults, n_step=1, hidden_units=_ONE_WIDE_LAYER)
    if spaces.has_seats:
        defaults = _for_game(defaults, spaces)
    return defaults


def _for_game(defaults: Defaults, spaces: Spaces) -> Defaults:
    """In a game of turns, later moves were against older opponents, so a target sums no steps."""
    defaults = dataclasses.replace(defaults, hidden_units=_ONE_WIDE_LAYER)
    if has_board(spaces):
        return dataclasses.replace(
            defaults,
            n_step=1,
            munchausen=_MUNCHAUSEN,
            hidden_units=(128,),  # Twice the width takes longer, and is no further after as long.
            is_prioritized=False,
            # Few positions come twice. Without shrinkage, the network learns those by heart.
            make_optimizer=functools.partial(
                DecayingAdam, 1e-3, decay_updates=1, floor=1.0, shrinkage=0.3
            ),
        )
    if has_large_image(spaces):
        return defaults
    # A small game is lost in its rare positions. Such a position keeps the value that its old rows
    # give it, from when mistakes went unpunished.
    return dataclasses.replace(
        defaults, n_step=1, munchausen=_MUNCHAUSEN, is_prioritized=True, most_capacity=25_000
    )

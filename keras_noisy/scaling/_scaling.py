"""What an agent's other parts use of scaling, and when its statistics take effect."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_noisy.envs import View
from keras_noisy.layers import layers_by_path
from keras_noisy.networks import Networks
from keras_noisy.runtime import Arrays
from keras_noisy.scaling._affine import Counterparts, could_show_training, shows_training
from keras_noisy.scaling._folded import FoldedInput
from keras_noisy.scaling._folds import Folds
from keras_noisy.scaling._history import History
from keras_noisy.scaling._input_scaling import InputScaling
from keras_noisy.scaling._moves import Phase, Strain
from keras_noisy.scaling._outputs import FoldedOutput, Output, OutsideOutput
from keras_noisy.scaling._return_scaling import ReturnScaling, ReturnSettings
from keras_noisy.scaling._rewards import Returns
from keras_noisy.scaling._standardized import StandardizedInput

# A network that has learned elsewhere waits for this many steps before the statistics judge it.
_STEPS_TO_JUDGE = 1000
# A move costs as much as a hundred steps. So the statistics of a network that is learning take
# effect once the steps have grown by this share, or by this many, or the returns' scale has moved.
_GROWTH = 1 / 8
_MOST_STEPS = 4000

_Site = StandardizedInput | FoldedInput | Output


class Scaling:
    """Counts an agent's steps, and moves the statistics of its networks.

    Until the first update the statistics follow the steps at once, and so decide how the networks
    start. From then on they move just before a burst, together with the weights next to them.

    Attributes:
        history: The steps that count.
        returns: The units of a loss.
        folds: The layers of users' networks that learn in other units than their weights are in.
        get_slots: Returns, for each optimizer slot that holds a version of the weights, such as
            their average, the slot of each weight. The learner sets it.
    """

    def __init__(
        self, networks: Networks, normalize_observations: bool | str, settings: ReturnSettings
    ) -> None:
        self._networks = networks
        self._inputs = InputScaling(networks, normalize_observations)
        self.returns = ReturnScaling(networks, settings)
        self.history = History(self._inputs.history, self.returns.history)
        self.folds = Folds(self._inputs.folded, self.returns.folded)
        self.get_slots: Callable[[], Sequence[Counterparts]] = list
        self._has_learned = False
        self._is_due = False
        self._moved_at = 0
        self._starting_values = [variable.numpy() for variable in self.variables]

    def __getstate__(self) -> dict[str, object]:
        """A worker has none of the caller's optimizers."""
        return vars(self) | {"get_slots": list}

    @property
    def scales_observations(self) -> bool:
        return self.history.observations is not None

    @property
    def scales_rewards(self) -> bool:
        return self.history.rewards is not None

    @property
    def variables(self) -> list[keras.Variable]:
        """Those that are no weights of the agent."""
        return [*self.acting_variables, self.returns.limits]

    @property
    def acting_variables(self) -> list[keras.Variable]:
        """Those of `variables` that a policy may read."""
        return [*self.folds.variables, self.returns.units]

    @property
    def is_unmeasured(self) -> bool:
        """Whether rewards are to be scaled, and none has been counted."""
        return any(not output.count for output in self.returns.outputs[:1])

    @property
    def may_move(self) -> bool:
        """Whether `before_updates` has anything to do."""
        return self._is_due or not self._has_learned

    def statistics(self) -> set[int]:
        """Returns the `id` of each weight that it writes to a network and its target alike."""
        layers = [site.layer for site in self._inputs.standardized]
        targets = [x[id(layer)] for x in self._targets() for layer in layers if id(layer) in x]
        weights = [layer.statistics for layer in (*layers, *targets)]
        return set(map(id, weights + self.returns.statistics))

    # Steps come in.

    def start(self, view: View) -> None:
        """Takes a run's first observations, so that even the first action suits any units."""
        observations = self.history.observations
        if observations is not None and not observations.sample.count and not self._has_learned:
            columns = dict(zip(self._networks.spaces.fields, view, strict=False))
            observations.add(observations.entries.join(columns), self.history.memory)
            self._move_inputs(learns=False)

    def add(self, steps: Arrays, stream: Hashable) -> None:
        """Takes `(time, env, ...)` columns. They count once enough of them are waiting."""
        if self.history.add(steps, stream):
            self.flush()

    def flush(self) -> None:
        history = self.history
        if not history.flush():
            return
        before = self.returns.measured
        if self.scales_rewards:
            is_young = any(self._waits(output) for output in self.returns.outputs)
            self.returns.measure(history.memory, history.seen, self._has_learned, is_young)
        steps = history.seen - self._moved_at
        self._is_due |= steps >= min(_GROWTH * (history.seen - history.stage_start), _MOST_STEPS)
        self._is_due |= history.stage_start >= self._moved_at
        self._is_due |= self.returns.measured.scale != before.scale
        if not self._has_learned:
            self._move_inputs(learns=False)
            self._move_outputs(learns=False)

    def end_episodes(self) -> None:
        """Counts the waiting steps. Later steps belong to new episodes."""
        self.flush()
        self.history.end_episodes()

    # Updates follow.

    def before_updates(self, learns: Callable[[], bool]) -> None:
        """Lets new statistics take effect. With a learning rate of 0, nothing may change."""
        if not self._has_learned:
            self.flush()
            if self.history.seen:
                models = [x.model for x in self._networks.online.values()]
                self._inputs.require_learnable([x for x in models if not self._is_trained([x])])
            for site in self._sites():
                self._note_if_inherited(site)
            self._has_learned = True
        if self._is_due and learns():
            self._move_inputs(learns=True)
            self._move_outputs(learns=True)
            self._is_due = False
            self._moved_at = self.history.seen

    @contextlib.contextmanager
    def learning(self) -> Iterator[None]:
        """Stands round the updates of a burst, in its trace."""
        with self.folds.learning(self._copies() if self.folds else []):
            yield

    @contextlib.contextmanager
    def trying(self) -> Iterator[None]:
        """As `learning`, for a gradient alone. Every weight is then as it was, to the last bit."""
        copies = self._targets() if self.folds else []
        with self.folds.trying(copies):
            yield

    # Saving.

    def get_state(self) -> dict[str, Any]:
        return {
            "variables": [variable.numpy() for variable in self.variables],
            "returns": list(self.returns.measured),
            "inherited": [site.is_inherited for site in self._sites()],
            "strains": [site.strain.values for site in self._input_sites()],
            "has_learned": self._has_learned,
            "is_due": self._is_due,
            "moved_at": self._moved_at,
        }

    def set_state(self, state: dict[str, Any] | None, history: Any, has_learned: bool) -> None:
        """Takes what `get_state` and that of the history gave. Either may be `None`."""
        sites = self._sites()
        own = [value.shape for value in self._starting_values], len(sites)
        if state and own != ([x.shape for x in state["variables"]], len(state["inherited"])):
            state = None  # Other layers were frozen when it was saved.
        self.history.set_state(history if state else None)
        values = state["variables"] if state else self._starting_values
        for variable, value in zip(self.variables, values, strict=True):
            variable.assign(value)
        self.returns.read_variables()
        self._has_learned = state["has_learned"] if state else has_learned
        self._is_due = bool(state and history and state["is_due"])
        self._moved_at = state["moved_at"] if state and history else 0
        for place, site in enumerate(sites):
            is_unknown = self._has_learned and not self.history.seen
            site.is_inherited = is_unknown or bool(state and state["inherited"][place])
        for place, input_site in enumerate(self._input_sites()):
            input_site.strain = Strain()
            if state:
                input_site.strain.values = np.array(state["strains"][place])
        if state:
            self.returns.measured = Returns(*state["returns"])
        else:
            self.returns.adopt_scale()

    def follow_new_weights(self) -> None:
        """Call it after replacing the weights, which may bring a scale of their own."""
        if not (self.history.seen or self._has_learned):
            self.returns.adopt_scale()

    def _sites(self) -> list[_Site]:
        return [*self._input_sites(), *self.returns.outputs]

    def _input_sites(self) -> list[StandardizedInput | FoldedInput]:
        return [*self._inputs.standardized, *self._inputs.folded]

    def _move_inputs(self, learns: bool) -> None:
        observations = self.history.observations
        copies = self._copies()
        for site in self._input_sites():
            assert observations is not None
            phase = self._phase(site, learns)
            if phase is not None and site.follow(observations, phase, self.history.seen, copies):
                self._networks.version.advance()

    def _move_outputs(self, learns: bool) -> None:
        outputs = self.returns.outputs
        phases = [self._phase(output, learns) for output in outputs]
        if not any(phases):
            return
        move = self.returns.next_move(self.history.seen, may_change_offset=all(phases))
        copies = self._copies()
        for output, phase in zip(outputs, phases, strict=True):
            if phase is not None:
                output.follow(move, phase, copies)
        self._networks.version.advance()

    def _phase(self, site: _Site, learns: bool) -> Phase | None:
        """Returns how a site answers new statistics now, or `None` if it stays as it is."""
        if not self._has_learned:
            self._note_if_inherited(site)
        if site.count < 0 or self._waits(site):
            return None
        if not (self._has_learned or site.is_inherited):
            return Phase.NEW
        if not learns:
            return None
        is_young = not site.count or self.history.seen < _STEPS_TO_JUDGE
        return Phase.KEEPING if site.is_inherited and is_young else Phase.LEARNING

    def _waits(self, site: _Site) -> bool:
        """Whether a site's statistics come from more steps than the history has yet."""
        return self.history.seen < _STEPS_TO_JUDGE and self.history.seen < site.count

    def _note_if_inherited(self, site: _Site) -> None:
        if site.is_inherited:
            return
        if isinstance(site, FoldedInput):
            models = [x.model for x in self._networks.online.values()]
            evidence = [x for x in models if site.affine.layer in layers_by_path(x).values()]
            if could_show_training(site.affine.layer):  # It may be new beside a trunk that is not.
                evidence = [site.affine.layer]
        elif isinstance(site, StandardizedInput):
            evidence = site.models if site.count > self.history.seen else []
        elif isinstance(site, FoldedOutput) and not site.count:
            # A new head may sit on a trunk that has learned.
            evidence = [affine.layer for affine in site.affines]
        elif site.gave_returns or site.count > self.history.seen:
            evidence = [network.model for network in site.networks]
        else:
            evidence = []
        site.is_inherited = self._is_trained(evidence)

    def _is_trained(self, models: list[keras.layers.Layer]) -> bool:
        """Whether any layer shows that it has learned, but for those that were rescaled here."""
        rescaled = [x.affine.layer for x in self._inputs.folded if x.has_moved_weights]
        for output in self.returns.outputs:
            if isinstance(output, OutsideOutput) and output.count:
                rescaled += [affine.layer for affine in output.affines]
        layers = [layer for model in models for layer in layers_by_path(model).values()]
        return any(shows_training(layer) for layer in layers if layer not in rescaled)

    def _targets(self) -> list[Counterparts]:
        found: list[Counterparts] = []
        for name, target in self._networks.targets.items():
            own = self._networks.online[name].members
            copied = target.members
            found.append(dict(zip(map(id, own), copied, strict=True)))
        return found

    def _copies(self) -> list[Counterparts]:
        return [*self._targets(), *self.get_slots()]

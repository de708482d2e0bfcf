"""Makes the parts that an agent acts and learns with, once its spaces are known."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import keras
import numpy as np

from keras_noisy import saving
from keras_noisy._common.seeds import seed_stream
from keras_noisy.acting import Actor, League, OnePolicy, Policies, Policy, UserActors
from keras_noisy.agents._additions import Additions
from keras_noisy.agents._random_shift import RandomShift
from keras_noisy.agents._settings import Settings, serialize
from keras_noisy.distributed import Replica
from keras_noisy.envs import Spaces
from keras_noisy.exploration import Strategy
from keras_noisy.feeds import Feed
from keras_noisy.layers import refresh_statistics
from keras_noisy.learning import AddOns, Learner, WeightAverage
from keras_noisy.networks import Builder, Networks
from keras_noisy.runtime import CompileOptions, Snapshot
from keras_noisy.scaling import ReturnSettings, Scaling
from keras_noisy.training import Progress, Streams

if TYPE_CHECKING:
    from keras_noisy.agents._agent import Agent

#: What `get_build_config` gives. docs/architecture.md lists its keys.
BuildConfig = dict[str, Any]

_Item = TypeVar("_Item")


@dataclasses.dataclass(frozen=True)
class Family:
    """How the three base classes of algorithms differ, beside their feeds.

    Attributes:
        is_on_policy: Whether a step is stored with the noise and the state that chose its action.
        learns_from_rewards: Otherwise teachers label the states. An action's range may then be
            unbounded, and a state with no legal action ends an episode.
        policies: Makes the policies for other spaces, given the first.
    """

    is_on_policy: bool = False
    learns_from_rewards: bool = True
    policies: Callable[[Policy], Policies] = OnePolicy


@dataclasses.dataclass(frozen=True)
class Parts:
    """All that a built agent has, and an unbuilt one lacks.

    Attributes:
        policy: The policy for the spaces that the agent was built for.
        policies: Has `policy`, and for an imitating agent one for each other size of problem.
        strategies: The exploration that is in use, after the algorithm's own sampler.
        user_actors: They answer `act` and `act_batch`.
    """

    networks: Networks
    scaling: Scaling
    add_ons: AddOns
    average: WeightAverage
    league: League
    policy: Policy
    policies: Policies
    strategies: list[Strategy]
    feed: Feed
    user_actors: UserActors
    may_fold_returns: bool
    may_join_parts: bool

    @property
    def spaces(self) -> Spaces:
        return self.networks.spaces

    def scaling_config(self) -> BuildConfig:
        """Returns the entries of a build config that say how the agent scales its data."""
        return {
            "scales_rewards": self.scaling.scales_rewards,
            "may_fold_returns": self.may_fold_returns,
        }

    def config(self, settings: Settings) -> BuildConfig:
        return {
            "spaces": self.spaces.get_config(),
            "defaults": serialize(settings.resolved),
            # Keras would load a layer that two networks share as two layers.
            "shared_layers": settings.shared_layers(),
            "may_join_parts": self.may_join_parts,
            **self.scaling_config(),
        }

    def exploring_actor(self, num_envs: int, rng: np.random.Generator, progress: Progress) -> Actor:
        return Actor(self.policy, num_envs, self.strategies, rng, progress.head_start)

    def follow_new_weights(self, learner: Learner | None) -> None:
        """Call it after replacing the weights. A trace may hold statistics as constants."""
        self.networks.version.advance()
        self.scaling.follow_new_weights()
        changed = [refresh_statistics(model) for model in self.networks.models]
        if any(changed):
            self.forget_traces(learner)

    def forget_traces(self, learner: Learner | None) -> None:
        self.user_actors.reset()
        for policy in self.policies:
            policy.forget_functions()
        if learner is not None:
            learner.forget_traces()

    def replica(self, weights: Sequence[keras.Variable], progress: Progress) -> Replica:
        """Returns what a worker gets, given all the agent's `weights`."""
        targets = self.networks.targets.values()
        left_behind = {id(weight) for target in targets for weight in target.model.weights}
        return Replica(
            policy=self.policy,
            strategies=self.strategies,
            weights=[weight for weight in weights if id(weight) not in left_behind]
            + self.scaling.variables,
            league=self.league,
            head_start=progress.head_start,
        )


MakeFeed = Callable[[Networks, Scaling, Policies, list[Strategy]], Feed]


def empty_networks(spaces: Spaces, settings: Settings) -> Networks:
    """Returns what `build_networks` then adds to."""
    return Networks(spaces, standardizes=settings.values["normalize_observations"] is True)


def build(
    algorithm: "Agent",
    *,
    family: Family,
    make_feed: MakeFeed,
    additions: Additions,
    settings: Settings,
    streams: Streams,
    options: CompileOptions,
) -> Parts:
    """Calls an algorithm's hooks, and returns the parts. They hold nothing of it but its hooks."""
    networks = additions.networks
    if family.learns_from_rewards and additions.saved is None:
        networks.spaces.actions.require_finite_bounds()
    add_ons = _add_networks(algorithm, additions, settings, streams)
    may_fold_returns = additions.saved is None or additions.saved["may_fold_returns"]
    scaling = Scaling(
        networks,
        settings.values["normalize_observations"],
        ReturnSettings(
            setting=_normalize_rewards(settings, additions.saved),
            may_fold=may_fold_returns,
            user_models=settings.user_models(),
            scale_outputs=algorithm.scale_outputs
            if overrides(algorithm, "scale_outputs")
            else None,
            gamma=getattr(algorithm, "gamma", 1.0),
            n_step=getattr(algorithm, "n_step", 1),
            least_scale=algorithm.min_return_scale,
        ),
    )

    # `decide` may read any weight that the algorithm keeps beside its networks.
    own_weights = keras.Model.weights.fget(algorithm)
    read_weights = unique(networks.acting_weights(), own_weights, additions.layer_weights())
    unread = set(map(id, add_ons.variables))
    read_weights = [weight for weight in read_weights if id(weight) not in unread]
    read_weights += scaling.acting_variables
    policy = Policy(
        network=networks.online["network"],
        decide=algorithm.decide,
        scaling=scaling,
        snapshot=Snapshot(read_weights, networks.version),
        options=options,
    )
    policies = family.policies(policy)
    strategies = _attach_strategies(algorithm, policy)
    return Parts(
        networks=networks,
        scaling=scaling,
        add_ons=add_ons,
        average=WeightAverage(
            network=policy.network.model,
            span=settings.values.get("average_updates"),
            version=networks.version,
        ),
        league=League(policy),
        policy=policy,
        policies=policies,
        strategies=strategies,
        feed=make_feed(networks, scaling, policies, strategies),
        user_actors=UserActors(policies, strategies, streams.act),
        may_fold_returns=may_fold_returns,
        may_join_parts=_may_join_parts(additions.saved),
    )


def overrides(algorithm: "Agent", hook: str) -> bool:
    """Whether a subclass of `Agent` defines a hook again."""
    return sum(hook in vars(base) for base in type(algorithm).__mro__) > 1


def unique(*groups: Iterable[_Item]) -> list[_Item]:
    """Returns each object once, in the order of first appearance."""
    return list({id(item): item for group in groups for item in group}.values())


def _add_networks(
    algorithm: "Agent", additions: Additions, settings: Settings, streams: Streams
) -> AddOns:
    """Adds the algorithm's networks, and then those of its add-ons."""
    networks = additions.networks
    normalize_observations = settings.values["normalize_observations"]
    normalize_rewards = _normalize_rewards(settings, additions.saved)
    make_builder = functools.partial(
        Builder,
        spaces=networks.spaces,
        seeds=seed_stream(streams.seed_for("networks")),
        normalize_observations=normalize_observations,
        normalize_rewards=normalize_rewards,
        hidden_units=settings.values.get("hidden_units"),
        is_for_saved_agent=additions.saved is not None,
        encoder=settings.values["encoder"],
        may_share=additions.saved is None or bool(additions.saved["shared_layers"]),
        may_join=_may_join_parts(additions.saved),
    )
    is_recurrent = algorithm.sequence_length is not None
    builder = make_builder(recurrent=is_recurrent, noisy=_wants_noisy_layers(settings))
    algorithm.build_networks(networks.spaces, builder)

    user_network = settings.values["network"]
    user_weights = [] if user_network is None else user_network.weights
    uses_them = set(map(id, user_weights)) <= set(map(id, algorithm.weights))
    if "network" not in networks.online or not uses_them:
        raise ValueError(
            "`build_networks` must add the network that acts, and use a given one: call "
            '`self.add_network("network", self.network or default)`.'
        )
    chosen = list(settings.values["add_ons"] or ())
    if settings.values["augment"] is True:
        chosen.append(RandomShift())
    add_ons = AddOns(chosen, networks, make_builder(recurrent=False, noisy=False))
    for network in networks.online.values():
        if isinstance(network.model, keras.Model) and network.model not in settings.user_models():
            activation = getattr(algorithm, "policy_activation", None)
            saving.note_default_network(network.model, policy_activation=activation)
    saving.note_outside_layers(networks.standardizers.values())
    return add_ons


def _may_join_parts(saved: BuildConfig | None) -> bool:
    return saved is None or saved["may_join_parts"]


def _normalize_rewards(settings: Settings, saved: BuildConfig | None) -> bool | str:
    """Returns the setting, except that "auto" never turns on what a file had off."""
    asked = settings.values["normalize_rewards"]
    was_unscaled = saved is not None and not saved["scales_rewards"]
    if asked == "auto" and was_unscaled:
        return False
    return asked


def _wants_noisy_layers(settings: Settings) -> bool | None:
    noisy = settings.values.get("noisy")
    strategies = settings.values["exploration"]
    if noisy is None and strategies is not None:
        return any(strategy.needs.noisy_layers for strategy in strategies)
    return noisy


def _attach_strategies(algorithm: "Agent", policy: Policy) -> list[Strategy]:
    traits = policy.traits

    def default_strategies() -> list[Strategy]:
        defaults = algorithm.default_exploration()
        return [each for each in defaults if traits.noisy_layers or not each.needs.noisy_layers]

    sampler = algorithm.make_sampler()
    chosen = list(algorithm.resolve_setting("exploration", default_strategies))
    if sampler is not None:
        chosen.insert(0, sampler)
    return [attached for strategy in chosen for attached in strategy.attach(traits)]


def only_adds_mask(known: Spaces, wanted: Spaces) -> bool:
    """Whether `wanted` differs from `known` only by a mask that comes beside the observations."""
    adds_mask = known.mask_key is None and wanted.mask_in_info
    return adds_mask and _are_alike(
        known, Spaces(wanted.observation_space, wanted.actions.space, None)
    )


def only_adds_goals(known: Spaces, wanted: Spaces) -> bool:
    """Whether `wanted` differs from `known` only in that an environment has shown its goals."""
    return wanted.has_goals and not known.has_goals and _are_alike(known, wanted)


def _are_alike(known: Spaces, wanted: Spaces) -> bool:
    try:
        known.require_same(wanted)
    except ValueError:
        return False
    return True

"""Sets up `fit`, `interact` and `evaluate`: the environments, the callbacks, and one `Run`."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import keras
import numpy as np
from gymnasium.vector import AutoresetMode

from keras_noisy import acting
from keras_noisy._common import checks
from keras_noisy._common.progress_bar import checked_verbose
from keras_noisy.acting import Actor, ExternalCollector, Source
from keras_noisy.agents._descriptions import describe_choices
from keras_noisy.distributed import Job, Ray, require_ray
from keras_noisy.envs import MASK, EpisodeInfos, GameStepper, Spaces, Stepper, View, open_stepper
from keras_noisy.learning import LoopLearner, inner_optimizer
from keras_noisy.replay import Hindsight
from keras_noisy.training import (
    AgentFacts,
    Budget,
    Callbacks,
    Diagnosis,
    EpochMetrics,
    GameLogs,
    InfoLogs,
    Interaction,
    Logs,
    NoiseLogs,
    OpenBudget,
    OpenRun,
    ReplayFacts,
    Run,
    Watcher,
    checked_info_keys,
    resets_at_next_step,
)

if TYPE_CHECKING:
    from keras_noisy.agents._agent import Agent

UserCallbacks = Sequence[keras.callbacks.Callback] | None
InfoKeys = Sequence[str] | None

_STEPS_PER_EPOCH = 2000


@dataclasses.dataclass(frozen=True)
class TrainingTask:
    """What a run trains on, as its logs and its backups know it.

    Attributes:
        name: For the logs.
        reward_thresholds: For each log, the value at which the task counts as solved, if known.
        describe: Returns JSON values that tell this task from another. Only a backup asks.
        logs: Returns the logs that only this kind of run has.
        validation: Returns the scores of the policy, after each epoch.
        watchers: See the steps that it takes.
    """

    name: str | None = None
    reward_thresholds: dict[str, float | None] = dataclasses.field(default_factory=dict)
    describe: Callable[[], dict[str, Any]] = dict
    logs: Callable[[EpochMetrics], Logs] = lambda metrics: {}
    validation: "Validation | None" = None
    watchers: Sequence[Watcher] = ()


@dataclasses.dataclass(frozen=True)
class Validation:
    """Scores the policy on a `validation_env`, whose reward threshold it knows."""

    play: Callable[[], Logs]
    reward_threshold: float | None


def fit(
    agent: "Agent",
    env: Any,
    steps: int,
    *,
    num_envs: int | None,
    steps_per_epoch: int | None,
    validation_env: Any,
    validation_episodes: int,
    callbacks: UserCallbacks,
    workers: Ray | None,
    verbose: int | str,
    info_keys: InfoKeys,
) -> keras.callbacks.History:
    keys = checked_info_keys(info_keys)
    steps = checks.integer("steps", steps)
    per_epoch = checks.optional_integer("steps_per_epoch", steps_per_epoch) or _STEPS_PER_EPOCH
    require_ray(workers)
    with agent._run_lock.open("fit") as lock:
        stepper = lock.closing(open_stepper(env, num_envs, keys))
        start_to_learn(agent, stepper)
        task = TrainingTask(
            name=stepper.name,
            reward_thresholds={"episode_return": stepper.reward_threshold},
            describe=lambda: {"environment": stepper.describe()},
            validation=open_validation(agent, lock, validation_env, validation_episodes, keys),
            watchers=[
                InfoLogs(keys),
                *_game_logs(agent, stepper),
                _diagnosis(agent, has_time_limit=bool(stepper.max_episode_steps)),
            ],
        )
        _warn_if_greedy(agent)
        budget = Budget(agent._progress, length=steps, per_epoch=per_epoch)
        run = make_run(agent, lock, task, budget, callbacks=callbacks, verbose=verbose)
        return run.complete(lambda: _open_source(agent, stepper, workers))


def interact(
    agent: "Agent",
    observation_space: gym.Space,
    action_space: gym.Space,
    *,
    num_envs: int | None,
    steps_per_epoch: int | None,
    callbacks: UserCallbacks,
    verbose: int | str,
    autoreset_mode: AutoresetMode | str | None,
    info_keys: InfoKeys,
) -> Interaction:
    keys = checked_info_keys(info_keys)
    num_envs = checks.optional_integer("num_envs", num_envs)
    per_epoch = checks.optional_integer("steps_per_epoch", steps_per_epoch) or _STEPS_PER_EPOCH
    resets_next = resets_at_next_step(autoreset_mode, num_envs)

    def find_spaces(has_masks: bool) -> Spaces:
        return build_for_spaces(agent, observation_space, action_space, has_masks)

    def open_source(first_view: View) -> ExternalCollector:
        parts = agent._built_parts()
        parts.scaling.start(first_view)
        actor = parts.exploring_actor(num_envs or 1, agent._streams.explore, agent._progress)
        return ExternalCollector(
            actor, agent._family.is_on_policy, EpisodeInfos(num_envs or 1, keys)
        )

    with contextlib.ExitStack() as unless_it_works:
        lock = unless_it_works.enter_context(agent._run_lock.open("interact"))
        build_for_spaces(agent, observation_space, action_space, has_masks=None)
        _warn_if_greedy(agent)
        budget = OpenBudget(agent._progress, per_epoch)
        task = TrainingTask(watchers=[InfoLogs(keys), _diagnosis(agent, has_time_limit=False)])
        run = make_run(agent, lock, task, budget, callbacks=callbacks, verbose=verbose)
        unless_it_works.pop_all()
    return Interaction(
        run=run,
        budget=budget,
        find_spaces=find_spaces,
        open_source=open_source,
        num_envs=num_envs,
        resets_next=resets_next,
        is_on_policy=agent._family.is_on_policy,
    )


def evaluate(
    agent: "Agent",
    env: Any,
    episodes: int,
    *,
    seed: int | None,
    explore: bool,
    max_episode_steps: int | None,
    opponent: object,
    callbacks: UserCallbacks,
    verbose: int | str,
    info_keys: InfoKeys,
) -> dict[str, Any]:
    keys = checked_info_keys(info_keys)
    episodes = checks.integer("episodes", episodes)
    limit = checks.optional_integer("max_episode_steps", max_episode_steps)
    explore = checks.truth("explore", explore)
    first_seed = checks.optional_integer("seed", seed, 0)
    if first_seed is None:
        first_seed = agent._streams.seed_for("evaluation", agent.env_steps)

    with contextlib.closing(open_stepper(env, info_keys=keys)) as stepper:
        hooks = _make_callbacks(agent, callbacks, params={"epochs": 1, "verbose": verbose})
        results = hooks.test(
            lambda: _play(stepper, opponent, first_seed)(
                make_actor=lambda: _evaluating_actor(agent, stepper, first_seed, explore),
                seed=first_seed,
                step=agent.env_steps,
                episodes=episodes,
                limit=limit,
                verbose=verbose,
                info_keys=keys,
            )
        )
    acting.warn_of_missing_keys(keys, stepper.episode_infos.given)
    return results


def make_run(
    agent: "Agent",
    lock: OpenRun,
    task: TrainingTask,
    budget: Budget,
    *,
    callbacks: UserCallbacks,
    verbose: int | str,
    get_learner: Callable[[], LoopLearner] | None = None,
) -> Run:
    """Returns a run that has not begun. It refuses a wrong callback, and changes no training."""
    thresholds = dict(task.reward_thresholds)
    if task.validation is not None:
        thresholds["val_episode_return"] = task.validation.reward_threshold
    params = {
        "reward_thresholds": thresholds,
        "epochs": budget.epochs,
        "verbose": checked_verbose(verbose),
        "step_unit": "updates" if budget.logs_updates else "steps",
    }
    if task.name is not None:
        params["env"] = task.name
    hooks = _make_callbacks(agent, callbacks, params)
    agent.history = hooks.history

    def describe() -> dict[str, Any]:
        choices = describe_choices(agent._settings, agent._compilation.chosen_optimizer)
        return task.describe() | choices

    def epoch_logs(metrics: EpochMetrics) -> Logs:
        logs = task.logs(metrics)  # These come first, so that their speeds leave validation out.
        if task.validation is not None:
            scores = hooks.test(task.validation.play)
            logs |= {f"val_{name}": value for name, value in scores.items()}
        logs |= agent._compilation.rate_logs(agent.optimizer)
        if agent.scales_rewards:
            logs["return_scale"] = agent.return_scale
        return logs

    noise_logs = NoiseLogs(
        get_noisy_policy=lambda: _noisy_policy(agent),
        offer_layer_logs=lambda measure: hooks("on_layer_logs", measure),
    )
    return Run(
        lock=lock,
        get_learner=get_learner or agent._ready_learner,
        budget=budget,
        progress=agent._progress,
        callbacks=hooks,
        verbose=verbose,
        describe=describe,
        more_logs=epoch_logs,
        watchers=[noise_logs, *task.watchers],
    )


def open_validation(
    agent: "Agent", lock: OpenRun, env: Any, episodes: int, info_keys: Sequence[str] = ()
) -> Validation | None:
    """Opens a `validation_env`, if there is one, until the run ends."""
    episodes = checks.integer("validation_episodes", episodes)
    if env is None:
        return None
    stepper = lock.closing(open_stepper(env, info_keys=info_keys))
    start(agent, stepper)

    def play() -> Logs:
        # The episodes are the same each time, so that only the policy moves the score.
        seed = agent._streams.seed_for("validation")
        arguments = {
            "make_actor": lambda: _evaluating_actor(agent, stepper, seed, explore=False),
            "seed": seed,
            "step": agent.env_steps,
            "episodes": episodes,
            "info_keys": info_keys,
        }
        results = _play(stepper, None, seed)(**arguments)
        if isinstance(stepper, GameStepper):  # Against itself, a zero-sum game always gives 0.
            against_random = _play(stepper, "random", seed)(**arguments)
            results["return_against_random"] = against_random["episode_return"]
        left_out = ("episode_return_std", "returns", "seat_returns")
        return {name: value for name, value in results.items() if name not in left_out}

    return Validation(play=play, reward_threshold=stepper.reward_threshold)


def start(agent: "Agent", stepper: Stepper) -> None:
    """Resets the environments, and builds the agent for them if need be."""
    stepper.reset(agent._streams.seed_for("envs", agent.env_steps))
    stepper.use(_policy_on(agent, stepper).spaces)


def start_to_learn(agent: "Agent", stepper: Stepper) -> None:
    """As `start`, for the environments whose steps the agent will learn from."""
    start(agent, stepper)
    agent._built_parts().feed.meet_environment(stepper.find_method)


def build_for_spaces(
    agent: "Agent", observation_space: gym.Space, action_space: gym.Space, has_masks: bool | None
) -> Spaces:
    """Builds the agent if need be, with no environment to look at, and returns its spaces.

    Args:
        has_masks: Whether masks come beside the observations. `None` is not yet known.
    """
    if agent.built:
        has_masks = has_masks or agent._built_parts().spaces.mask_in_info
    elif has_masks is None:
        has_masks = agent.mask_key != "auto"
    key = MASK if agent.mask_key == "auto" else agent.mask_key
    info = {key: None} if has_masks and key else {}
    spaces = Spaces.detect(observation_space, action_space, info, agent.mask_key)
    return agent._policy_for(spaces).spaces


def _policy_on(agent: "Agent", stepper: Stepper) -> acting.Policy:
    stepper.allows_dead_ends = not agent._family.learns_from_rewards
    return agent._policy_for(stepper.detect_spaces(agent.mask_key))


def _diagnosis(agent: "Agent", has_time_limit: bool) -> Diagnosis:
    def get_facts() -> AgentFacts:
        policy = agent._built_parts().policy
        replay = None
        if hasattr(agent, "replay"):
            replay = ReplayFacts(
                name=type(agent.replay).__name__,
                rows=len(agent.replay),
                makes_rewards=isinstance(agent.replay, Hindsight),
                learning_starts=agent.learning_starts,
                updates_per_step=agent.updates_per_step,
            )
        return AgentFacts(spaces=policy.spaces, has_memory=policy.recurrent, replay=replay)

    return Diagnosis(agent._progress, get_facts, has_time_limit)


def _game_logs(agent: "Agent", stepper: Stepper) -> list[Watcher]:
    if not isinstance(stepper, GameStepper):
        return []
    return [GameLogs(lambda: agent._built_parts().league, agent._progress)]


def _play(stepper: Stepper, opponent: object, seed: int) -> Callable[..., dict[str, Any]]:
    """Returns `acting.play` for a stepper, or what stands for it in a game of several seats."""
    if not isinstance(stepper, GameStepper):
        if opponent is not None:
            raise ValueError(f"{stepper.name} has one seat, so it takes no `opponent`.")
        return functools.partial(acting.play, stepper)
    make_opponent = None if opponent is None else functools.partial(_player, opponent, seed)
    return functools.partial(acting.play_games, stepper, make_opponent=make_opponent)


def _player(opponent: Any, seed: int, spaces: Spaces) -> acting.Player:
    rng = np.random.default_rng([seed, 2])
    if isinstance(opponent, type):
        raise TypeError(f"`opponent` must be an agent, and not the class {opponent.__name__}.")
    if hasattr(opponent, "_built_parts"):
        try:
            policy = opponent._built_parts().policies.of(spaces)
        except (ValueError, RuntimeError) as error:
            raise type(error)(f"The `opponent` cannot play this game. {error}") from None
        return acting.PolicyPlayer(lambda: Actor(policy, num_envs=1, strategies=[], rng=rng))
    if callable(opponent):
        return acting.FunctionPlayer(opponent, spaces)
    if opponent != "random":
        raise ValueError(
            '`opponent` must be None, "random", an agent, or a function from an observation to an '
            f"action. Received: {opponent!r:.200}"
        )
    return acting.RandomPlayer(spaces, rng)


def _noisy_policy(agent: "Agent") -> acting.Policy | None:
    parts = agent._built_parts()
    return parts.policy if any(strategy.sets_noise for strategy in parts.strategies) else None


def _open_source(agent: "Agent", stepper: Stepper, workers: Ray | None) -> Source:
    # Restoring a backup may have built the agent again, which gives it new spaces.
    if stepper.spaces is not agent._built_parts().spaces:
        stepper.use(_policy_on(agent, stepper).spaces)
    parts = agent._built_parts()
    parts.feed.meet_environment(stepper.find_method)
    progress = agent._progress
    parts.scaling.start(stepper.view)
    if workers is None:
        actor = parts.exploring_actor(stepper.num_envs, agent._streams.explore, progress)
        return acting.collector_for(stepper, actor, agent._family.is_on_policy, parts.league)
    job = Job(
        workers=workers,
        replica=parts.replica(agent.weights, progress),
        stepper=stepper,
        seed=agent._streams.seed_for("envs", progress.env_steps),
        last_step=progress.fit_end or 0,
    )
    return agent._remote_source(job)


def _evaluating_actor(agent: "Agent", stepper: Stepper, seed: int, explore: bool) -> Actor:
    policy = _policy_on(agent, stepper)
    strategies = agent._built_parts().strategies
    return Actor(
        policy=policy,
        num_envs=stepper.num_envs,
        strategies=strategies if explore else [],
        rng=np.random.default_rng([seed, 1]),
        head_start=agent._progress.head_start,
    )


def _make_callbacks(agent: "Agent", given: UserCallbacks, params: dict[str, Any]) -> Callbacks:
    def weights_changed() -> None:
        if agent._parts is not None:
            agent._parts.networks.version.advance()

    callbacks = Callbacks(
        callbacks=given,
        progress=agent._progress,
        weights_changed=weights_changed,
        swap_averages=agent._compilation.swap_averages,
    )
    keeps_averages = getattr(inner_optimizer(agent.optimizer), "use_ema", False)
    if callbacks.swaps_averages and not keeps_averages:
        raise ValueError("`SwapEMAWeights` needs `compile` with an optimizer of `use_ema=True`.")
    for callback in callbacks.all:
        callback.set_model(agent)
        callback.set_params({"steps": None} | params)
    return callbacks


def _warn_if_greedy(agent: "Agent") -> None:
    if not agent._built_parts().strategies:
        warnings.warn("This agent has no exploration: it acts greedily.", stacklevel=5)

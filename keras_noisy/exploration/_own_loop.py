"""Refuses a training loop of the user's own in which a strategy could never change."""

from collections.abc import Sequence

from keras_noisy.exploration._strategy import Strategy

# No schedule has a point as late as this step.
_LAST_STEP = 2**53


def require_moving(strategies: Sequence[Strategy], env_steps: int, has_states: bool) -> None:
    """Raises if a schedule would stay at its start, or a strategy has no states to adapt on.

    Args:
        strategies: Those that the agent has explored with.
        env_steps: The agent's count of steps, which moves the schedules.
        has_states: Whether the agent keeps states on which a strategy can try the policy.
    """
    for strategy in strategies:
        if not env_steps and _has_schedule(strategy):
            raise ValueError(
                f"The agent has explored, but `agent.env_steps` is still 0, so the schedule of "
                f"`{type(strategy).__name__}` would stay at its start. Add 1 to "
                "`agent.env_steps` after each step, or use `agent.interact`."
            )
    for strategy in strategies:
        if strategy.adapts and not has_states:
            raise ValueError(
                f"`{type(strategy).__name__}` adapts on the states in the agent's replay, which "
                "has none. Store each step with `agent.replay.add_step`, or use `agent.interact`."
            )


def _has_schedule(strategy: Strategy) -> bool:
    # The logs are compared as text, in which NaN equals itself.
    return repr(strategy.logs(0)) != repr(strategy.logs(_LAST_STEP))

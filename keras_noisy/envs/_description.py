"""Says which environment this is, in values that a rerun of the same program would repeat."""

import inspect

import gymnasium as gym

_PLAIN = bool | int | float | str


def plain_arguments(env: gym.Env) -> dict[str, bool | int | float | str]:
    """Returns those of the environment's arguments that are numbers or text.

    An environment that was not made from an id shows an argument if it keeps it as an attribute.
    """
    core = env.unwrapped
    arguments = getattr(core.spec, "kwargs", None)
    if arguments is None:
        names = inspect.signature(type(core).__init__).parameters
        arguments = {name: value for name, value in vars(core).items() if name in names}
    plain = {name: value for name, value in arguments.items() if isinstance(value, _PLAIN)}
    plain.pop("render_mode", None)
    return plain

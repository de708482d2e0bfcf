"""Refuses work in a forked process, where TensorFlow would wait for threads that are not there."""

import os

# The process in which an agent first ran TensorFlow. A fork copies this value.
_owner: int | None = None


def claim_process() -> None:
    """Notes that this process runs TensorFlow, or raises if it is a fork of one that did."""
    global _owner
    require_own_process()
    _owner = os.getpid()


def require_own_process() -> None:
    if _owner is not None and _owner != os.getpid():
        raise RuntimeError(
            "This process was forked from one that had already used an agent, and TensorFlow hangs "
            "after a fork. Start it with spawn, as in `multiprocessing.get_context('spawn')`, and "
            "load the agent from a file there."
        )

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import keras_noisy as kn
from tests.replay.parts import GAMMA, opened

TIME = 24
ENVS = 2


def random_steps(seed):
    """Each row's observation is its flat index. After an episode's end comes an invalid row."""
    rng = np.random.default_rng(seed)
    ending = rng.choice(3, (TIME, ENVS), p=[0.8, 0.1, 0.1])
    valid = np.ones((TIME, ENVS), bool)
    for time in range(1, TIME):
        valid[time] = ending[time - 1] == 0
        ending[time] *= valid[time]
    ids = np.arange(TIME * ENVS).reshape(TIME, ENVS, 1)
    return {
        "observation_0": ids,
        "next_observation_0": ids + ENVS,
        "action": ending,
        "reward": rng.integers(9, size=(TIME, ENVS)).astype(float),
        "terminated": ending == 1,
        "truncated": ending == 2,
        "valid": valid,
    }


def naive(steps, row, most):
    """Returns the reward, discount and next observation of up to `most` steps from `row`."""
    time, env = divmod(int(row), ENVS)
    total = 0
    for count in range(1, min(most, TIME - time) + 1):
        at = time + count - 1, env
        total += GAMMA ** (count - 1) * steps["reward"][at]
        if steps["terminated"][at] or steps["truncated"][at]:
            break
    return total, GAMMA**count * (not steps["terminated"][at]), row + count * ENVS


def pieces(steps, size):
    for start in range(0, TIME, size):
        yield {name: column[start : start + size] for name, column in steps.items()}


@given(st.integers(1, 6), st.integers(1, TIME), st.integers(0, 999))
def test_n_step_matches_a_loop_however_the_steps_arrive(n_step, size, seed):
    steps = random_steps(seed)
    replay = opened(kn.replay.Uniform(100), n_step=n_step)
    for piece in pieces(steps, size):
        replay.add_steps(piece, stream=0)
    replay.end_episodes()
    rows = replay.take(np.arange(len(replay)))
    results = zip(rows["reward"], rows["discount"], rows["next_observation_0"][:, 0], strict=True)
    found = list(zip(rows["observation_0"][:, 0], results, strict=True))
    assert found == [(row, naive(steps, row, n_step)) for row in np.flatnonzero(steps["valid"])]


@given(st.integers(1, 3), st.integers(0, 2), st.sampled_from([3, 7, 100]), st.integers(0, 999))
def test_sequences_stay_within_an_episode(n_step, burn_in, capacity, seed):
    steps = random_steps(seed)
    settings = {"n_step": n_step, "sequence_length": 4, "burn_in": burn_in}
    replay = opened(kn.replay.Uniform(capacity), seed=seed, **settings)
    for piece in pieces(steps, 3):
        replay.add_steps(piece, stream=0)
    batch = replay.read(np.arange(len(replay)), None)
    for index, ids in enumerate(batch["observation_0"][..., 0]):
        counted = np.flatnonzero(batch["weight"][index])
        size = counted[-1] + 1
        assert (np.diff(ids[: size + 1]) == ENVS).all()
        assert replay.storage.columns["observation_0"][index, 0] in ids[:size]
        first_of_episode = ids[0] < ENVS or not steps["valid"].flat[int(ids[0]) - ENVS]
        assert counted[0] == (0 if first_of_episode else min(burn_in, size - 1))
        for time in counted:
            reward, discount, bootstrap = (
                batch[k][index, time] for k in ("reward", "discount", "bootstrap")
            )
            assert (reward, discount, ids[bootstrap]) == naive(
                steps, ids[time], min(n_step, size - time)
            )

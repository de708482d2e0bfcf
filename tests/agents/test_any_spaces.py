"""Every agent on drawn spaces. `KN_SPACE_EXAMPLES=20` draws twenty times as many."""

import inspect
import os
import tempfile
from pathlib import Path

import gymnasium as gym
import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import keras_noisy as kn
from keras_noisy.agents import (
    DQN,
    NAF,
    PPO,
    SAC,
    TD3,
    ActorCritic,
    Imitation,
    PosteriorDQN,
    Rainbow,
)
from tests.helpers import Random, quick, slow_but_for

pytestmark = pytest.mark.filterwarnings("ignore:.*Casting input x")

TIMES = int(os.environ.get("KN_SPACE_EXAMPLES", 1))
FLOATS = ["float32", "float16", "float64"]
INTEGERS = [f"{sign}int{bits}" for bits in (64, 32, 16, 8) for sign in ("", "u")]
# They clash with each other, or with the names of inputs, layers and ops, or are no identifiers.
KEYS = ["x", "X", "input_x", "a b", "a_b", "a.b", "a-b", "a/b", "a", "b", "", "_", "0", "角度"]
KEYS += ["state", "action", "action mask", "q_network", "policy", "stack", "class", "self"]

REPLAY = {"learning_starts": 4, "batch_size": 4, "updates_per_step": 0.25}
ROLLOUTS = {"rollout_steps": 8, "batch_size": 8, "update_epochs": 1}
FAMILIES = {
    "dqn": (DQN, REPLAY),
    "rainbow": (Rainbow, REPLAY),
    "recurrent": (DQN, REPLAY | {"sequence_length": 2}),
    "posterior": (PosteriorDQN, REPLAY | {"index_samples": 2}),
    "naf": (NAF, REPLAY),
    "sac": (SAC, REPLAY),
    "td3": (TD3, REPLAY),
    "ppo": (PPO, ROLLOUTS),
    "recurrent_ppo": (PPO, ROLLOUTS | {"sequence_length": 2}),
    "actor_critic": (ActorCritic, {"rollout_steps": 8}),
    "linear_baseline": (ActorCritic, {"rollout_steps": 8, "baseline": "linear"}),
    "imitation": (Imitation, {"batch_size": 4, "rollouts_per_epoch": 2, "batches_per_epoch": 2}),
}
#: `make test` trains these on drawn spaces, and the slow tests train the others.
QUICK = ("dqn", "sac", "td3", "recurrent_ppo", "imitation")

shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)


def discrete(size, start, dtype):
    has_dtype = "dtype" in inspect.signature(spaces.Discrete).parameters  # From Gymnasium 1.2.2.
    return spaces.Discrete(size, start=start, **({"dtype": dtype} if has_dtype else {}))


@st.composite
def boxes(draw, dtypes=(*FLOATS, *INTEGERS, "bool"), finite=False):
    dtype = np.dtype(draw(st.sampled_from(dtypes)))
    shape = draw(shapes)
    bounds = [(0, 1), (1, 1)]
    if dtype.kind != "b":
        bounds += [(3, 100), (2, np.inf)] if dtype.kind != "u" else [(3, 100), (0, 255)]
    if dtype.kind in "if":
        bounds += [(-7, 2), (-np.inf, 5), (-np.inf, np.inf)]
    if finite:
        bounds = [pair for pair in bounds if np.isfinite(pair).all()]
    return spaces.Box(*draw(st.sampled_from(bounds)), shape, dtype.type)


@st.composite
def discretes(draw, multi=False):
    dtype = np.dtype(draw(st.sampled_from(INTEGERS)))
    start = draw(
        st.sampled_from([0, 5, min(np.iinfo(dtype).max // 2, 2**40), -2 * (dtype.kind == "i")])
    )
    if not multi:
        return discrete(draw(st.sampled_from([3, 2, 1])), start, dtype.type)
    counts = np.resize([2, 3, 1], draw(shapes.filter(len)))
    return spaces.MultiDiscrete(counts, dtype.type, start=np.full(counts.shape, start, dtype))


def nested(parts):
    pairs = st.tuples(st.sampled_from(KEYS), parts)
    dicts = st.lists(pairs, min_size=1, max_size=3, unique_by=lambda pair: pair[0])
    return dicts.map(spaces.Dict) | st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple)


images = st.sampled_from([(5, 6, 2), (2, 5, 5), (2, 5, 5, 2), (16, 16)]).map(
    lambda shape: spaces.Box(0, 255, shape, np.uint8)
)
flags = (st.integers(1, 3) | shapes.filter(len)).map(spaces.MultiBinary)
leaves = st.one_of(boxes(), discretes(), discretes(multi=True), flags, images)
observations = st.recursive(leaves, nested, max_leaves=4)


class Drawn(gym.Env):
    """Emits random members of its space, and insists on valid and legal actions."""

    def __init__(self, space, actions, mask=None):
        self.observation_space = space
        self.action_space = actions
        self.mask = mask
        self.counts = np.ravel(getattr(actions, "nvec", getattr(actions, "n", 0))).astype(int)
        if mask not in (None, "info"):
            parts = list(space.items()) if isinstance(space, spaces.Dict) else [("seen", space)]
            legal = spaces.Box(0, 1, (int(self.counts.sum()),), mask)
            self.observation_space = spaces.Dict([*parts, ("action_mask", legal)])

    def __repr__(self):
        return f"Drawn({self.observation_space}, {self.action_space}, {self.mask})"

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.time = 0
        return self.observe()

    def observe(self):
        observation = self.observation_space.sample()
        if self.mask is None:
            return observation, {}
        parts = [self.np_random.permutation(count) < 2 for count in self.counts]
        self.legal = np.concatenate(parts).astype(np.int8)
        if self.mask == "info":
            return observation, {"action_mask": self.legal}
        return observation | {"action_mask": self.legal.astype(self.mask)}, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        if self.mask is not None:
            assert self.legal[self.index(action) + self.counts.cumsum() - self.counts].all()
        self.time += 1
        observation, info = self.observe()
        return observation, self.np_random.random(), self.time == 4, False, info

    def index(self, action):
        return np.ravel(
            np.asarray(action, self.action_space.dtype) - self.action_space.start
        ).astype(int)

    def teach(self, observation, info):
        if isinstance(self.action_space, spaces.Dict | spaces.Tuple):
            return self.action_space.sample()
        return np.arange(self.counts[0])


@st.composite
def cases(draw, family):
    """Draws the arguments of `Drawn`, the number of environments, and a seed."""
    seed = draw(st.integers(0, 2**16))
    hypothesis.assume(seed)  # Hypothesis starts with the plainest case, which other tests cover.
    continuous = boxes(FLOATS, finite=True)
    choices = continuous if family in ("naf", "sac", "td3") else discretes()
    if FAMILIES[family][0] in (PPO, ActorCritic):
        choices = st.one_of(choices, discretes(multi=True), continuous)
    space = draw(nested(observations) | leaves)
    actions = draw(choices)
    mask = None
    if not isinstance(actions, spaces.Box):
        in_dict = st.sampled_from(["int8", "bool", "float32", "uint8"])
        mask = draw(st.one_of(st.none(), st.just("info"), in_dict))
    if family == "imitation":  # With one action there is nothing to label.
        hypothesis.assume(actions.n > 1)
    return (space, actions, mask), draw(st.integers(1, 2)), seed


@st.composite
def nested_cases(draw, family):
    """As `cases`, with a plain observation and a nest of the actions that the family takes."""
    seed = draw(st.integers(1, 2**16))
    continuous = boxes(FLOATS, finite=True)
    choices = st.one_of(discretes(), discretes(multi=True), flags)
    if family in ("naf", "td3"):
        parts = continuous
    else:
        parts = choices if issubclass(FAMILIES[family][0], DQN) else choices | continuous
    actions = draw(nested(st.recursive(parts, nested, max_leaves=2)))
    if family == "sac":
        actions = spaces.Tuple([actions, draw(continuous)])
    return (spaces.Box(-1, 1, (2,)), actions, None), draw(st.integers(1, 2)), seed


def for_drawn_cases(family, examples, check, cases=cases):
    checked = []

    @hypothesis.seed(f"{family} {check.__name__}")
    @hypothesis.settings(
        max_examples=examples,
        phases=[hypothesis.Phase.generate],  # A failure is not shrunk: each example takes seconds.
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(cases(family))
    def run(case):
        check(family, *case)
        checked.append(case)

    run()
    assert len(checked) == examples


def make(family, seed):
    agent_class, settings = FAMILIES[family]
    agent = agent_class(hidden_units=4, seed=seed, **settings)
    # SGD is the cheapest to trace, and no optimizer sees a space.
    agent.compile(keras.optimizers.SGD(1e-3), steps_per_execution=2, jit_compile=False)
    return agent


def source(family, arguments, num_envs):
    if family == "imitation":
        env = Drawn(*arguments)
        return kn.Problem(env, env.teach)
    if num_envs == 1:
        return Drawn(*arguments)
    return gym.vector.SyncVectorEnv([lambda: Drawn(*arguments)] * num_envs)


def batch_of_one(space, value):
    if isinstance(space, spaces.Dict):
        return {key: batch_of_one(part, value[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(batch_of_one, space, value))
    return tf.constant(np.asarray(value, space.dtype)[None])


def assert_same_action(space, taken, action):
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key in space if isinstance(space, spaces.Dict) else range(len(space)):
            assert_same_action(space[key], taken[key], action[key])
        return
    taken = taken.numpy()
    assert (taken.shape, taken.dtype) == ((1, *space.shape), space.dtype)
    if isinstance(space, spaces.Box):
        tolerance = 2e-3 if space.dtype == np.float16 else 1e-4
        assert_allclose(taken[0], action, tolerance, tolerance)
    else:
        assert taken[0].tolist() == np.asarray(action).tolist()


def assert_follows(policy, agent, env):
    """Plays an episode with `act`, and asks `policy` at each step."""
    space = env.action_space
    observation, info = env.reset(seed=0)
    state = [tf.zeros((1, 4))] if agent.sequence_length else []
    agent.reset_state()
    for _ in range(4):
        action = agent.act(observation, action_mask=info.get("action_mask"))
        inputs = [batch_of_one(env.observation_space, observation)]
        inputs += [tf.constant(mask[None]) for mask in info.values()] + state
        taken = policy(inputs if len(inputs) > 1 else inputs[0])
        if state:
            taken, *state = taken
        elif isinstance(space, spaces.Tuple) and len(space) == 1:
            taken = (taken,)  # A Keras model unpacks an output that is a tuple of one.
        assert_same_action(space, taken, action)
        observation, *_, info = env.step(action)


def acts(family, arguments, num_envs, seed):
    agent = make(family, seed)
    agent.build_for(source(family, arguments, num_envs))
    assert_follows(agent.policy_model(), agent, Drawn(*arguments))


def train(agent, family, arguments, num_envs):
    length = {"epochs": 1} if family == "imitation" else {"steps": 12}
    history = agent.fit(source(family, arguments, num_envs), **length, verbose=0).history
    assert agent.updates and np.isfinite(history["loss"]).all()


def learns(family, arguments, num_envs, seed):
    """Learns eagerly, which is the cheapest way for so few updates."""
    agent = make(family, seed)
    agent.compile(run_eagerly=True)
    train(agent, family, arguments, num_envs)
    agent.compile(run_eagerly=False)
    assert_follows(agent.policy_model(), agent, Drawn(*arguments))


def lives(family, arguments, num_envs, seed):
    agent = make(family, seed)
    train(agent, family, arguments, num_envs)
    with tempfile.TemporaryDirectory() as folder:
        agent.save(Path(folder, "agent.keras"))
        loaded = keras.saving.load_model(Path(folder, "agent.keras"))
        loaded.build_for(Drawn(*arguments))
        loaded.export(Path(folder, "policy"))
        exported = tf.saved_model.load(Path(folder, "policy"))
        assert_follows(exported.serve, agent, Drawn(*arguments))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_an_agent_learns_saves_and_exports_on_drawn_spaces(family):
    for_drawn_cases(family, 2 * TIMES, lives)


@pytest.mark.parametrize("family", slow_but_for(QUICK, FAMILIES))
def test_an_agent_learns_and_its_policy_model_agrees_with_act_on_drawn_spaces(family):
    for_drawn_cases(family, 3 * TIMES, learns)


@pytest.mark.parametrize("family", slow_but_for(("sac",), FAMILIES))
def test_an_agent_learns_and_its_policy_model_agrees_with_act_on_drawn_nests_of_actions(family):
    for_drawn_cases(family, 2 * TIMES, learns, nested_cases)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_every_dtype_and_key_at_once():
    parts = [spaces.Box(0, 1, (), dtype) for dtype in (*FLOATS, *INTEGERS, "bool")]
    parts += [discrete(2, 1, dtype) for dtype in INTEGERS]
    parts += [spaces.MultiBinary(1), spaces.Dict(b=spaces.MultiDiscrete([2], np.uint16))]
    space = spaces.Dict(list(zip(sorted(KEYS, key="a".__eq__), parts, strict=True)))
    lives("ppo", (space, spaces.MultiDiscrete([2, 3], np.uint32, start=[1, 2]), "info"), 2, 0)


def test_the_largest_actions_are_exact():
    acts("dqn", (spaces.Discrete(2), discrete(3, 2**62, np.uint64), None), 1, 0)


@pytest.mark.parametrize("keys", [("input_x", "x"), ("a b", "a_b")])
def test_each_part_reaches_its_own_input_of_a_default_network(keys):
    agent = make("dqn", 0)
    agent.build_for(Random(spaces.Dict(dict.fromkeys(keys, spaces.Box(-2, 2, (1,))))))
    parts = [np.float32([[1]]), np.float32([[-1]])]
    values = agent.predict(dict(zip(keys, parts, strict=True)))
    assert_allclose(values, agent.network(parts), atol=1e-6)


def test_imitation_joins_the_parts_in_the_order_of_the_space():
    space = spaces.Dict([(key, spaces.Box(-2, 2, (1,))) for key in "ba"])
    agent = Imitation(keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)]))
    agent.build_for(Random(space))
    assert_array_equal(agent.predict({"a": [[1]], "b": [[2]]}), agent.network(np.float32([[2, 1]])))


def own_network():
    position = keras.Input((2,), name="position")
    gear = keras.Input((3,), name="gear")
    joined = keras.layers.Concatenate()([position, gear])
    return keras.Model({"position": position, "gear": gear}, keras.layers.Dense(3)(joined))


@pytest.mark.parametrize("network", [lambda: None, own_network], ids=["default", "own"])
def test_a_dict_of_a_box_and_a_discrete_trains(network):
    space = spaces.Dict(position=spaces.Box(-1, 1, (2,)), gear=spaces.Discrete(3))
    agent = quick(DQN, network(), optimizer="sgd")
    history = agent.fit(Random(space), 24, verbose=0).history
    assert agent.updates == 8 and np.isfinite(history["loss"]).all()
    assert_follows(agent.policy_model(), agent, Drawn(space, spaces.Discrete(3)))

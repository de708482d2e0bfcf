from pathlib import Path

import keras
import numpy as np
import pytest

import keras_noisy as kn
from examples.pddl.generators import domain_path, gripper, load, triangle_tireworld
from keras_noisy.imitation._penalties import group_lasso

TYRES = "triangle_tireworld"


def batch(env, steps=2):
    """Returns the first observations of an episode that takes the last legal action."""
    rows = [env.reset(seed=0)[0]]
    while len(rows) < steps:
        rows.append(env.step(np.flatnonzero(rows[-1]["action_mask"])[-1])[0])
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]}


def naive_logits(network, env, observation):
    """Follows the paper's description, one module at a time, and uses no wiring table."""
    task, schemas = env.task, network.get_config()["schemas"]
    atoms = [
        [tuple(action[1 + int(x[1:])] if x[0] == "?" else x for x in s) for s in schemas[action[0]]]
        for action in task.actions
    ]

    def module(layer, name, parts, last=False):
        kernel, bias = next(d for d in layer.dense if d.name == name).get_weights()
        x = np.concatenate(parts) @ kernel + bias
        return x if last else np.where(x > 0, x, np.expm1(x))

    flags = zip(observation["truth"], observation["goal"], strict=True)
    facts = dict(zip(task.propositions, flags, strict=True))
    actions = [[legal] for legal in observation["action_mask"]]
    for index, layer in enumerate(network.stack):
        if index % 2 == 0:
            actions = [
                module(layer, action[0], [*map(facts.get, slots), own], layer is network.stack[-1])
                for action, slots, own in zip(task.actions, atoms, actions, strict=True)
            ]
            continue
        for atom, own in facts.items():
            pools = [
                [
                    x
                    for action, slots, x in zip(task.actions, atoms, actions, strict=True)
                    if action[0] == name and slots[place] == atom
                ]
                or [-np.ones(network.hidden_units)]
                for name in schemas
                for place, slot in enumerate(schemas[name])
                if slot[0] == atom[0]
            ]
            facts[atom] = module(layer, atom[0], [*(np.max(pool, 0) for pool in pools), own])
    return np.ravel(actions)


@pytest.mark.parametrize("domain", [TYRES, "gripper"])
def test_it_matches_a_naive_network_alone_and_in_a_list(domain):
    network, rng = kn.planning.ASNet(domain_path(domain), hidden_units=3), np.random.default_rng(0)
    network.set_weights([rng.normal(0, 0.5, weight.shape) for weight in network.weights])
    envs = [load(domain, size).env for size in (2, 1)]
    batches = [batch(env) for env in envs]
    for env, inputs, joined in zip(envs, batches, network(batches), strict=True):
        rows = [{key: x[row] for key, x in inputs.items()} for row in range(2)]
        expected = [naive_logits(network, env, row) for row in rows]
        np.testing.assert_allclose(network(inputs), expected, atol=1e-4)
        np.testing.assert_allclose(joined, expected, atol=1e-4)


def test_each_row_of_a_batch_has_the_wiring_of_its_own_problem(tmp_path):
    text = triangle_tireworld(1)
    batches = []
    for number, version in enumerate((text, text.replace("l-1-2", "l-9-9"))):
        (path := tmp_path / f"{number}.pddl").write_text(version)
        batches.append(batch(kn.planning.load(domain_path(TYRES), path).env))
    assert (batches[0]["slots_drive"] != batches[1]["slots_drive"]).any()
    mixed = keras.tree.map_structure(lambda *parts: np.concatenate(parts), *batches)
    network = kn.planning.ASNet(domain_path(TYRES), hidden_units=3, seed=0)
    np.testing.assert_allclose(network(mixed), np.concatenate(network(batches)), atol=1e-5)
    with pytest.raises(ValueError, match="must be of one problem"):
        network([mixed])


@pytest.mark.parametrize("noisy", [False, True])
def test_it_saves_its_schemas_and_no_path(tmp_path, noisy):
    source = tmp_path / "private-domain.pddl"
    source.write_text(domain_path("gripper").read_text())
    network = kn.planning.ASNet(source, hidden_units=4, proposition_layers=1, dropout=0.3, seed=7)
    network = kn.layers.add_noise(network, sigma0=0.1) if noisy else network
    network.save(tmp_path / "network.keras")
    source.unlink()
    loaded, inputs = (
        keras.saving.load_model(tmp_path / "network.keras"),
        batch(load("gripper", 3).env),
    )
    assert loaded.get_config() == network.get_config() and "private" not in str(loaded.get_config())
    np.testing.assert_array_equal(loaded(inputs), network(inputs))
    with pytest.raises(ValueError, match="ASNet of the problem's domain"):
        loaded(batch(load(TYRES, 1).env))


def test_the_group_lasso_spares_every_output_module():
    network = kn.planning.ASNet(domain_path("gripper"))
    before = group_lasso(network)
    for weight in network.stack[-1].weights:
        weight.assign(weight + 1)
    assert group_lasso(network) == before > 0


@pytest.mark.slow
def test_a_policy_from_small_problems_solves_a_larger_one(tmp_path):
    network = kn.planning.ASNet(domain_path(TYRES), seed=0)
    agent = kn.agents.Imitation(network, batch_size=16, batches_per_epoch=75, seed=0)
    agent.compile(keras.optimizers.Adam(3e-3), jit_compile=False)
    agent.fit([load(TYRES, 1), load(TYRES, 2)], epochs=2, verbose=0)
    larger = load(TYRES, 5)
    assert agent.evaluate(larger, 20, verbose=0)["success_rate"] == 1
    assert not larger.teacher._values
    inputs = batch(larger.env)
    np.testing.assert_allclose(agent.predict(inputs), network(inputs), atol=1e-5)
    assert larger.env.action_names[agent.act(larger.env.reset()[0])] == "(drive l-1-1 l-2-1)"


def test_an_agent_refuses_a_problem_that_does_not_suit_its_asnet(tmp_path):
    domain = domain_path("gripper")
    (problem := tmp_path / "problem.pddl").write_text(gripper(2))
    agent = kn.agents.Imitation(kn.planning.ASNet(domain, hidden_units=2, proposition_layers=1))
    agent.compile("sgd")
    agent.build_for(kn.planning.load(domain, problem))
    agent.save(tmp_path / "agent.keras")
    agent = keras.saving.load_model(tmp_path / "agent.keras")
    agent.build_for(kn.planning.load(domain, problem))
    with pytest.raises(ValueError, match="would ignore the problem's heuristics"):
        agent.build_for(kn.planning.load(domain, problem, heuristics=True))
    (swapped := tmp_path / "domain.pddl").write_text(
        Path(domain).read_text().replace("(?from ?to", "(?to ?from")
    )
    with pytest.raises(ValueError, match=r"\['move'\] have other atoms, or another order"):
        agent.build_for(kn.planning.load(swapped, problem))
    agent = kn.agents.Imitation(kn.planning.ASNet(domain, heuristics=True, proposition_layers=1))
    with pytest.raises(ValueError, match=r"^This ASNet takes heuristics"):
        agent.fit([load("gripper", 2)], epochs=1, verbose=0)


def test_repeats_lower_an_actions_logit_outside_training(tmp_path):
    (problem := tmp_path / "problem.pddl").write_text(gripper(2))
    inputs = batch(kn.planning.load(domain_path("gripper"), problem, heuristics=True).env)
    inputs["execution_count"][0, :3] = 0, 1, 99
    network = kn.planning.ASNet(domain_path("gripper"), heuristics=True, dropout=0, seed=0)
    penalty = network(inputs, training=True) - network(inputs)
    np.testing.assert_allclose(penalty[0, :3], np.log([1, 2, 100]) / 2, atol=1e-5)

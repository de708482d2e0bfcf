"""IQN (Dabney et al., 2018): discrete actions, and a network that takes random inputs."""

import keras
import numpy as np
from keras import ops

import keras_noisy as kn
from keras_noisy.agents import Objective, Target


@keras.saving.register_keras_serializable("examples")
class IQN(kn.agents.OffPolicyAgent):
    """Learns the return at any quantile level, tau. It takes `OffPolicyAgent`'s arguments.

    Args:
        network: Maps observations to "taus" `(B, N)`, and the "quantiles" `(B, A, N)` at those.
        num_taus: The levels that one pass of the default network evaluates.
    """

    def __init__(self, network=None, *, num_taus=8, **kwargs):
        defaults = {"n_step": 3, "updates_per_step": 0.5, "target_update_interval": 25, "tau": 1}
        super().__init__(network, **defaults | kwargs)
        self.add_settings(num_taus=num_taus)

    def build_networks(self, spaces, builder):
        if not spaces.actions.discrete:
            raise ValueError(f"IQN needs Discrete actions. Received: {spaces.actions.space}")
        network = self.network or self.quantile_network(spaces.actions.size, builder)
        self.add_network("network", network, target=Target(self.tau, self.target_update_interval))

    def quantile_network(self, actions, builder):
        observation, x = builder.observe()
        x = builder.hidden_layers(x)
        taus = kn.layers.RandomInput(self.num_taus, "stratified", name="taus")(x)
        cosines = ops.cos(ops.expand_dims(taus, 2) * np.pi * np.arange(16, dtype="float32"))
        embedding = builder.dense(x.shape[-1], "relu", name="embedding")(cosines)
        x = builder.dense(actions)(ops.expand_dims(x, 1) * embedding)
        quantiles = builder.to_returns(ops.transpose(x, (0, 2, 1)))
        return keras.Model(observation, {"taus": taus, "quantiles": quantiles})

    def to_predictions(self, outputs):
        return ops.mean(outputs["quantiles"], -1)

    def decide(self, outputs, mask):
        values = self.to_predictions(outputs)
        return {"action": kn.losses.best_action(values, mask), "values": values}

    def scale_outputs(self, outputs, scale):
        return outputs | {"quantiles": outputs["quantiles"] * scale}

    def default_exploration(self):
        epsilon = kn.exploration.EpsilonGreedy([(0, 1.0), (10_000, 0.02)])
        return [kn.exploration.LayerNoise(), epsilon]  # The first draws new taus at each step.

    def default_optimizer(self):
        return kn.agents.DecayingAdam(2e-3, decay_updates=15_000, floor=0.1)

    def objectives(self):
        return [Objective("quantile", self.quantile_loss)]

    def quantile_loss(self, batch, step):
        following = step.target("network", batch.next_observation)
        best = self.decide(following, batch.next_action_mask)["action"]
        samples = kn.losses.select(following["quantiles"], best)
        goal = batch.reward[:, None] + batch.discount[:, None] * samples
        outputs = step.online("network", batch.observation)
        taken = kn.losses.select(outputs["quantiles"], batch.action)
        loss = kn.losses.quantile_loss(taken, goal, taus=outputs["taus"])
        return {"loss": loss, "priority": loss, "q_value": step.to_returns(ops.mean(taken))}


if __name__ == "__main__":
    agent = IQN(seed=0)
    agent.fit("CartPole-v1", steps=30_000)
    agent.evaluate("CartPole-v1", episodes=20)

"""PQN (Gallici et al., 2025): Q(lambda) on rollouts, with no replay and no target network."""

import keras
from keras import ops

import keras_noisy as kn


@keras.saving.register_keras_serializable("examples")
class PQN(kn.agents.OnPolicyAgent):
    """Fits Q-values to the lambda-returns of each rollout. It takes `OnPolicyAgent`'s arguments.

    Args:
        network: Maps observations to Q-values. Give it `LayerNormalization`, which keeps the
            values steady in place of a target network.
        q_lambda: From 0, the one-step target, to 1, the whole return.
    """

    def __init__(self, network=None, *, q_lambda=0.65, **kwargs):
        defaults = {"rollout_steps": 512, "batch_size": 128, "update_epochs": 4}
        super().__init__(network, **defaults | kwargs)
        self.add_settings(q_lambda=q_lambda)

    def build_networks(self, spaces, builder):
        if not spaces.actions.discrete:
            raise ValueError(f"PQN needs Discrete actions. Received: {spaces.actions.space}")

        def q_network():
            observation, x = builder.observe()
            x = builder.hidden_layers(x)
            q = builder.to_returns(builder.dense(spaces.actions.size)(x))
            return keras.Model(observation, q)

        self.add_network("network", self.network or q_network())

    def decide(self, outputs, mask):
        return {"action": kn.losses.best_action(outputs, mask), "values": outputs}

    def scale_outputs(self, outputs, scale):
        return outputs * scale

    def default_exploration(self):
        epsilon = kn.exploration.EpsilonGreedy([(0, 1.0), (200_000, 0.05)])
        return [kn.exploration.LayerNoise(), epsilon]

    def default_optimizer(self):
        return kn.agents.DecayingAdam(1e-3, decay_updates=16_000, floor=0.01, global_clipnorm=10)

    def prepare(self, rollout, step):
        q = step.online("network", rollout.next_observation)
        best = ops.max(kn.losses.mask_illegal(q, rollout.next_action_mask), -1)
        discount = self.gamma * (1 - ops.cast(rollout.terminated, q.dtype))
        # After a truncation the next row is another episode's, so the return ends in `best`.
        trace = self.q_lambda * (1 - ops.cast(rollout.truncated, q.dtype))
        reward = ops.cast(rollout.reward, q.dtype) + discount * (1 - trace) * best
        return {"target": kn.losses.discounted_returns(reward, discount * trace)}

    def objectives(self):
        return [kn.agents.Objective("q", self.q_loss)]

    def q_loss(self, batch, step):
        q = kn.losses.select(step.online("network", batch.observation), batch.action)
        return ops.square(batch.target - q)


if __name__ == "__main__":
    agent = PQN(seed=0)
    agent.fit("CartPole-v1", steps=500_000, num_envs=4, steps_per_epoch=50_000)
    agent.evaluate("CartPole-v1", episodes=20)

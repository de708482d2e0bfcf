"""DDPG (Lillicrap et al., 2016): a replay, two networks and two objectives."""

import keras
from keras import ops

import keras_noisy as kn
from keras_noisy.agents import Objective, Target


@keras.saving.register_keras_serializable("examples")
class DDPG(kn.agents.OffPolicyAgent):
    """A deterministic actor that climbs a learned critic. It takes `OffPolicyAgent`'s arguments.

    Args:
        network: The actor. It maps observations to actions in [-1, 1].
        target_noise: The deviation of noise on the target's action. The paper has none.
        policy_delay: The actor learns in one update of this many. The paper has 1.
    """

    def __init__(self, network=None, *, target_noise=0.0, policy_delay=1, **kwargs):
        super().__init__(network, **kwargs)
        self.add_settings(target_noise=target_noise, policy_delay=policy_delay)

    def build_networks(self, spaces, builder):
        if not spaces.actions.continuous:
            raise ValueError(f"DDPG needs a Box of actions. Received: {spaces.actions.space}")
        size, target = spaces.actions.size, Target(self.tau, self.target_update_interval)

        def actor():
            observation, x = builder.observe()
            x = builder.hidden_layers(x)
            return keras.Model(observation, builder.dense(size, "tanh", gain=0.01)(x))

        self.add_network("network", self.network or actor(), target=target)

        (observation, x), action = builder.observe(), keras.Input((size,))
        x = builder.hidden_layers(ops.concatenate([x, action], -1), noisy=False)
        critic = keras.Model([observation, action], builder.to_returns(builder.dense(1)(x))[:, 0])
        self.add_network("critic", critic, target=target, inputs=[(size,)], estimates_returns=True)

    def decide(self, outputs, mask):
        return {"action": outputs}

    def default_exploration(self):
        return [kn.exploration.LayerNoise(), kn.exploration.GaussianNoise(0.2)]

    def objectives(self):
        return [
            Objective("critic", self.critic_loss, trains=["critic"]),
            Objective("actor", self.actor_loss, trains=["network"], every=self.policy_delay),
        ]

    def critic_loss(self, batch, step):
        action = step.target("network", batch.next_observation)
        if self.target_noise:
            action = ops.clip(action + self.target_noise * step.normal(action.shape), -1, 1)
        following = step.target("critic", batch.next_observation, action)
        goal = kn.losses.td_target(batch.reward, batch.discount, following)
        error = goal - step.online("critic", batch.observation, batch.action)
        return {"loss": ops.square(error), "priority": ops.abs(error)}

    def actor_loss(self, batch, step):
        action = step.online("network", batch.observation)
        return -step.online("critic", batch.observation, action)


if __name__ == "__main__":
    agent = DDPG(seed=0)
    agent.fit("Pendulum-v1", steps=30_000)
    agent.evaluate("Pendulum-v1", episodes=20)

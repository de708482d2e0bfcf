"""Munchausen DQN (Vieillard et al., 2020): a new agent is one loss.

It gets the compiled bursts, saving, export, callbacks and workers from `DQN`.
"""

import keras
from keras import ops

import keras_noisy as kn


@keras.saving.register_keras_serializable("examples")
class MunchausenDQN(kn.agents.DQN):
    """Soft Q-learning that adds the log-probability of the action taken to its reward.

    Args:
        temperature: Of the softmax policy.
        bonus_scale: The weight of the log-probability.
    """

    def __init__(self, network=None, *, temperature=0.03, bonus_scale=0.9, **kwargs):
        super().__init__(network, **kwargs)
        self.temperature = temperature
        self.bonus_scale = bonus_scale

    def scaled_log_policy(self, q, mask):
        logits = kn.losses.mask_illegal(q / self.temperature, mask)
        return self.temperature * ops.log_softmax(logits)

    def compute_td_loss(self, batch, online, target):
        log_policy = self.scaled_log_policy(target(batch.observation), batch.action_mask)
        bonus = self.bonus_scale * ops.clip(kn.losses.select(log_policy, batch.action), -1, 0)

        next_q = target(batch.next_observation)
        next_log_policy = self.scaled_log_policy(next_q, batch.next_action_mask)
        next_policy = ops.exp(next_log_policy / self.temperature)
        soft_value = ops.sum(next_policy * (next_q - next_log_policy), axis=-1)

        goal = kn.losses.td_target(batch.reward + bonus, batch.discount, soft_value)
        error = goal - kn.losses.select(online(batch.observation), batch.action)
        return kn.losses.huber(error, self.scaled_huber_delta()), ops.abs(error)

    def get_config(self):
        own = {"temperature": self.temperature, "bonus_scale": self.bonus_scale}
        return super().get_config() | own


if __name__ == "__main__":
    agent = MunchausenDQN(seed=0)
    agent.fit("CartPole-v1", steps=30_000)
    agent.evaluate("CartPole-v1", episodes=20)

"""Collects experience from a stepper with an actor."""

import numpy as np

from keras_noisy._common.seeds import derive_seed
from keras_noisy.acting._actor import Actor
from keras_noisy.acting._recorder import Recorder, first_bad_action
from keras_noisy.acting._source import Experience, Source
from keras_noisy.envs import Fault, Stepper


class Collector(Source):
    """The source that steps environments in this process. `on_policy` is as in `Recorder`."""

    actor: Actor

    def __init__(self, stepper: Stepper, actor: Actor, on_policy: bool = False) -> None:
        super().__init__()
        self.actor = actor
        self._stepper = stepper
        self._recorder = Recorder(actor, on_policy, stepper.episode_infos)
        stepper.needs_truncated_masks = not on_policy

    @property
    def disturbed(self) -> bool:
        return self._stepper.disturbed

    def collect(self, steps: int, first_step: int) -> None:
        stepper = self._stepper
        recorder = self._recorder
        step = first_step
        end = first_step + min(steps, recorder.capacity)
        actions = np.zeros(0)
        try:
            if stepper.disturbed:
                # Reseed, or training would follow the evaluation's seed after each validation.
                stepper.reset(derive_seed(stepper.seed, step))
                stepper.use(stepper.spaces)
                recorder.close_episodes(range(stepper.num_envs))
            while step < end:
                view = stepper.view
                actions = self.actor.act(view, stepper.started, step)
                recorder.add(view, actions, stepper.step(actions))
                step += stepper.transitions
                if stepper.ended:
                    for env in stepper.ended:
                        recorder.end_episode(env, stepper.score(env))
                    stepper.restart()
        except Fault as fault:
            recorder.fault = fault
            bad_action = first_bad_action(actions)
            if bad_action is not None:  # It is the cause of what the environment returned.
                _, recorder.fault = bad_action
        except Exception as error:
            error.add_note(f"This happened at step {step + 1} of training, on {stepper.name}.")
            raise

    def take(self) -> list[Experience]:
        return self._recorder.take()

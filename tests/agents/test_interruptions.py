import csv

import keras
import numpy as np
import pytest
from keras import callbacks

import keras_noisy as kn
from keras_noisy.agents import DQN
from tests.helpers import Counter, assert_same, events, linear, quick, stored


def failing(failure, step=25):
    def reward(total):
        if total == step and isinstance(failure, BaseException):
            raise failure
        return failure if total == step else 1.0

    return Counter(4, reward=reward)


class BadObservation(Counter):
    def observe(self):
        return np.float32([np.inf if self.total == 25 else self.count])


def one_noisy_layer():
    return keras.Sequential([keras.Input((1,)), kn.layers.NoisyDense(2, name="hidden")])


def column(path, name):
    with open(path) as file:
        return [row[name] for row in csv.DictReader(file)]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("env", "error", "message"),
    [
        (failing(KeyboardInterrupt()), KeyboardInterrupt, None),
        (failing(RuntimeError("the simulator died")), RuntimeError, "the simulator died"),
        (failing(np.nan), FloatingPointError, "at step 25: the reward is nan"),
        (BadObservation(4), FloatingPointError, "at step 25: an observation holds inf"),
    ],
)
def test_a_failure_leaves_an_agent_that_saves_and_trains_on(env, error, message, tmp_path):
    agent = quick(DQN, one_noisy_layer())
    loggers = [
        kn.callbacks.NoisyTensorBoard(tmp_path, write_graph=False),
        callbacks.CSVLogger(tmp_path / "log.csv"),
    ]
    with pytest.raises(error, match=message):
        agent.fit(env, 50, steps_per_epoch=10, callbacks=loggers, verbose=0)
    assert agent.env_steps == len(agent.replay) == 24
    assert all(
        np.isfinite(values).all() for values in [*stored(agent).values(), *agent.get_weights()]
    )
    assert [event.step for event in events(tmp_path).Scalars("sigma/online/hidden")] == [0, 10, 20]
    assert column(tmp_path / "log.csv", "step") == ["10", "20"]
    agent.save(tmp_path / "agent.keras")
    agent.fit(Counter(), 16, verbose=0)
    assert (agent.env_steps, agent.updates) == (40, 16)


def test_a_diverging_burst_is_undone():
    agent = quick(DQN, linear([0, 0]), optimizer=keras.optimizers.SGD(1e30), jit=True)
    agent.build_for(Counter())
    before = agent.get_state()
    with pytest.raises(FloatingPointError, match="at step 16: the loss is (inf|nan)"):
        agent.fit(Counter(), 50, verbose=0)
    for part in ("variables", "optimizer"):
        assert_same(agent.get_state()[part], before[part])
    with pytest.warns(RuntimeWarning, match="Training stopped at step 17"):
        agent.fit(Counter(), 50, callbacks=[callbacks.TerminateOnNaN()], verbose=0)
    agent.optimizer.learning_rate = 0.01
    agent.fit(Counter(), 3, verbose=0)
    assert agent.updates == 6


@pytest.mark.parametrize("killed_at", [5, 25])
def test_rerunning_with_a_backup_finishes_the_fit_and_logs_each_step_once(killed_at, tmp_path):
    def script(env, *more):
        agent = quick(DQN, one_noisy_layer())
        watchers = [
            callbacks.CSVLogger(tmp_path / "log.csv", append=True),
            callbacks.BackupAndRestore(str(tmp_path / "backup")),
            kn.callbacks.NoisyTensorBoard(tmp_path, write_graph=False),
            kn.callbacks.SigmaLogger(tmp_path / "sigma.csv"),
        ]
        agent.fit(env, 45, steps_per_epoch=10, callbacks=[*watchers, *more], verbose=0)
        return agent

    def die(epoch, logs):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        script(failing(KeyboardInterrupt(), killed_at))
    with pytest.raises(KeyboardInterrupt):  # After the sigma is logged, and before the backup.
        script(Counter(), callbacks.LambdaCallback(on_epoch_end=die))
    (tmp_path / "backup/training_metadata.json").write_text('{"epo')
    agent = script(Counter())
    steps = [10, 20, 30, 40, 45]
    assert (agent.env_steps, agent.updates) == (45, 18) and not (tmp_path / "backup").exists()
    assert list(map(int, column(tmp_path / "log.csv", "step"))) == steps
    steps = [0, *steps]
    assert [event.step for event in events(tmp_path).Scalars("sigma/online/hidden")] == steps
    assert list(map(int, column(tmp_path / "sigma.csv", "step"))) == np.repeat(steps, 4).tolist()


def test_a_checkpoint_from_within_a_fit_does_not_cut_the_next_one_short(tmp_path):
    path = tmp_path / "{epoch}.keras"
    quick(DQN, linear([0, 0])).fit(
        Counter(), 20, steps_per_epoch=10, callbacks=[callbacks.ModelCheckpoint(path)], verbose=0
    )
    agent = keras.saving.load_model(tmp_path / "1.keras")
    agent.fit(Counter(), 30, verbose=0)
    assert agent.env_steps == 40


def test_a_resumed_run_keeps_its_best_checkpoint(tmp_path):
    def script(env):
        best = callbacks.ModelCheckpoint(
            tmp_path / "best.keras", "episode_return", save_best_only=True
        )
        watchers = [best, callbacks.BackupAndRestore(str(tmp_path / "backup"))]
        agent = quick(DQN, linear([0, 0]), learning_starts=99)
        agent.fit(env, 40, steps_per_epoch=10, callbacks=watchers, verbose=0)

    with pytest.raises(KeyboardInterrupt):
        script(failing(KeyboardInterrupt(), 15))
    script(Counter(reward=lambda _: 0))
    assert keras.saving.load_model(tmp_path / "best.keras").env_steps == 10

"""Kills a training process at random moments, and checks that nothing is lost.

    python benchmarks/kills.py

Every other kill waits for a save to be under way. After each, the last checkpoint and the backup
must load. Then the same script must finish the run, on one TensorBoard curve.
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import keras
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import keras_noisy as kn

KILLS, STEPS, STEPS_PER_EPOCH = 20, 30_000, 250


def make_agent() -> kn.agents.DQN:
    return kn.agents.DQN(hidden_units=32, learning_starts=100, seed=0)


def train(folder: Path) -> None:
    callbacks = [
        keras.callbacks.BackupAndRestore(str(folder / "backup")),
        keras.callbacks.ModelCheckpoint(folder / "agent.keras"),
        kn.callbacks.NoisyTensorBoard(folder / "logs", write_graph=False),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: print("epoch", flush=True)),
    ]
    make_agent().fit(
        "CartPole-v1", STEPS, steps_per_epoch=STEPS_PER_EPOCH, callbacks=callbacks, verbose=0
    )


def main(folder: Path) -> None:
    command, rng = [sys.executable, __file__, str(folder)], random.Random(0)
    backup, during_saves = make_agent(), 0
    for kill in range(KILLS):
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        assert process.stdout.readline() == b"epoch\n", "The run ended before it was killed."
        time.sleep(rng.uniform(0, 0.6))
        partial = f".*.partial-{process.pid}-*"
        where = folder / "backup" if kill % 4 == 1 else folder
        while kill % 2 and process.poll() is None and not any(where.glob(partial)):
            time.sleep(0.001)
        process.kill()
        process.wait()
        during_saves += any(folder.rglob(partial))
        checkpoint = keras.saving.load_model(folder / "agent.keras")
        backup.load_weights(folder / "backup/latest.weights.h5")
        print(
            f"Kill {kill + 1}: checkpoint at {checkpoint.env_steps}, backup at {backup.env_steps}"
        )
    subprocess.run(command, check=True, capture_output=True)
    logged = EventAccumulator(str(folder / "logs"), {"scalars": 0}, purge_orphaned_data=False)
    steps = [event.step for event in logged.Reload().Scalars("sigma/online/head/value")]
    assert steps == list(range(STEPS_PER_EPOCH, STEPS + 1, STEPS_PER_EPOCH)), steps
    assert keras.saving.load_model(folder / "agent.keras").env_steps == STEPS
    assert not any(folder.rglob(".*.partial-*"))
    print(f"{KILLS} kills, {during_saves} within a save; one curve of {len(steps)} points")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        train(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as name:
            main(Path(name))

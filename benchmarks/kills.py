"""Ends training at random moments, and checks that nothing is lost.

    python benchmarks/kills.py kills
    python benchmarks/kills.py interrupts

`kills` sends SIGKILL to a script that has TensorBoard, two CSV files, a database, a checkpoint and
a backup, ten times for each run. The same script must then finish the run, with each step in each
log once. A quarter of the kills fall in its start, and a quarter wait for a save.

`interrupts` sends SIGINT within one process, four times for each agent, first while it is built
and compiled. After each, the agent must save, and in the end load and train on.
"""

import argparse
import collections
import contextlib
import csv
import multiprocessing
import os
import random
import signal
import sqlite3
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

import keras
import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import keras_noisy as kn
from keras_noisy.saving import read_agent

KILLS_A_RUN, INTERRUPTS_AN_AGENT, STEPS_PER_EPOCH, EPOCHS = 10, 4, 128, 40
# Importing takes longer than a run, so each process is a fork of this one, which runs no op.
FORK = multiprocessing.get_context("fork")


def make_agent(number: int, jit_compile: bool | str) -> kn.agents.Agent:
    settings = {"hidden_units": 8, "noisy": True, "seed": number}
    if number % 2:
        agent = kn.agents.PPO(rollout_steps=64, update_epochs=2, **settings)
    else:
        agent = kn.agents.DQN(learning_starts=64, updates_per_step=0.125, **settings)
    agent.compile(jit_compile=jit_compile)
    return agent


def loggers(folder: Path) -> list[keras.callbacks.Callback]:
    return [
        kn.callbacks.NoisyTensorBoard(folder / "logs", write_graph=False),
        kn.callbacks.SigmaLogger(folder / "sigma.csv"),
        kn.callbacks.SigmaLogger(f"sqlite:///{folder}/sigma.db"),
        keras.callbacks.CSVLogger(folder / "returns.csv", append=True),
    ]


def script(number: int, folder: Path, finished_step) -> None:
    def report(epoch: int, logs: dict) -> None:
        finished_step.value = logs["step"]

    callbacks = [
        keras.callbacks.BackupAndRestore(str(folder / "backup")),
        keras.callbacks.ModelCheckpoint(folder / "agent.keras"),
        *loggers(folder),
        keras.callbacks.LambdaCallback(on_epoch_end=report),
    ]
    steps, options = EPOCHS * STEPS_PER_EPOCH, {"steps_per_epoch": STEPS_PER_EPOCH, "verbose": 0}
    make_agent(number, False).fit("CartPole-v1", steps, callbacks=callbacks, **options)
    assert keras.saving.load_model(folder / "agent.keras").env_steps == steps


def logged_steps(folder: Path) -> dict[str, list[int]]:
    """Returns the step of each row of each log, for one layer's kernel."""
    events = EventAccumulator(str(folder / "logs"), {"tensors": 0}, purge_orphaned_data=False)
    found = {"TensorBoard": [x.step for x in events.Reload().Tensors("sigma/online/hidden_1")]}
    wanted = {"network": "online", "layer": "hidden_1", "variable": "kernel"}
    with contextlib.closing(sqlite3.connect(folder / "sigma.db")) as database:
        database.row_factory = sqlite3.Row
        tables = {"sigma.db": list(map(dict, database.execute("SELECT * FROM sigma")))}
    for name in ("sigma.csv", "returns.csv"):
        tables[name] = list(csv.DictReader((folder / name).read_text().splitlines()))
    for name, rows in tables.items():
        rows = [row for row in rows if all(row.get(k, v) == v for k, v in wanted.items())]
        found[name] = [int(row["step"]) for row in rows]
    return found


def kill_a_run(number: int, folder: Path, rng: random.Random, tally: collections.Counter) -> None:
    finished_step, start_up = FORK.Value("q", 0, lock=False), 2.0
    for kill in range(KILLS_A_RUN + 1):
        process = FORK.Process(target=script, args=(number, folder, finished_step))
        before, finished_step.value, started = finished_step.value, 0, time.monotonic()
        process.start()
        if kill == KILLS_A_RUN:
            break
        if (moment := tally["kills"] % 4) == 0:
            time.sleep(rng.uniform(0, start_up))
        else:
            while process.is_alive() and not finished_step.value:
                time.sleep(0.002)
            start_up = time.monotonic() - started
            time.sleep(rng.uniform(0, 0.3))
        where, partial = rng.choice([folder, folder / "backup"]), f".*.partial-{process.pid}-*"
        while moment == 1 and process.is_alive() and not any(where.glob(partial)):
            time.sleep(0.001)
        assert process.is_alive(), "The run ended before it was killed."
        process.kill()
        process.join()
        tally.update({"kills": 1, "within a save": any(folder.rglob(partial))})
        finished_step.value = finished_step.value or before
        if finished_step.value:  # Reading verifies every checksum.
            steps = read_agent(folder / "agent.keras")["state"]["progress"]["env_steps"]
            assert steps >= finished_step.value, "A checkpoint was lost."
    process.join()
    assert process.exitcode == 0 and not any(folder.rglob(".*.partial-*"))
    every = {STEPS_PER_EPOCH * (epoch + 1) for epoch in range(EPOCHS)}
    for name, steps in logged_steps(folder).items():
        assert steps == sorted(set(steps)), f"{name} has a step twice: {steps}"
        tally[f"rows missing from {name}"] += len(every - set(steps))


def interrupt_an_agent(
    number: int, folder: Path, rng: random.Random, tally: collections.Counter
) -> None:
    agent = make_agent(number, "auto")
    options = {"steps_per_epoch": STEPS_PER_EPOCH, "verbose": 0}
    for interrupt in range(INTERRUPTS_AN_AGENT):
        updates, delay, ended = agent.updates, rng.uniform(0, 0.2 if interrupt else 1.0), []

        def press(wait=bool(interrupt), updates=updates, delay=delay, ended=ended) -> None:
            while wait and agent.updates == updates and not ended:
                time.sleep(0.002)
            time.sleep(delay)
            tally["before the first update"] += not agent.updates
            os.kill(os.getpid(), signal.SIGINT)

        with contextlib.suppress(KeyboardInterrupt):
            threading.Thread(target=press, daemon=True).start()
            agent.fit("CartPole-v1", 20_000, callbacks=loggers(folder), **options)
            raise AssertionError("An interrupt was lost.")
        ended.append(True)
        tally["interrupts"] += 1
        if agent.built:
            agent.save_weights(folder / "agent.weights.h5")
    state = agent.get_state()
    agent.fit("CartPole-v1", 128, **options)
    agent.load_weights(folder / "agent.weights.h5")
    np.testing.assert_equal(agent.get_state(), state)
    agent.fit("CartPole-v1", 128, callbacks=loggers(folder), **options)
    assert agent.updates > state["progress"]["updates"]
    for name, steps in logged_steps(folder).items():
        assert [x for x in steps if x] == sorted(set(steps) - {0}), f"{name}: {steps}"


def summary(tally: collections.Counter) -> str:
    """Words what the runs asserted, for the benchmarks page."""
    if tally["interrupts"]:
        return (
            f"- After {tally['interrupts']} interrupts, {tally['before the first update']} of them "
            "before the first update, every agent saved, loaded and trained on."
        )
    logs = {"TensorBoard": "TensorBoard", "sigma.csv": "`SigmaLogger`'s file"}
    logs |= {"sigma.db": "its database", "returns.csv": "Keras's `CSVLogger`"}
    missing = ", ".join(f"{tally[f'rows missing from {x}']} from {logs[x]}" for x in logs)
    return (
        f"- After {tally['kills']} kills of DQN and PPO, {tally['within a save']} of them during a "
        "save, every run finished, no checkpoint was lost, and no step was logged twice. Of "
        f"{tally['kills'] // KILLS_A_RUN * EPOCHS} epochs, the number missing was {missing}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kind", choices=["kills", "interrupts"])
    parser.add_argument("--count", type=int, default=200)
    options, rng, tally = parser.parse_args(), random.Random(0), collections.Counter()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    warnings.filterwarnings("error", ".*cannot write")
    end_a_run, number = kill_a_run if options.kind == "kills" else interrupt_an_agent, 0
    while tally[options.kind] < options.count:
        with tempfile.TemporaryDirectory() as folder:
            end_a_run(number := number + 1, Path(folder), rng, tally)
        print(f"{tally[options.kind]} of {options.count}", file=sys.stderr)
    print(summary(tally))


if __name__ == "__main__":
    main()

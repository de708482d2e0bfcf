"""Logs four runs at once to a PostgreSQL server that stops and starts in the middle.

    python benchmarks/database.py /usr/lib/postgresql/15/bin

It makes a server of its own, on loopback, with the programs in that folder. Run as root, it runs
them as the user `postgres`. It needs `pip install psycopg2-binary`.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import sqlalchemy

import keras_noisy as kn

RUNS, EPOCHS, ROWS_AN_EPOCH = 4, 100, 2


def main(programs: Path, folder: Path) -> None:
    user = "postgres" if os.geteuid() == 0 else None
    if user:
        shutil.chown(folder, user)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def server(program: str, *arguments: str) -> None:
        command = [programs / program, "-D", folder / "data", *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, user=user, cwd=folder)

    def start() -> None:
        server("pg_ctl", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {folder}", "start")

    def train(run: int) -> None:
        model = keras.Sequential([keras.Input((1,)), kn.layers.NoisyDense(1)])
        model.compile("sgd", "mse", jit_compile=False)
        pace = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: step(run, epoch))
        callbacks = [kn.callbacks.SigmaLogger(url, run=run), pace]
        together.wait()
        model.fit(np.ones((1, 1)), np.ones((1, 1)), epochs=EPOCHS, callbacks=callbacks, verbose=0)

    def step(run: int, epoch: int) -> None:
        epochs[run] = epoch
        time.sleep(0.1)

    url = f"postgresql+psycopg2://runs@127.0.0.1:{port}/postgres"
    epochs, together = [0] * RUNS, threading.Barrier(RUNS)
    server("initdb", "-U", "runs", "-A", "trust")
    start()
    try:
        recording = warnings.catch_warnings(record=True, action="always")
        with recording as caught, ThreadPoolExecutor(RUNS) as pool:
            runs = [pool.submit(train, run) for run in range(RUNS)]
            for epoch, mode in ((EPOCHS // 4, "fast"), (EPOCHS // 2, "immediate")):
                while min(epochs) < epoch and not any(run.done() for run in runs):
                    time.sleep(0.01)
                server("pg_ctl", "-m", mode, "stop")
                time.sleep(1)
                start()
            for run in runs:
                run.result()
        with sqlalchemy.create_engine(url).connect() as connection:
            rows = connection.execute(sqlalchemy.text("SELECT run, step FROM sigma")).all()
    finally:
        server("pg_ctl", "stop")
    expected = [(str(run), step) for run in range(RUNS) for step in range(EPOCHS + 1)]
    assert sorted(map(tuple, rows)) == sorted(expected * ROWS_AN_EPOCH)
    failed = [str(x.message) for x in caught if "cannot write" in str(x.message)]
    assert failed, "No write met the stopped server."
    print(
        f"- Of {RUNS} runs on a PostgreSQL server that restarts twice, all {len(rows)} rows "
        f"arrived once, after {len(failed)} failed writes."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(sys.argv[1]), Path(name))

"""Makes the pictures of TensorBoard in the README and in docs/reading-sigma.md.

    python docs/images/screenshots.py [FOLDER]

It trains three agents on a maze whose sigma is learned, frozen low or frozen high. It needs
`chromium` on the PATH and the package `playwright`. FOLDER keeps the logs, and a screenshot of each
run's first screen with TensorBoard's default settings. A run whose logs are there is not trained
again.
"""

import functools
import io
import shutil
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from PIL import Image
from playwright.sync_api import Browser, Page, sync_playwright
from tensorboard import program

import keras_noisy as kn

IMAGES = Path(__file__).parent
ENV = functools.partial(gym.make, "FrozenLake-v1", is_slippery=False)
SEED = 100
STEPS = 16_000
# Each run's sigma, as a multiple of the default start.
RUNS = {"solved": 1, "collapsed": 0.001, "swamped": 40}
PRINTED = (
    "episode_return",
    "val_episode_return",
    "noise_disagreement",
    "action_gap",
    "noise_spread",
)
OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def train(factor: float, folder: Path, seed: int = SEED) -> None:
    agent = kn.agents.DQN(exploration=kn.exploration.LayerNoise(), seed=seed)
    agent.build_for(ENV)
    for layer in kn.layers.noisy_layers(agent.network).values():
        for _, sigma in layer.means_and_sigmas().values():
            sigma.assign(factor * sigma)
            sigma.trainable = factor == 1  # Left to train, it often finds its way back.
    agent.update_target()
    history = agent.fit(
        ENV,
        STEPS,
        validation_env=ENV,
        validation_episodes=1,
        steps_per_epoch=1000,
        callbacks=[kn.callbacks.NoisyTensorBoard(folder, write_graph=False)],
        verbose=0,
    )
    for key in PRINTED:
        print(folder.name, key, np.round(history.history[key], 3).tolist())


def open_board(browser: Browser, folder: Path, width: int, height: int) -> Page:
    board = program.TensorBoard()
    board.configure(logdir=str(folder), host="127.0.0.1", port=0, load_fast="false")
    url = board.launch()
    time.sleep(3)  # It reads the logs on another thread.
    page = browser.new_page(viewport={"width": width, "height": height})
    page.goto(url)
    wait_for_charts(page)
    return page


def wait_for_charts(page: Page) -> None:
    """A card fetches its values only once it is in view, and draws them some time later."""
    page.wait_for_selector("scalar-card line-chart")
    page.wait_for_timeout(5000)


def make_room(page: Page, width: int, height: int) -> None:
    """Turns the smoothing off, and closes the tables and the settings."""
    page.get_by_label("Enable step selection and data table").uncheck()
    page.locator(".scalars-smoothing input[type=number]").fill("0")
    page.wait_for_timeout(1000)
    page.get_by_label("Close side pane").click()
    page.mouse.move(0, 0)
    page.set_viewport_size({"width": width, "height": height})
    wait_for_charts(page)


def save_small(screenshot: bytes, path: Path) -> None:
    image = Image.open(io.BytesIO(screenshot)).convert("RGB")
    image.quantize(32, Image.Quantize.FASTOCTREE).save(path, optimize=True)


def cards_of(page: Page) -> bytes:
    """Returns a screenshot from the first group's title to the end of sigma's first row."""
    groups = page.locator("metrics-card-groups .card-group")
    top = groups.nth(0).bounding_box()
    last = groups.nth(1).locator("card-view").first.bounding_box()
    return page.screenshot(clip=top | {"height": last["y"] + last["height"] + 12 - top["y"]})


def main(folder: Path) -> None:
    for name, factor in RUNS.items():
        if not (folder / "logs" / name).exists():
            train(factor, folder / "logs" / name)
    with sync_playwright() as playwright:
        chromium = shutil.which("chromium")
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE_FLAGS)
        for name in RUNS:
            page = open_board(browser, folder / "logs" / name, width=1920, height=1080)
            page.screenshot(path=folder / f"{name}.png")
            make_room(page, width=2150, height=1400)
            save_small(cards_of(page), IMAGES / f"{name}.png")
            page.close()
        page = open_board(browser, folder / "logs", width=1720, height=1080)
        make_room(page, width=1720, height=930)
        save_small(page.screenshot(), IMAGES / "tensorboard.png")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1] if sys.argv[1:] else temporary))

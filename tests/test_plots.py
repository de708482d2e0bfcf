import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import keras_noisy as kn
from tests.helpers import Counter, network, quick

LOG = "epoch,episode_return,step\n0,nan,1000\n1,12.5,2000\n2,-0.25,3000\n"


def curves(figure):
    return {line.get_label(): line.get_xydata().tolist() for line in figure.axes[0].lines}


def test_a_history_and_both_logs_give_the_same_figures(tmp_path):
    sigma, log = tmp_path / "sigma.csv", tmp_path / "log.csv"
    watchers = [
        kn.callbacks.SigmaLogger(),
        kn.callbacks.SigmaLogger(sigma),
        keras.callbacks.CSVLogger(log),
    ]
    history = quick(kn.agents.DQN, network(1)).fit(
        Counter(), 30, steps_per_epoch=10, callbacks=watchers, verbose=0
    )
    drawn = curves(kn.plots.sigma(history))
    assert len(drawn) == 6 and drawn["hidden (target)"] == [[10, 0.5], [20, 0.5], [30, 0.5]]
    assert drawn == curves(kn.plots.sigma(sigma)) == curves(kn.plots.sigma(log))
    assert curves(kn.plots.returns(history)) == curves(kn.plots.returns(log))
    kn.plots.sigma(history).savefig(tmp_path / "sigma.png")
    assert (tmp_path / "sigma.png").stat().st_size > 5000


def test_returns_show_the_mean_and_the_range():
    runs = [
        {"step": [0, 10], "episode_return": [0, 10]},
        {"step": [0, 5], "episode_return": [2, 1]},
    ]
    figure = kn.plots.returns(runs, runs[:1], labels=["a", "b"])
    assert curves(figure) == {
        "a (2 runs)": [[0, 1], [5, 3], [10, 10]],
        "b (1 run)": [[0, 0], [10, 10]],
    }
    [band] = figure.axes[0].collections
    assert {(5, 1), (5, 5)} <= set(map(tuple, band.get_paths()[0].vertices))


@pytest.mark.parametrize(
    "content",
    [
        LOG.replace(",", ";").replace(".", ",").encode("utf-8-sig"),
        ("My run, seed 1\n\n" + LOG.replace("\n", "\r\n,,\r\n")).encode(),
        ("sep=\t\n" + LOG.replace(",", "\t")).encode("utf-16"),
        b'Episode_Return,Step\n"12,5","2.000"\n"-0,25","3.000"\n',
    ],
)
def test_a_spreadsheets_copy_reads_the_same(content, tmp_path):
    (tmp_path / "log.csv").write_bytes(content)
    assert_allclose(
        curves(kn.plots.returns(tmp_path / "log.csv"))["1 run"], [[2000, 12.5], [3000, -0.25]]
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LOG.replace(".", ","), "a comma separates both cells and decimals"),
        ("step;episode_return\n1;1,250\n", "may mark decimals or thousands"),
        ("step;episode_return\n1;1,5\n2;1.5\n", "both points and commas"),
        (LOG.replace("12.5", "12. Mai"), "line 3: '12. Mai'"),
        (LOG + LOG, "several runs"),
        ("a,b\n1,2\n", "no header line"),
    ],
)
def test_what_is_ambiguous_is_named(text, message, tmp_path):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        kn.plots.returns(tmp_path / "log.csv")


def test_a_history_without_sigma_names_the_callback():
    with pytest.raises(ValueError, match="SigmaLogger"):
        kn.plots.sigma({"step": np.arange(3)})

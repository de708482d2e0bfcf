import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import keras_noisy as kn
from keras_noisy.plots._curves import sigma_curves
from tests.agents.corridor import corridors, student
from tests.callbacks.stand_ins import small_dqn, small_log
from tests.helpers import Counter

LOG = "epoch,episode_return,step\n0,nan,1000\n1,12.5,2000\n2,-0.25,3000\n"


def curves(figure):
    points = {line.get_label(): line.get_xydata() for line in figure.axes[0].lines}
    return {label: xy[np.isfinite(xy[:, 1])].tolist() for label, xy in points.items()}


def test_a_history_and_both_logs_give_the_same_figures(tmp_path):
    sigma, log = tmp_path / "sigma.csv", tmp_path / "log.csv"
    watchers = [
        kn.callbacks.SigmaLogger(),
        kn.callbacks.SigmaLogger(sigma),
        keras.callbacks.CSVLogger(log),
    ]
    history = small_dqn(learning_starts=28).fit(
        Counter(), 30, steps_per_epoch=10, callbacks=watchers, verbose=0
    )
    drawn = curves(kn.plots.sigma(history))
    assert len(drawn) == 2 and drawn["only (target)"] == [[10, 0.5], [20, 0.5], [30, 0.5]]
    assert drawn == curves(kn.plots.sigma(log))
    from_start = curves(kn.plots.sigma(sigma))
    assert from_start["only (online)"][0] == [0, 0.5]
    assert drawn == {label: points[1:] for label, points in from_start.items()}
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
        "a (2 runs)": [[0, 1], [5, 3]],
        "fewer runs": [[0, 1], [5, 3], [10, 10]],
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["Müller", "é", "lr×2", "naïve €5", "ÉÈÀ", "“año”"])
def test_a_name_in_a_short_file_keeps_its_letters(name, encoding, tmp_path):
    text = f"{name}\nstep;network;layer;variable;mean_abs;run\n0;online;a;kernel;0,5;{name}\n"
    (tmp_path / "sigma.csv").write_bytes(text.encode(encoding))
    assert list(sigma_curves(tmp_path / "sigma.csv")) == [name]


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


def band(axes, step):
    vertices = np.concatenate([path.vertices for path in axes.collections[0].get_paths()])
    return sorted({y for x, y in vertices if x == step})


def run(value, steps=(0, 10), more=()):
    names = ["episode_return", "sigma/online/a", *more]
    logs = {"step": list(steps)} | dict.fromkeys(names, [value] * len(steps))
    return logs | {"sigma/target/a": [value] * (len(steps) - 1) + [0]}


@pytest.mark.parametrize("plot", [kn.plots.returns, kn.plots.sigma])
def test_both_plots_draw_either_statistic(plot):
    runs = [run(1), run(2), run(4), run(93, (0, 10, 20))]
    [axes] = plot(runs).axes
    assert axes.lines[0].get_ydata().tolist() == [25, 25, 93] and band(axes, 10) == [1, 93]
    [axes] = plot(runs, statistic="iqm").axes
    assert axes.lines[0].get_ydata().tolist() == [3, 3, 93]
    assert band(axes, 10) == list(kn.stats.compare({"": [1, 2, 4, 93]}).interval[""])
    assert band(axes, 20) == []  # One run has no interval.
    assert axes.get_legend().get_title().get_text() == "IQM and 95% interval"
    with pytest.raises(ValueError, match="`statistic` must be one of"):
        plot(runs, statistic="median")
    with pytest.raises(ValueError, match="one label for each"):
        plot(runs, labels=["a", "b"])
    with pytest.raises(ValueError, match="at least one run"):
        plot()


def test_groups_of_sigma_get_a_panel_for_each_layer():
    wide = run(5, more=["sigma/online/b"])
    first, second = kn.plots.sigma([run(1), run(3)], wide, labels=["x", "y"]).axes
    assert (first.get_title(), second.get_title()) == ("a", "b")
    drawn = [(x.get_color(), x.get_linestyle(), x.get_ydata()[0]) for x in first.lines]
    assert drawn == [("C0", "-", 2), ("C0", "--", 2), ("C1", "-", 5), ("C1", "--", 5)]
    assert [line.get_color() for line in second.lines] == ["C1"]
    legend = [text.get_text() for text in first.get_legend().texts]
    assert legend == ["x (2 runs)", "y (1 run)", "target network"]
    with pytest.raises(ValueError, match="some count epochs"):
        kn.plots.sigma(run(1), {"sigma/online/a": [1]})


def test_a_file_is_compared_by_name_and_a_list_pools_it(tmp_path):
    path, header = tmp_path / "sigma.csv", "step,network,layer,variable,mean_abs,run\n"
    cells = ["1,x", "3,x", "5,y", "7"]  # The last has lost its empty cell in a spreadsheet.
    rows = [f"{step},online,a,kernel,{cell}\n" for cell in cells for step in (0, 9)]
    path.write_text(header + "".join(rows))
    assert curves(kn.plots.sigma(path)) == {
        "x (2 runs)": [[0, 2], [9, 2]],
        "y (1 run)": [[0, 5], [9, 5]],
        "unnamed (1 run)": [[0, 7], [9, 7]],
    }
    assert curves(kn.plots.sigma([path])) == {"a (online)": [[0, 4], [9, 4]]}
    path.write_text(header + "".join(rows).replace("x", "").replace("y", ""))
    [line] = kn.plots.sigma(path).axes[0].lines
    assert_allclose(line.get_ydata(), [1, 1, np.nan, 3, 3, np.nan, 5, 5, np.nan, 7, 7])


def test_the_axis_of_returns_names_what_the_steps_count(tmp_path):
    def unit(*sources):
        return kn.plots.returns(*sources, key="loss").axes[0].get_xlabel()

    offline = small_dqn().fit_offline(
        small_log(), 1, callbacks=[keras.callbacks.CSVLogger(tmp_path / "log.csv")], verbose=0
    )
    imitated = student(batches_per_epoch=1).fit(corridors(), epochs=1, verbose=0)
    online = {"step": [10], "loss": [1]}
    assert unit(offline) == unit(tmp_path / "log.csv") == unit(imitated) == "updates"
    assert unit(online) == "environment steps"
    assert unit([offline], [online]) == "environment steps or updates"
    with pytest.raises(ValueError, match="cannot be averaged"):
        unit(offline, online)


def test_an_epoch_with_no_episode_gives_no_point(tmp_path):
    steps = [10, 20, 30, 40]
    sparse = {"step": steps, "episode_return": [np.nan, 2, np.nan, 6]}
    dense = {"step": steps, "episode_return": [0, 0, 0, 0]}
    assert curves(kn.plots.returns(sparse)) == {"1 run": [[20, 2], [40, 6]]}
    figure = kn.plots.returns(sparse, dense)
    assert curves(figure)["2 runs"] == [[20, 1], [30, 2], [40, 3]]
    assert [text.get_text() for text in figure.axes[0].get_legend().texts][-1] == "fewer runs"
    with pytest.raises(ValueError, match="no epoch measured one"):
        kn.plots.returns({"step": [10], "episode_return": [np.nan]})


def test_ids_keep_runs_apart_in_any_order_of_rows(tmp_path):
    rows = ["20,3,a", "0,1,b", "30,4,b", "0,1,a", "10,2,a"]
    text = "".join(f"online,x,kernel,{row},steps\n" for row in rows)
    path = tmp_path / "sigma.csv"
    path.write_text("network,layer,variable,step,mean_abs,run_id,unit\n" + text)
    [line] = kn.plots.sigma(path).axes[0].lines
    assert_allclose(line.get_xdata(), [0, 10, 20, np.nan, 0, 30])
    assert_allclose(line.get_ydata(), [1, 2, 3, np.nan, 1, 4])


def test_a_target_that_only_repeats_the_online_curve_is_left_out():
    [axes] = kn.plots.sigma(run(1) | {"sigma/target/a": [1, 1]}).axes
    assert [line.get_label() for line in axes.lines] == ["a (online)"]


def test_an_overview_joins_a_runs_logs_and_its_sigma(tmp_path):
    logs = {
        "step": [10, 20],
        "episode_return": [np.nan, 7],
        "val_episode_return": [np.nan, np.nan],
        "noise_disagreement": [0.5, 0.25],
        "action_gap": [1, 2],
        "noise_spread": [3, 0],
        "layer_disagreement/a": [0.25, 0.125],
    }
    rows = [",".join(map(str, row)) for row in (logs, *zip(*logs.values(), strict=True))]
    (tmp_path / "logs.csv").write_text("\n".join(rows))
    sigma = tmp_path / "sigma.csv"
    sigma.write_text("step,network,layer,variable,mean_abs\n0,online,a,kernel,4\n")
    for source in (logs, tmp_path / "logs.csv"):
        panels = kn.plots.sigma(source, sigma, overview=True).axes
        assert [{x.get_label(): x.get_ydata().tolist() for x in axes.lines} for axes in panels] == [
            {"episode_return": [7]},
            {"noise_disagreement": [0.5, 0.25]},
            {"action_gap": [1, 2], "noise_spread": [3, 0]},
            {"a": [0.25, 0.125]},
            {"a": [4]},
        ]
    with pytest.raises(ValueError, match="needs an agent's logs"):
        kn.plots.sigma(sigma, overview=True)
    with pytest.raises(ValueError, match="shows one run"):
        kn.plots.sigma(logs, logs, overview=True)

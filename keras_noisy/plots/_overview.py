"""One run's figure in the order of TensorBoard's first screen."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import keras

from keras_noisy.plots._curves import (
    Curve,
    SigmaCurves,
    Source,
    log_curves,
    sigma_curves,
    without_copied_targets,
)
from keras_noisy.plots._drawing import draw, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: A panel's curves for each label.
Lines = dict[str, list[Curve]]

# The title of each panel before sigma's, and the logs that it draws.
_PANELS = {
    "Is it learning?": ("episode_return", "val_episode_return"),
    "Does the noise change actions?": ("noise_disagreement", "action_disagreement"),
    "The gap between actions, and the noise's spread": ("action_gap", "noise_spread"),
}
_LAYER_LOGS = "layer_disagreement/"


def overview_figure(sources: Sequence[Source]) -> Figure:
    """Draws the panels for which the logs of one run, in any of `sources`, have values."""
    logs: dict[str, Curve] = {}
    sigma: SigmaCurves = {}
    unit = ""
    in_history: SigmaCurves = {}
    for source in sources:
        curves, its_unit, has_sigma = log_curves(source, _is_drawn)
        logs = _merged(logs, curves)
        unit = unit or its_unit
        if has_sigma and isinstance(source, keras.callbacks.History):
            in_history = _only_run(sigma_curves(source), in_history)
        elif has_sigma:
            sigma = _only_run(sigma_curves(source), sigma)
    sigma = sigma or in_history  # A file has step 0 too.
    if not logs:
        raise ValueError(
            "An overview needs an agent's logs. Pass the `History` of its `fit`, or a "
            "`CSVLogger`'s file, beside any file of a `SigmaLogger`."
        )

    panels: dict[str, Lines] = {
        title: {key: [logs[key]] for key in keys if key in logs} for title, keys in _PANELS.items()
    }
    panels["Disagreement from each layer alone"] = {
        key.removeprefix(_LAYER_LOGS): [curve]
        for key, curve in logs.items()
        if key.startswith(_LAYER_LOGS)
    }
    panels["Mean |sigma|"] = {
        series.layer if series.network == "online" else f"{series.layer} (target)": runs
        for series, runs in without_copied_targets(sigma).items()
    }
    return _drawn({title: lines for title, lines in panels.items() if lines}, unit)


def _is_drawn(key: str) -> bool:
    return key.startswith(_LAYER_LOGS) or any(key in keys for keys in _PANELS.values())


def _merged(known: dict[str, Curve], new: dict[str, Curve]) -> dict[str, Curve]:
    if known.keys() & new.keys():
        raise _several_runs()
    return known | new


def _only_run(by_name: dict[str, SigmaCurves], known: SigmaCurves) -> SigmaCurves:
    curves, *others = by_name.values()
    if known or others or any(len(runs) > 1 for runs in curves.values()):
        raise _several_runs()
    return curves


def _several_runs() -> ValueError:
    return ValueError(
        "An overview shows one run, and these logs hold several. Pass one `History`, with at most "
        "one source of sigma. To compare runs, leave `overview` out, or use `kn.plots.returns` "
        "with `key='noise_disagreement'`."
    )


def _drawn(panels: dict[str, Lines], unit: str) -> Figure:
    figure = new_figure([unit] * len(panels), "", columns=1)
    for axes, (title, lines) in zip(figure.axes, panels.items(), strict=True):
        drawn = [
            draw(axes, runs, statistic=None, color=f"C{index}", label=label)
            for index, (label, runs) in enumerate(lines.items())
        ]
        axes.set_title(title, fontsize="medium")
        if "action_gap" in lines and max(lines["action_gap"][0][1]) > 0:
            axes.set_yscale("log", nonpositive="mask")  # What matters is their ratio.
        elif "episode_return" not in lines and "val_episode_return" not in lines:
            axes.update_datalim([(0, 0)], updatex=False)
            axes.set_ylim(bottom=0)
        legend = axes.legend(
            drawn, list(lines), loc="upper left", bbox_to_anchor=(1, 1), frameon=False
        )
        for text in legend.get_texts():
            text.set_parse_math(False)  # A `$` in a layer's name is plain text.
    return figure

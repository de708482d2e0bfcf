"""Writes one run's TensorBoard events, with steps that only rise."""

import itertools
import re
import time
from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.custom_scalar import summary as custom_scalar
from tensorboard.plugins.text import summary_v2 as text
from tensorboard.summary.writer.record_writer import RecordWriter


class EventFile:
    """A new event file in the folder of the run that is at `step`.

    That folder is `log_dir`. If it holds a run that got further, and this one does not resume
    it, the folder is `log_dir/run_2`, and so on. Events are built as protocol buffers, so no
    TensorFlow op is made or run, and each is flushed at once.

    Attributes:
        last_step: The last step that the folder holds, or -1.
    """

    def __init__(self, log_dir: Path, step: int, resumed: bool) -> None:
        later = (log_dir / f"run_{number}" for number in itertools.count(2))
        runs = [log_dir, *itertools.takewhile(Path.is_dir, later)]
        folder, self.last_step = runs[-1], _last_step(runs[-1])
        if self.last_step > step and not resumed:
            folder, self.last_step = log_dir / f"run_{len(runs) + 1}", -1
        folder.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads a folder's files in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        path = folder / f"events.out.tfevents.{seconds}.~{nanoseconds:09d}"
        self._writer = RecordWriter(path.open("xb"))
        self._write(Event(file_version="brain.Event:2"))

    def write(
        self, step: int, scalars: dict[str, float], histograms: dict[str, np.ndarray]
    ) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        values += [Summary.Value(tag=tag, histo=_histogram(x)) for tag, x in histograms.items()]
        self._write(Event(step=step, summary=Summary(value=values)))
        self.last_step = step

    def write_graph(self, graph_def: bytes) -> None:
        self._write(Event(graph_def=graph_def))

    def write_settings(self, step: int, settings: str) -> None:
        indented = "".join(f"    {line}\n" for line in settings.splitlines())  # Not Markdown.
        self._write_summary(step, text.text_pb("settings", indented))

    def write_overlays(self, charts: dict[str, list[str]]) -> None:
        """Lays out the Custom Scalars tab: for each title, one chart with all its tags."""
        category = layout_pb2.Category(title="noise")
        for title, tags in charts.items():
            patterns = [f"^{re.escape(tag)}$" for tag in tags]
            category.chart.add(title=title).multiline.tag.extend(patterns)
        self._write_summary(0, custom_scalar.pb(layout_pb2.Layout(category=[category])))

    def close(self) -> None:
        self._writer.close()

    def _write_summary(self, step: int, summary: Summary) -> None:
        self._write(Event(step=step, summary=Summary.FromString(summary.SerializeToString())))

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        self._writer.write(event.SerializeToString())
        self._writer.flush()


def _last_step(folder: Path) -> int:
    for path in sorted(folder.glob("events.out.tfevents.*"), reverse=True):
        events = map(Event.FromString, RawEventFileLoader(str(path)).Load())
        steps = [e.step for e in events if any(v.HasField("simple_value") for v in e.summary.value)]
        if steps:
            return max(steps)
    return -1


def _histogram(values: np.ndarray) -> HistogramProto:
    counts, edges = np.histogram(values, 30)
    return HistogramProto(
        min=values.min(),
        max=values.max(),
        num=values.size,
        sum=values.sum(),
        sum_squares=np.square(values).sum(),
        bucket_limit=edges[1:].tolist(),
        bucket=counts.tolist(),
    )

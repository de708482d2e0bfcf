"""Appends the rows of one `fit` to the right curve of a table."""

from keras_noisy.callbacks._runs import CurveEnd, Fit, new_id
from keras_noisy.callbacks._sigma_rows import Row, Table, sigma_fingerprint


class SigmaCurve:
    """Keeps rows until the table has them, and never writes a step of a curve twice.

    Args:
        start: The rows of the step at which the `fit` starts. A model that is not built has none.

    Attributes:
        waiting: The rows that are not known to be in the table.
    """

    def __init__(self, table: Table, fit: Fit, step: int, start: list[Row]) -> None:
        self._table = table
        self._fit = fit
        self._start_step = step
        self._start_fingerprint = sigma_fingerprint(start)
        self.waiting: list[Row] = []
        self._run_id: str | None = None
        # Where another `fit` left the curve, until this one has appended to it.
        self._inherited: CurveEnd | None = None
        self._latest: list[Row] = []
        self.add(step, start)

    def add(self, step: int, rows: list[Row]) -> None:
        """Keeps the rows of a step, unless that step is waiting already."""
        if not (self.waiting and self.waiting[-1]["step"] == step):
            self.waiting += [{"step": step} | row for row in rows]

    def labelled(self, rows: list[Row]) -> list[Row]:
        """Returns the rows with the columns that say whose they are."""
        run_id = self._run_id or self._fit.new_run_id()
        labels = {"run_id": run_id, "fit_id": self._fit.fit_id, "unit": self._fit.unit}
        return [row | labels for row in rows]

    def flush(self) -> None:
        """Writes the waiting rows. It may be called again after a failure."""
        if not self.waiting:
            return
        taken_over = self._inherited.run_id if self._inherited else None
        with self._table.transaction(taken_over):
            end = self._find_end()
            # A resumed `fit` repeats steps, and a write that failed may only have lost its reply.
            rows = [row for row in self.waiting if end is None or row["step"] > end.step]
            if rows:
                self._table.append(self.labelled(rows))
        if rows:
            self._inherited = None
        last_step = self.waiting[-1]["step"]
        self._latest = [row for row in self.waiting if row["step"] == last_step]
        self.waiting = []

    def _find_end(self) -> CurveEnd | None:
        """Decides which curve gets the rows, and returns its end unless it is new."""
        ends = self._table.ends(self._run_id)
        if self._run_id is None:
            found = self._fit.curve_to_extend(ends, self._start_step, self._start_fingerprint)
            self._run_id = found or self._fit.new_run_id()
            self._inherited = ends[found] if found else None
        end = ends.get(self._run_id)
        if end is None or end.fit_id == self._fit.fit_id or end == self._inherited:
            return end
        # A fork of the same checkpoint went on first. This one branches off at its latest step.
        self._run_id = self._fit.new_run_id(suffix=new_id())
        self._inherited = None
        self.waiting = self._latest + self.waiting
        self._latest = []
        return None

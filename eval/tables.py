"""The CSV files in eval/results, which hold the latest measurements made on real GPUs."""

import csv
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from corechecker.formats import read_bytes
from eval.errors import UsageError, explained
from eval.files import claimed, replace_file

MOST_BYTES = 8 << 20
FOLDER = Path(__file__).with_name("results")


@dataclass(frozen=True)
class Table:
    name: str
    columns: tuple[str, ...]
    key: tuple[str, ...]

    def merge(self, rows: Iterable[Sequence[object]], out: Path) -> None:
        """Puts ``rows`` in place of those with their keys, and copies the table to ``out``."""
        new = [dict(zip(self.columns, map(str, row), strict=True)) for row in rows]
        with claimed(FOLDER, wait=True):
            merged = {tuple(row[c] for c in self.key): row for row in (*self.rows(), *new)}
            text = io.StringIO()
            writer = csv.DictWriter(text, self.columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows(merged.values())
            replace_file(out / self.name, text.getvalue())
            replace_file(FOLDER / self.name, text.getvalue())

    def rows(self) -> list[dict[str, str]]:
        if not (path := FOLDER / self.name).exists():
            return []
        with explained(f"{path} cannot be read", "Restore it from git."):
            text = read_bytes(path, MOST_BYTES).decode("utf-8-sig", "replace")
            reader = csv.reader(io.StringIO(text, newline=""))
            rows = [(reader.line_num, row) for row in reader if any(row)]
        for index, (line, row) in enumerate(rows):
            if len(row) != len(self.columns) or (index == 0 and tuple(row) != self.columns):
                raise UsageError(
                    f"{path}, line {line}: the columns must be {','.join(self.columns)}. The file "
                    "was left as it is: mend it, or restore it from git."
                )
        return [dict(zip(self.columns, row, strict=True)) for _, row in rows[1:]]


OVERHEAD = Table(
    "overhead.csv", ("gpu", "commit", "model", "mode", "overhead"), key=("gpu", "model", "mode")
)

_COUNTS = ("trials", "changed", "detected", "right_sm", "healthy_sm_named", "tiles_repaired")
_CAMPAIGN = ("model", "weights", "plan", "experiment", "fault")
DETECTION = Table("detection.csv", ("gpu", "commit", *_CAMPAIGN, *_COUNTS), key=("gpu", *_CAMPAIGN))

"""A table of results, and its CSV and LaTeX files."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass

from eval.latex import Shown, tabulars
from eval.summary import Mean, Rate

Cell = str | int | float | Rate | Mean | None

_FORMULA = ("=", "+", "-", "@", "\t", "\r")
_PARTS = {Rate: ("count", "of", "low", "high"), Mean: ("value", "margin", "of")}


@dataclass(frozen=True)
class Sheet:
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    decimals: int = 1
    """Of a mean or a float."""

    def show(self, cell: Cell) -> Shown:
        match cell:
            case None | Rate(of=0):
                return Shown("\N{EN DASH}")
            case Rate():
                low, high = cell.percents
                return Shown(f"{cell.count:,}/{cell.of:,}", f"{low:g}\N{EN DASH}{high:g}%")
            case Mean():
                margin = "" if cell.margin is None else f"± {cell.margin:,.{self.decimals}f}"
                return Shown(f"{cell.value:,.{self.decimals}f}", margin)
            case float():
                return Shown(f"{cell:,.{self.decimals}f}")
        return Shown(cell if isinstance(cell, str) else f"{cell:,}")

    @property
    def text_columns(self) -> list[bool]:
        columns = zip(*self.rows, strict=True)
        return [all(isinstance(cell, str | None) for cell in cells) for cells in columns]

    def csv(self, obtained: str) -> str:
        """A rate or a mean takes a column for each of its numbers."""
        columns: list[list[object]] = []
        for title, *cells in zip(self.columns, *self.rows, strict=True):
            parts = next((_PARTS[type(c)] for c in cells if type(c) in _PARTS), ())
            columns += [[f"{title}: {p}", *(getattr(c, p, None) for c in cells)] for p in parts]
            columns += [] if parts else [[title, *cells]]
        columns.append(["Obtained", *[obtained] * len(self.rows)])
        text = io.StringIO()
        csv.writer(text).writerows(map(_inert, row) for row in zip(*columns, strict=True))
        return text.getvalue()

    def tex(self, obtained: str) -> list[str]:
        """A ``tabular`` for each page that it needs."""
        rows = [list(map(self.show, row)) for row in (self.columns, *self.rows)]
        return tabulars(rows, self.text_columns, obtained)


def _inert(value: object) -> object:
    """Keeps a spreadsheet from taking text for a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA) else value

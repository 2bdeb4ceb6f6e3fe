"""A table as LaTeX for the booktabs package, to fit the text block of a two-column paper.

Lengths are in points. They are estimated from the characters, on the safe side.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

TEXT_WIDTH, TEXT_HEIGHT = 486, 560
"""The narrowest usual text block, 6.75 inches; and a page of it, less room for a caption."""

TYPE, SMALL_TYPE, LINE, PADDING = 8, 7, 9.5, 3

_ESCAPES = str.maketrans(
    {sign: f"\\{sign}" for sign in "#$%&_{}"}
    | {sign: f"{{{sign}}}" for sign in "[]*"}  # or they would belong to the line break before them
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "\N{EN DASH}": r"\mbox{--}",
    }
)
_WORD = re.compile(r"[^ \n\r\t]{1,24}")
"""A longer one, such as a path, may be broken."""


class Shown(NamedTuple):
    text: str
    interval: str = ""


def tabulars(rows: Sequence[Sequence[Shown]], is_text: Sequence[bool], note: str) -> list[str]:
    """One for each page. All have the first row, the first column and the ``note``."""
    columns = list(zip(*rows, strict=True))
    least = [max(max((1.0, *_words(c), _interval(c))) for c in cells) for cells in columns]
    lengths = [[sum(_words(cell)) for cell in cells] for cells in columns]
    most = [max(title / 2, *cells) for title, *cells in lengths]  # a title may take two lines
    pages = []
    for chosen in _side_by_side(least):
        widths = _shared_out([least[i] for i in chosen], [most[i] for i in chosen])
        head, *body = ([row[i] for i in chosen] for row in rows)
        room = TEXT_HEIGHT - _height(head, widths) - _height([Shown(note)], [sum(widths)])
        for part in _one_above_another(body, widths, room):
            pages.append(_tabular([head, *part], widths, [is_text[i] for i in chosen], note))
    return pages


def _words(cell: Shown) -> list[float]:
    return [_width(word, TYPE) for word in _WORD.findall(cell.text)]


def _interval(cell: Shown) -> float:
    """It has a line of its own."""
    return _width(cell.interval, SMALL_TYPE)


def _width(word: str, size: int) -> float:
    """With the space after it."""
    ems = (0.33 if c in "ijlt.,:;'() " else 0.55 if _is_middling(c) else 0.9 for c in word)
    return size * (sum(ems) + 0.4)


def _is_middling(character: str) -> bool:
    return character in "/-\N{EN DASH}0123456789abcdefghknopqrsuvxyz"


def _side_by_side(least: Sequence[float]) -> Iterator[list[int]]:
    chosen = [0]
    for column in range(1, len(least)):
        if sum(least[i] + 2 * PADDING for i in (*chosen, column)) > TEXT_WIDTH:
            yield chosen
            chosen = [0]
        chosen.append(column)
    yield chosen


def _shared_out(least: Sequence[float], most: Sequence[float]) -> list[float]:
    """The room that is left goes first to the columns that need little to stay on one line."""
    widths, spare = list(least), TEXT_WIDTH - sum(least) - 2 * PADDING * len(least)
    order = sorted(range(len(least)), key=lambda i: most[i] - least[i])
    for place, i in enumerate(order):
        more = min(max(most[i] - least[i], 0), spare / (len(order) - place))
        widths[i], spare = widths[i] + more, spare - more
    return widths


def _height(row: Sequence[Shown], widths: Sequence[float]) -> float:
    def lines(cell: Shown, width: float) -> int:
        count, used = 1 + bool(cell.interval), 0.0
        for word in _words(cell):
            count, used = (count + 1, word) if used + word > width + 0.1 else (count, used + word)
        return count

    return LINE * max(map(lines, row, widths)) + 1


def _one_above_another(
    rows: Sequence[list[Shown]], widths: Sequence[float], room: float
) -> Iterator[list[list[Shown]]]:
    part: list[list[Shown]] = []
    used = 0.0
    for row in rows:
        if (used := used + _height(row, widths)) > room and part:
            yield part
            part, used = [], _height(row, widths)
        part.append(row)
    yield part


def _tabular(
    rows: Sequence[Sequence[Shown]], widths: Sequence[float], is_text: Sequence[bool], note: str
) -> str:
    def cell(shown: Shown, left: bool) -> str:
        text = _WORD.sub(lambda word: word[0].translate(_ESCAPES) + r"\allowbreak{}", shown.text)
        text = " ".join(re.sub(r"\\allowbreak\{\}(?!\S)", "", text).split())
        if shown.interval:
            small = shown.interval.translate(_ESCAPES)
            text += rf" \par\mbox{{\fontsize{{{SMALL_TYPE}}}{{{LINE}}}\selectfont {small}}}"
        return (r"\raggedright " if left else r"\raggedleft ") + text

    head, *body = (" & ".join(map(cell, row, is_text)) + r" \tabularnewline" for row in rows)
    across = sum(widths) + 2 * PADDING * (len(widths) - 1)
    lines = [
        rf"{{\fontsize{{{TYPE}}}{{{LINE}}}\selectfont\setlength{{\tabcolsep}}{{{PADDING}pt}}%",
        r"\begin{tabular}{" + "".join(f"p{{{width:.1f}pt}}" for width in widths) + "}",
        *(r"\toprule", head, r"\midrule", *body, r"\bottomrule\addlinespace[3pt]"),
        rf"\multicolumn{{{len(widths)}}}{{p{{{across:.1f}pt}}}}{{{cell(Shown(note), True)}}}",
        "\\end{tabular}}\n",
    ]
    return "\n".join(lines)

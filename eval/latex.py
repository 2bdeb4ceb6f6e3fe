"""A table as LaTeX for the booktabs package, to fit the text block of a two-column paper.

Lengths are in points. They are estimated from the characters, on the safe side.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

TEXT_WIDTH, TEXT_HEIGHT = 486, 560
"""The narrowest usual text block, 6.75 inches; and a page of it, less room for a caption."""

TYPE, SMALL_TYPE, LINE, PADDING = 8, 7, 9.5, 3

_NARROW, _MIDDLING = "ijlt.,:;'() ", "/-\N{EN DASH}0123456789abcdefghknopqrsuvxyz"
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
    pages, padded = [], [width + 2 * PADDING for width in least]
    for others in _packed(padded[1:], TEXT_WIDTH - padded[0]):
        chosen = [0, *(i + 1 for i in others)]
        widths = _shared_out([least[i] for i in chosen], [most[i] for i in chosen])
        head, *body = ([row[i] for i in chosen] for row in rows)
        room = TEXT_HEIGHT - _height(head, widths) - _height([Shown(note)], [sum(widths)])
        for part in _packed((_height(row, widths) for row in body), room):
            page = [head, *(body[i] for i in part)]
            pages.append(_tabular(page, widths, [is_text[i] for i in chosen], note))
    return pages


def _packed(sizes: Iterable[float], room: float) -> list[list[int]]:
    """The indices in runs that fit: words in lines, and columns or rows in pages."""
    runs: list[list[int]] = [[]]
    used = 0.0
    for index, size in enumerate(sizes):
        if (used := used + size) > room and runs[-1]:
            runs.append([])
            used = size
        runs[-1].append(index)
    return runs


def _words(cell: Shown) -> list[float]:
    return [_width(word, TYPE) for word in _WORD.findall(cell.text)]


def _interval(cell: Shown) -> float:
    """It has a line of its own."""
    return _width(cell.interval, SMALL_TYPE)


def _width(word: str, size: int) -> float:
    """With the space after it."""
    ems = (0.33 if c in _NARROW else 0.55 if c in _MIDDLING else 0.9 for c in word)
    return size * (sum(ems) + 0.4)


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
        return len(_packed(_words(cell), width + 0.1)) + bool(cell.interval)

    return LINE * max(map(lines, row, widths)) + 1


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

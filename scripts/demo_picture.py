"""Runs ``corechecker demo``, and draws what it printed: python -m scripts.demo_picture.

Arguments go to the demo. The picture, docs/demo.svg, refers to no font file and no address.
"""

import io
import os
import shlex
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.text import Text

PICTURE = Path(__file__).parent.parent / "docs" / "demo.svg"
COLUMNS = 80

# rich's own template loads a font from a CDN.
TEMPLATE = """\
<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="760" role="img">
<style>
.{unique_id}-matrix {{ font: {char_height}px "DejaVu Sans Mono", Menlo, Consolas, monospace }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})">
{backgrounds}
<g class="{unique_id}-matrix">{matrix}</g>
</g>
</svg>
"""


def draw(command: str, output: str) -> str:
    console = Console(file=io.StringIO(), record=True, width=COLUMNS)
    console.print(Text(f"$ {command}", style="bold"))
    console.print(Text.from_ansi(output.rstrip()))
    return console.export_svg(title="", code_format=TEMPLATE, unique_id="demo")


def main() -> None:
    command = ["corechecker", "demo", *sys.argv[1:]]
    demo = subprocess.run(
        [sys.executable, "-m", *command],
        env=os.environ | {"FORCE_COLOR": "1", "TERM": "xterm-256color", "COLUMNS": str(COLUMNS)},
        stdout=subprocess.PIPE,
        encoding="utf-8",
        check=True,
    )
    PICTURE.write_text(draw(shlex.join(command), demo.stdout), encoding="utf-8")


if __name__ == "__main__":
    main()

"""Draws docs/cpu.svg from the table of comparisons in docs/performance.md: `python benchmarks/plot.py`."""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| ([^|]+) \| ([^|]+) \| ([\d.]+) \| ([\d.]+) \| \**([\d.]+)\** \|$", re.MULTILINE)
LEFT, BAR, PITCH = 16, 470, 68


def main():
    rows = ROW.findall((DOCS / "performance.md").read_text())
    parts = [
        f'<text x="{LEFT}" y="26" font-size="15" font-weight="600">Seconds on two CPU cores. Shorter is better.</text>'
    ]
    for n, (what, other, ours, theirs, ratio) in enumerate(rows):
        top = 56 + n * PITCH
        parts.append(f'<text x="{LEFT}" y="{top}" font-weight="600">{escape(what)}: {ratio} times faster</text>')
        for y, name, seconds, colour in ((top + 8, "sfumato", ours, "#c2571a"), (top + 27, other, theirs, "#9aa0a6")):
            width = BAR * float(seconds) / max(float(ours), float(theirs))
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{width:.0f}" height="15" rx="2" fill="{colour}"/>')
            parts.append(f'<text x="{LEFT + width + 8:.0f}" y="{y + 12}">{seconds}, {escape(name)}</text>')
    size = f'width="700" height="{48 + len(rows) * PITCH}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#202124">'
    (DOCS / "cpu.svg").write_text("\n".join([head, f'<rect {size} rx="6" fill="#fff"/>', *parts, "</svg>\n"]))


if __name__ == "__main__":
    main()

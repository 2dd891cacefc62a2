"""Draws the README's chart from the first table of docs/performance.md. `make docs` runs it."""

import re
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
LEFT, BAR, ROW = 230, 330, 52
COLOURS = {"jaxllama": "#1f6feb", "tuned PyTorch": "#9aa4af"}


def chart() -> str:
    rows = re.findall(r"^\| (.+?) \| `[\w-]*tuned` \| ([\d,]+) \| ([\d,]+) \|", PAGE.read_text(), re.MULTILINE)
    longest = max(int(speed.replace(",", "")) for row in rows for speed in row[1:])
    parts = ['<text x="12" y="24" font-weight="bold">Training tokens per second on one H100</text>']
    for index, (work, *speeds) in enumerate(rows):
        top = 40 + ROW * index
        parts.append(f'<text x="12" y="{top + 25}">{work.replace("`", "")}</text>')
        for y, speed, (name, colour) in zip((top, top + 21), speeds, COLOURS.items(), strict=True):
            width = round(BAR * int(speed.replace(",", "")) / longest)
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{width}" height="19" fill="{colour}"/>')
            parts.append(f'<text x="{LEFT + width + 6}" y="{y + 14}">{speed} {name}</text>')
    size = f'width="720" height="{44 + ROW * len(rows)}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


if __name__ == "__main__":
    print(chart(), end="")

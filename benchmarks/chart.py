"""Draws the charts from the tables in docs/performance.md. `make docs` runs it."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
LEFT, BAR, ROW = 200, 360, 52
COLOURS = ("#1f6feb", "#9aa4af", "#d1242f", "#1a7f37", "#bf8700")
FIRST_DRAWN = 3  # earlier evaluations would dwarf the differences
STEPS_BETWEEN = 100


def svg(title: str, height: int, parts: list[str]) -> str:
    size = f'width="720" height="{height}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    heading = f'<text x="12" y="24" font-weight="bold">{title}</text>'
    return "\n".join([head, f'<rect {size} fill="white"/>', heading, *parts, "</svg>\n"])


def speed_chart(page: str) -> str:
    """Each pair of bars has its own scale, since the models differ in size."""
    pattern = r"^\| `(.+?)` \| (.+?) \| ([\d,]+) \|.*?`(?:tuned|lora-tuned|fp8)` \| ([\d,]+) \|"
    rows, parts = re.findall(pattern, page, re.MULTILINE), []
    for index, (work, batch, *speeds) in enumerate(rows):
        top, numbers = 40 + ROW * index, [int(speed.replace(",", "")) for speed in speeds]
        parts.append(f'<text x="12" y="{top + 25}">{work}, {batch}</text>')
        for y, speed, name, colour in zip(
            (top, top + 21), numbers, ("jaxllama", "tuned PyTorch"), COLOURS, strict=False
        ):
            width = round(BAR * speed / max(numbers))
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{width}" height="19" fill="{colour}"/>')
            parts.append(f'<text x="{LEFT + width + 6}" y="{y + 14}">{speed:,} {name}</text>')
    return svg("Training tokens per second on one H100", 44 + ROW * len(rows), parts)


def loss_chart(page: str) -> str:
    """The precisions on the left, and the optimizers' rates on the right."""
    rows = re.findall(r"^\| `([\w@.]+)` \| ((?:\d+\.\d{4} \| )+)", page, re.MULTILINE)
    curves = {name: [float(loss) for loss in losses.split("|")[FIRST_DRAWN - 1 : -1]] for name, losses in rows}
    low, high = min(map(min, curves.values())), max(map(max, curves.values()))

    def height(loss: float) -> int:
        return round(280 - 235 * (loss - low) / (high - low))

    parts = [f'<text x="12" y="{height(loss) + 4}">{loss:.2f}</text>' for loss in (low, (low + high) / 2, high)]
    for left, has_rate in ((55, False), (390, True)):
        for index, name in enumerate(name for name in curves if ("@" in name) == has_rate):
            colour, gap = COLOURS[index % len(COLOURS)], 300 // (len(curves[name]) - 1)
            points = " ".join(f"{left + gap * number},{height(loss)}" for number, loss in enumerate(curves[name]))
            parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
            parts.append(f'<text x="{left + 215}" y="{55 + 17 * index}" fill="{colour}">{name}</text>')
        for number in range(len(curves[name])):
            step = STEPS_BETWEEN * (FIRST_DRAWN + number)
            parts.append(f'<text x="{left + gap * number}" y="302" text-anchor="middle">{step}</text>')
    return svg("Validation loss of 125m, by step", 316, parts)


CHARTS = {"speed.svg": speed_chart, "loss.svg": loss_chart}

if __name__ == "__main__":
    for name, draw in CHARTS.items():
        (DOCS / name).write_text(draw((DOCS / "performance.md").read_text()))

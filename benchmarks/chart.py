"""Draws the charts from the tables in the docs. `make docs` runs it."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
LEFT, BAR, ROW = 215, 330, 52
COLOURS = ("#1f6feb", "#9aa4af", "#d1242f", "#1a7f37", "#bf8700", "#8250df", "#1b7c83")


def svg(title: str, height: int, parts: list[str]) -> str:
    size = f'width="720" height="{height}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    heading = f'<text x="12" y="24" font-weight="bold">{title}</text>'
    return "\n".join([head, f'<rect {size} fill="white"/>', heading, *parts, "</svg>\n"])


def speed_chart(page: str) -> str:
    """Each pair of bars has its own scale, since the models differ in size."""
    pattern = r"^\| `(.+?)` \| (.+?) \| ([\d,]+) \|.*?% \|.*?` \| ([\d,]+) \|"
    fastest: dict[str, list[str]] = {}
    for work, *figures in re.findall(pattern, page, re.MULTILINE):
        fastest.setdefault(work, figures)
    parts = []
    for index, (work, (batch, *speeds)) in enumerate(fastest.items()):
        top, numbers = 40 + ROW * index, [int(speed.replace(",", "")) for speed in speeds]
        parts.append(f'<text x="12" y="{top + 25}">{work}, {batch}</text>')
        for y, speed, name, colour in zip(
            (top, top + 21), numbers, ("jaxllama", "fastest peer raced"), COLOURS, strict=False
        ):
            width = round(BAR * speed / max(numbers))
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{width}" height="19" fill="{colour}"/>')
            parts.append(f'<text x="{LEFT + width + 6}" y="{y + 14}">{speed:,} {name}</text>')
    return svg("Training tokens per second on one H100", 44 + ROW * len(fastest), parts)


def line_chart(title: str, curves: dict[str, list[tuple[float, float]]], ticks: range) -> str:
    losses = [loss for points in curves.values() for _, loss in points]
    low, high = min(losses), max(losses)

    def across(x: float) -> int:
        return round(55 + 635 * (x - ticks[0]) / (ticks[-1] - ticks[0]))

    def height(loss: float) -> int:
        return round(280 - 235 * (loss - low) / (high - low))

    parts = [f'<text x="12" y="{height(loss) + 4}">{loss:.2f}</text>' for loss in (low, (low + high) / 2, high)]
    parts += [f'<text x="{across(x)}" y="302" text-anchor="middle">{x}</text>' for x in ticks]
    for index, (name, curve) in enumerate(curves.items()):
        points, colour = " ".join(f"{across(x)},{height(loss)}" for x, loss in curve), COLOURS[index]
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(f'<text x="590" y="{55 + 17 * index}" fill="{colour}">{name}</text>')
    return svg(title, 316, parts)


def loss_chart(page: str) -> str:
    rows = re.findall(r"^\| `([\w-]+)` \| ((?:\d+\.\d{4} \| ){10})", page, re.MULTILINE)
    steps = range(100, 1001, 100)
    curves = {name: [*zip(steps, map(float, losses.split("|")[:-1]), strict=True)][2:] for name, losses in rows}
    return line_chart("Validation loss of 125m, by step", curves, steps[2:])  # the first would dwarf the differences


def time_chart(page: str) -> str:
    curves = {}
    for name, losses, seconds in reversed(
        re.findall(r"^\| `([\w ]+)` \| ([\d., ]+) \| ([\d.]+) \|$", page, re.MULTILINE)
    ):
        values = [float(loss) for loss in losses.split(",")]
        curves[name] = [(float(seconds) * number / len(values), loss) for number, loss in enumerate(values, 1)]
    return line_chart("Held-out loss of 125m, by seconds of training on one H100", curves, range(0, 56, 5))


# Each with the page that has its table.
CHARTS = {
    "speed.svg": ("performance.md", speed_chart),
    "loss.svg": ("performance.md", loss_chart),
    "time_to_loss.svg": ("muon.md", time_chart),
}

if __name__ == "__main__":
    for name, (page, draw) in CHARTS.items():
        (DOCS / name).write_text(draw((DOCS / page).read_text()))

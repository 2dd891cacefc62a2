"""Draws the curves: for each figure, a panel against tokens and one against hours."""

import io
import logging
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import matplotlib
import matplotlib.style
import numpy as np
from matplotlib import font_manager, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from jaxllama.common.console import log
from jaxllama.comparison.curves import TRAINING, Curve, curves
from jaxllama.comparison.run import Run
from jaxllama.comparison.text import one_line, width, wrapped

_STYLE = {
    "text.parse_math": False,  # names may hold dollars
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,  # or each title is placed by measuring every label, which is slow
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "grid.color": "0.92",
    "lines.linewidth": 1.4,
    "lines.markersize": 3,
}
_FONT = "DejaVu Sans"  # comes with matplotlib
# In inches. A layout engine would take several times as long as the drawing.
_PANEL, _LEFT, _RIGHT, _ABOVE, _BELOW = (5.0, 2.6), 0.65, 0.25, 0.5, 0.5
_LEGEND_ROW, _LEGEND_CHARACTER, _LEGEND_HANDLE = 0.19, 0.085, 0.75
_LEGEND_COLUMNS = 48
_MOST_MARKERS, _MOST_BANDS = 40, 4
_FAULT: dict[str, Any] = {"marker": "x", "markersize": 6, "linestyle": "none"}


def picture(runs: list[Run], kind: str) -> bytes:
    logging.getLogger("matplotlib.font_manager").setLevel(logging.ERROR)  # it remarks on each font's weight
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # in an SVG, whose viewer brings the fonts
        figure(runs, keeps_text=kind == "svg").savefig(content := io.BytesIO(), format=kind, dpi=100)
    return content.getvalue()


def figure(runs: list[Run], keeps_text: bool) -> Figure:
    panels = curves(runs)
    drawn = dict.fromkeys([*runs, *(curve.run for own in panels.values() for curve in own)])
    styles = _styles(runs, [run for run in drawn if run not in runs])
    legible = _choose_fonts([*(run.label for run in drawn), *(name for _, name in panels)], keeps_text)
    entries = [(legible(run.label) + " (parent)" * (run not in runs), styles[run]) for run in drawn]
    if any(len(curve.faults) for own in panels.values() for curve in own):
        entries.append(("not finite", {"color": "black", **_FAULT}))

    pairs = max(1, round(math.sqrt(len(panels) / 3.5)))  # across the page
    rows, cell = math.ceil(len(panels) / pairs), (_LEFT + _PANEL[0] + _RIGHT, _ABOVE + _PANEL[1] + _BELOW)
    made = Figure(figsize=(2 * pairs * cell[0], rows * cell[1]))
    made.set_figheight(rows * cell[1] + _add_legend(made, entries))
    across, down = made.get_size_inches()
    spans = {axis: _span(panels.values(), axis) for axis in ("tokens", "hours")}
    for index, (key, own) in enumerate(panels.items()):
        for side, axis in enumerate(spans):
            left, bottom = (index % pairs * 2 + side) * cell[0] + _LEFT, (rows - 1 - index // pairs) * cell[1] + _BELOW
            axes = made.add_axes((left / across, bottom / down, _PANEL[0] / across, _PANEL[1] / down))
            title = {"train": "training loss", "eval": "{}: loss", "task": "{}: accuracy"}[key[0]]
            axes.set_title("\n".join(wrapped(title.format(legible(key[1])), 60)))
            _draw(axes, own, axis, styles, has_bands=key == TRAINING and len(runs) <= _MOST_BANDS)
            _scale_x(axes, axis, spans[axis])
            _scale_y(axes, own, is_loss=key[0] != "task")
    return made


def _styles(runs: list[Run], ancestors: list[Run]) -> dict[Run, dict[str, Any]]:
    """Grey is kept for the ancestors that were not asked for."""
    colors: list[Any] = [f"C{index}" for index in range(10) if index != 7]
    dashes = ["-", "--", ":", "-."]
    if (needed := math.ceil(len(runs) / len(dashes))) > len(colors):
        colors = list(matplotlib.colormaps["turbo"](np.linspace(0.03, 0.97, needed)))
    styles = {
        run: {"color": colors[index % len(colors)], "linestyle": dashes[index // len(colors)]}
        for index, run in enumerate(runs)
    }
    return styles | {
        run: {"color": "0.55", "linestyle": dashes[index % len(dashes)]} for index, run in enumerate(ancestors)
    }


def _choose_fonts(names: list[str], keeps_text: bool) -> Callable[[str], str]:
    """Adds the machine's fonts that the names need. Returns a function that spells out what none of them has."""
    missing, families = {*"".join(map(one_line, names))}, list[str]()
    others = sorted({font.name for font in font_manager.fontManager.ttflist if "Last Resort" not in font.name})
    for family in [_FONT, *others]:
        if not missing:
            break
        font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=[family])))
        if has := {character for character in missing if font.get_char_index(ord(character))}:
            missing, families = missing - has, [*families, family]
    matplotlib.rcParams["font.family"] = [*dict.fromkeys([_FONT, *families]), "sans-serif"]
    if keeps_text or not missing:
        return one_line
    log.warning(
        f"no font here has {''.join(sorted(missing))}, so the plot shows their codes; plot to an .svg file, or install "
        f"such a font and remove {matplotlib.get_cachedir()}"
    )
    return lambda name: one_line(name).translate({ord(c): ascii(c)[1:-1] for c in missing})


def _add_legend(made: Figure, entries: list[tuple[str, dict[str, Any]]]) -> float:
    """At the top. Returns its height."""
    labels = [wrapped(label, _LEGEND_COLUMNS) for label, _ in entries]
    widest = _LEGEND_HANDLE + _LEGEND_CHARACTER * max(width(part) for label in labels for part in label)
    columns = min(len(entries), max(1, int((made.get_figwidth() - 0.5) / widest)))
    handles = [Line2D([], [], **style) for _, style in entries]
    legend = made.legend(
        handles, ["run"] * len(handles), loc="upper center", ncols=columns, frameon=False, handlelength=3
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text("\n".join(label))  # afterwards, since a label that begins with _ may be taken as hidden
    tallest = max(column.sum() for column in np.array_split([len(label) for label in labels], columns))
    return 0.1 + _LEGEND_ROW * tallest


def _draw(axes: Axes, own: list[Curve], axis: str, styles: dict[Run, dict[str, Any]], has_bands: bool) -> None:
    for curve in own:
        points, style = curve.points, styles[curve.run]
        x, color = points[axis], style["color"]
        if len(x) <= _MOST_MARKERS:
            style = style | {"marker": "o", "markevery": slice(int(curve.is_joined), None)}
        axes.plot(x, points["value"], **style, gid=one_line(curve.run.label))
        if has_bands:
            axes.fill_between(x, points["value"], points["highest"], color=color, alpha=0.2, linewidth=0.7)
        if len(faults := curve.faults[axis]):
            top = axes.get_xaxis_transform()
            axes.plot(faults, np.ones(len(faults)), color=color, **_FAULT, transform=top, clip_on=False)
    if not any(np.isfinite(curve.points[axis]).any() for curve in own):
        axes.text(
            0.5,
            0.5,
            f"the {axis} are not known" if own else "no lines yet",
            transform=axes.transAxes,
            ha="center",
            color="0.4",
        )


def _span(panels: Iterable[list[Curve]], axis: str) -> tuple[float, float]:
    """The same for all panels, so that they can be read one under the other."""
    values = np.concatenate([[], *(curve.points[axis] for own in panels for curve in own)])
    if not len(values := values[np.isfinite(values)]):
        return 0, 1
    margin = 0.03 * (np.ptp(values) or values.max() or 1)
    return values.min() - margin, values.max() + margin


def _count(value: float, _: Any) -> str:
    scale, suffix = next(x for x in [(1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"), (1, "")] if x[0] <= max(1, value))
    return f"{value / scale:g}{suffix}"


def _scale_x(axes: Axes, axis: str, span: tuple[float, float]) -> None:
    axes.set_xlim(span)
    axes.set_xlabel(axis)
    axes.xaxis.set_label_coords(0.5, -0.11)
    axes.yaxis.set_label_coords(-0.1, 0.5)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(_count if axis == "tokens" else "{x:g}")


def _scale_y(axes: Axes, own: list[Curve], is_loss: bool) -> None:
    """The first losses, and those of a run that diverges, would flatten all the rest, so they leave by the top."""
    axes.yaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
    if not is_loss:
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        return
    finite = [_finite(curve.points) for curve in own]
    if not (finite := [points for points in finite if len(points)]):
        return
    low = min(points["value"].min() for points in finite)
    settled = [points["value"][max(len(points) // 20, len(points) > 4) :] for points in finite]
    high = max(min(values[-1] for values in settled), *(max(values[0], np.median(values)) for values in settled))
    high = max(values[values <= 1.25 * high].max(initial=high) for values in settled)  # a small rise is no divergence
    if 0 < 10 * low < high:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(ticker.NullFormatter())
    elif high > low:
        highest = max(map(_highest, finite))
        top = min(highest, high + 0.5 * (high - low))
        axes.set_ylim(low - 0.05 * (top - low), top + 0.05 * (top - low))


def _finite(points: np.ndarray) -> np.ndarray:
    is_finite = np.isfinite(points["value"])
    return points[is_finite]


def _highest(points: np.ndarray) -> float:
    return np.fmax(points["value"], points["highest"]).max()

"""A sheet's charts as SVG. Their colours are the page's."""

import html
import math
from collections.abc import Iterator, Sequence

from fxcost.render.sheets import Bars, Lines
from fxcost.render.text import printable

_WIDTH, _HEIGHT = 640, 320
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 28, 24, 46  # the margins around lines
_BAR, _ROW, _LABELS, _VALUES = 12, 36, 230, 64
_LONGEST_LABEL, _LABEL_GAP = 32, 44
_BEFORE_AND_AFTER = ("var(--c4)", "var(--c0)")
_SERIES = tuple(f"var(--c{number})" for number in (0, 5, 2, 1, 6, 7, 3, 4))


def plot(chart: Bars | Lines) -> str:
    """The picture and its legend."""
    if isinstance(chart, Bars):
        shapes, height = _bars(chart), _ROW * len(chart.rows)
        legend = list(zip(chart.series, _BEFORE_AND_AFTER, strict=True))
    else:
        shapes, height = _lines(chart), _HEIGHT
        legend = [(name, _SERIES[at % len(_SERIES)]) for at, (name, _) in enumerate(chart.series) if name]
    keys = "".join(f'<span><i style="background:{colour}"></i>{text(name)}</span>' for name, colour in legend)
    opening = f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{text(chart.title)}">'
    return f'{opening}{"".join(shapes)}</svg><div class="legend">{keys}</div>'


def text(words: str) -> str:
    return html.escape(printable(words))


def _label(x: float, y: float, words: str, anchor: str = "start", style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" class="{style}">{text(words)}</text>'


def _bars(chart: Bars) -> Iterator[str]:
    scale = (_WIDTH - _LABELS - _VALUES) / (max(max(values) for _, values in chart.rows) or 1)
    for at, (name, values) in enumerate(chart.rows):
        short = _shortened(name)
        yield f"<g><title>{text(name)}</title>{_label(_LABELS - 8, at * _ROW + _BAR + 6, short, 'end', 'name')}</g>"
        for bar, (value, colour) in enumerate(zip(values, _BEFORE_AND_AFTER, strict=True)):
            y, width = at * _ROW + bar * (_BAR + 2), value * scale
            yield f'<rect x="{_LABELS}" y="{y}" width="{width:.1f}" height="{_BAR}" rx="2" fill="{colour}"/>'
            yield _label(_LABELS + width + 5, y + _BAR - 2, chart.format(value))


def _shortened(name: str) -> str:
    """Both ends stay, since `encoder.….q` and `decoder.….k` differ there."""
    start = _LONGEST_LABEL // 4
    return name if len(name) <= _LONGEST_LABEL else f"{name[:start]}…{name[start + 1 - _LONGEST_LABEL :]}"


def _lines(chart: Lines) -> Iterator[str]:
    sizes = sorted({size for _, points in chart.series for size, _ in points})
    highest = max(value for _, points in chart.series for _, value in points)
    limit = chart.limit if chart.limit and chart.limit <= 3 * highest else None  # a far one would flatten the lines
    marks = _marks(max(highest, limit or 0) / chart.unit)
    right, bottom = _WIDTH - _RIGHT, _HEIGHT - _BOTTOM

    def x(size: float) -> float:
        return _LEFT + (right - _LEFT) * size / sizes[-1]

    def y(value: float) -> float:
        return bottom - (bottom - _TOP) * value / chart.unit / marks[-1]

    def level(value: float, style: str) -> str:
        return f'<path d="M{_LEFT} {y(value):.1f}H{right}" class="{style}"/>'

    for mark in marks:
        yield level(mark * chart.unit, "grid") + _label(
            _LEFT - 8, y(mark * chart.unit) + 4, chart.format(mark * chart.unit), "end"
        )
    labelled = _spaced(sizes, _LABEL_GAP * sizes[-1] / (right - _LEFT))
    yield from (_label(x(size), bottom + 18, f"{size:,}", "middle") for size in labelled)
    yield _label((_LEFT + right) / 2, _HEIGHT - 6, chart.x_name, "middle")
    if limit:
        yield level(limit, "limit") + _label(_LEFT + 6, y(limit) + 14, f"limit, {chart.format(limit)}")
    for at, (_, points) in enumerate(chart.series):
        colour, path = _SERIES[at % len(_SERIES)], " ".join(f"{x(size):.1f},{y(value):.1f}" for size, value in points)
        yield f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>'
        for size, value in points:
            title = f"<title>{size:,}: {chart.format(value)}</title>"
            yield f'<circle cx="{x(size):.1f}" cy="{y(value):.1f}" r="4" fill="{colour}">{title}</circle>'


def _marks(highest: float) -> list[float]:
    """Round values from zero to at least `highest`, at most six apart."""
    power = 10 ** math.floor(math.log10(highest / 6)) if highest else 1
    step = next(step * power for step in (1, 2, 5, 10) if 6 * step * power >= highest)
    return [at * step for at in range(max(math.ceil(highest / step), 1) + 1)]


def _spaced(sizes: Sequence[int], gap: float) -> list[int]:
    """Those whose labels have room, from the largest down."""
    kept: list[int] = []
    for size in reversed(sizes):
        if not kept or kept[-1] - size >= gap:
            kept.append(size)
    return kept

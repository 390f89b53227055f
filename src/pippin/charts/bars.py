"""The four bar charts, as plain geometry. Heights are shares of a chart's own."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rich.filesize import decimal

from pippin.charts.layers import LARGE_ERROR, Layer

# Past this many layers, a bar stands for the highest of several neighbours.
_MOST_BARS = 700
_LEAST_HEIGHT = 0.02
_ERROR_DECADES = 5
_ROOM_DOUBLINGS = 16
_COLORS = 6
_WANTED_ROOM = 4


class Bar(NamedTuple):
    row: int
    height: float
    style: str
    text: str


class Chart(NamedTuple):
    name: str
    title: str
    bars: list[Bar | None]
    ticks: dict[float, str]
    legend: dict[str, str]
    """What each style means."""
    top: Bar | None
    """The bar to look at first."""


Rate = Callable[[Layer], tuple[float, str, str] | None]
"""A layer's height, style and text, if it has a bar."""


def charts_of(layers: Sequence[Layer], against: str) -> list[Chart]:
    return [_errors(layers, against), _room(layers), _weights(layers), _exits(layers)]


def error_text(layer: Layer) -> str:
    if layer.error is None:
        return ""
    if not layer.error:
        return "0"
    return f"{layer.error:.1e}" if math.isfinite(layer.error) else "inf or NaN"


def room_text(layer: Layer) -> str:
    if not (layer.peak and layer.peak.value):
        return ""
    if layer.peak.share > 1:
        return "overflows"
    room = 1 / layer.peak.share
    return f"{room:,.{0 if room >= 10 else 1}f} times (peak {layer.peak.value:.5g})"


def weights_text(counts: Counter[str]) -> str:
    return ", ".join(f"{decimal(size)} {name}" for name, size in counts.most_common())


def _chart(
    name: str, title: str, layers: Sequence[Layer], rate: Rate, ticks: dict, legend: dict
) -> Chart:
    rated = [
        Bar(row, min(max(found[0], _LEAST_HEIGHT), 1), *found[1:]) if found else None
        for row, found in enumerate(map(rate, layers))
    ]

    def highest(bars: Sequence[Bar | None]) -> Bar | None:
        return max(filter(None, bars), key=lambda x: (x.style != "faint", x.height), default=None)

    step = math.ceil(len(rated) / _MOST_BARS) or 1
    bars = [highest(rated[start : start + step]) for start in range(0, len(rated), step)]
    used = {bar.style for bar in bars if bar}
    legend = {style: text for style, text in legend.items() if style in used}
    return Chart(name, title, bars, ticks, legend, highest(rated))


def _errors(layers: Sequence[Layer], against: str) -> Chart:
    def rate(layer: Layer) -> tuple[float, str, str] | None:
        if layer.error is None:
            return None
        height = 1 + math.log10(layer.error or 1e-30) / _ERROR_DECADES
        style = "bad" if layer.error > LARGE_ERROR else "plain"
        return height, "faint" if layer.error_vanishes else style, error_text(layer)

    ticks = {1 - n / _ERROR_DECADES: f"{10.0**-n:g}" for n in range(_ERROR_DECADES)}
    legend = {
        "bad": f"above {LARGE_ERROR:.0%}",
        "faint": "not seen in later layers, as when a module is fused or rescaled",
    }
    title = f"Relative error against {against or 'PyTorch'}"
    return _chart("error", title, layers, rate, ticks, legend)


def _room(layers: Sequence[Layer]) -> Chart:
    def rate(layer: Layer) -> tuple[float, str, str] | None:
        if not (layer.peak and (share := layer.peak.share)):
            return None
        style = "bad" if share > 1 else "warn" if share > 1 / _WANTED_ROOM else "plain"
        return 1 + math.log2(share) / _ROOM_DOUBLINGS, style, room_text(layer)

    ticks = {1 - n / _ROOM_DOUBLINGS: f"{1 << n:,}\N{MULTIPLICATION SIGN}" for n in (4, 8, 12)}
    legend = {"warn": f"less than {_WANTED_ROOM} times", "bad": "overflows"}
    return _chart("room", "Room left in float16", layers, rate, {1: "none"} | ticks, legend)


def _weights(layers: Sequence[Layer]) -> Chart:
    most = max((layer.weight_bytes.total() for layer in layers), default=0)
    totals = sum((layer.weight_bytes for layer in layers), Counter[str]())
    styles = {name: f"c{at % _COLORS}" for at, (name, _) in enumerate(totals.most_common())}

    def rate(layer: Layer) -> tuple[float, str, str] | None:
        if not (sizes := layer.weight_bytes):
            return None
        # On a linear scale, an embedding would flatten all else.
        height = math.sqrt(sizes.total() / most)
        return height, styles[sizes.most_common(1)[0][0]], weights_text(sizes)

    ticks = {height: decimal(round(most * height**2)) for height in (1, 0.5, 0.25)}
    legend: dict[str, str] = {}
    for name, style in styles.items():
        legend[style] = ", ".join(filter(None, (legend.get(style), name)))
    return _chart("weights", "Bytes and formats of weights", layers, rate, ticks, legend)


def _exits(layers: Sequence[Layer]) -> Chart:
    most = max((layer.ineligible_ops for layer in layers), default=0) or 1

    def rate(layer: Layer) -> tuple[float, str, str] | None:
        if not layer.exits:
            return None
        reasons = ", ".join(dict.fromkeys(each.reason for each in layer.exits))
        text = f"{layer.ineligible_ops} of {layer.ops} ops: {reasons}"
        return math.sqrt(layer.ineligible_ops / most), "warn" if layer.splits else "faint", text

    legend = {"warn": "leaves and comes back", "faint": "with no eligible work before it, or after"}
    title = "Ops that are not eligible for the Neural Engine"
    return _chart("exits", title, layers, rate, {1: f"{most} op{'s' * (most > 1)}"}, legend)

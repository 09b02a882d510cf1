"""Draws each call's ratio to each peer, on a logarithmic axis, as SVG."""

from __future__ import annotations

import html
import math
from collections.abc import Iterator, Sequence

from .figures import BASELINE, Measurement, Row

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#555555")
_WIDTH, _LEFT, _RIGHT = 960, 420, 930
_LINE = 16
_LONGEST_LABEL = 64

Line = tuple[str, list[Row]]


def as_svg(measurements: Sequence[Measurement], cpu: str) -> str:
    """One measurement has a line for each call. Several share lines, one for each op."""
    peers = list(dict.fromkeys(peer for each in measurements for peer in _peers(each)))
    ratios = [row.ratio(p) or 1 for each in measurements for row in each.rows for p in peers]
    low = min(math.floor(math.log2(min(ratios, default=1))), -1)
    high = max(math.ceil(math.log2(max(ratios, default=1))), 1)

    def x_of(ratio: float) -> float:
        return round(_LEFT + (math.log2(ratio) - low) / (high - low) * (_RIGHT - _LEFT), 1)

    marks = [_text(10, 20, f"The peer's time over opforge's, on {cpu}", 'font-weight="bold"')]
    colours = dict(zip(peers, _COLOURS, strict=False))
    x = 15
    for peer, colour in colours.items():
        marks += [_dot(x, 38, colour, peer), _text(x + 9, 42, peer)]
        x += 35 + 7 * len(peer)
    y = 52
    for measurement in measurements:
        lines = _lines(measurement, by_op=len(measurements) > 1)
        y += 2 * _LINE
        threads = f"{measurement.threads} thread{'s' * (measurement.threads != 1)}"
        marks.append(_text(10, y, f"{measurement.workload}, {threads}", 'font-weight="bold"'))
        for power in range(low, high + 1):
            at, colour = x_of(2**power), "#dddddd" if power else "#000000"
            label = f"{2**power}x" if power >= 0 else f"1/{2**-power}"
            marks.append(_text(at, y, label, 'text-anchor="middle"'))
            marks.append(f'<path d="M{at} {y + 4}v{_LINE * len(lines)}" stroke="{colour}"/>')
        for label, rows in lines:
            y += _LINE
            marks.append(_text(_LEFT - 10, y, _shortened(label), 'text-anchor="end"'))
            marks.append(f'<path d="M{_LEFT} {y - 4}H{_RIGHT}" stroke="#f0f0f0"/>')
            for peer, colour in colours.items():
                marks += [
                    _dot(x_of(ratio), y - 4, colour, f"{row.call}: {ratio:.2f}x {peer}")
                    for row in rows
                    if (ratio := row.ratio(peer))
                ]
    size = f'viewBox="0 0 {_WIDTH} {y + _LINE}" width="{_WIDTH}" height="{y + _LINE}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif"'
    background = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([f'{opening} font-size="11">', background, *marks, "</svg>\n"])


def _peers(measurement: Measurement) -> Iterator[str]:
    yield from measurement.timed_peers
    if measurement.has_baseline:
        yield BASELINE


def _lines(measurement: Measurement, by_op: bool) -> list[Line]:
    rows = [row for row in measurement.rows if any(map(row.ratio, _peers(measurement)))]
    if not by_op:
        return [(row.call, [row]) for row in rows]
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.op, []).append(row)
    return list(groups.items())


def _shortened(label: str) -> str:
    return label if len(label) <= _LONGEST_LABEL else label[: _LONGEST_LABEL - 3] + "..."


def _escaped(words: str) -> str:
    return html.escape("".join(filter(str.isprintable, words)))


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{_escaped(words)}</text>'


def _dot(x: float, y: float, colour: str, title: str) -> str:
    circle = f'<circle cx="{x}" cy="{y}" r="4" fill="{colour}" fill-opacity="0.7">'
    return f"{circle}<title>{_escaped(title)}</title></circle>"

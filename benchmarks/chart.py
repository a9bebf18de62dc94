"""A table of times as a bar chart in SVG."""

from collections.abc import Sequence
from html import escape

from benchmarks.table import Table

_COLOURS = {"glassine": "#1f6feb", "onnxruntime": "#8c959f", "openvino": "#d4a72c"}
_WIDTH, _MARGIN, _LEFT, _TOP, _SPAN = 720, 16, 170, 70, 460
_BAR, _GAP = 12, 12


def bar_chart(table: Table, engines: Sequence[str]) -> str:
    """One group of bars per row: each engine's speed over that of the row's fastest peer, labelled with its time."""
    times = {row: {name: time for name in engines if (time := table.number(row, name))} for row in table.rows}
    speeds = {row: _relative_speeds(found) for row, found in times.items() if found}
    scale = _SPAN / max((speed for found in speeds.values() for speed in found.values()), default=1)
    pitch = _BAR * len(engines) + _GAP
    bottom = _TOP + pitch * len(speeds)

    marks = [
        _text(_MARGIN, 24, "Speed relative to the faster peer (longer is better)", 'font-size="14" font-weight="600"')
    ]
    for index, name in enumerate(engines):
        x = _LEFT + 120 * index
        marks += [_bar(x, 40, _BAR, name), _text(x + _BAR + 5, 50, name)]
    marks.append(f'<path d="M{_LEFT + scale:.1f} {_TOP - 6}V{bottom}" stroke="#d0d7de" stroke-dasharray="3 3"/>')
    marks.append(_text(_LEFT + scale, bottom + 14, "1x", 'text-anchor="middle"'))
    for index, (row, found) in enumerate(speeds.items()):
        top = _TOP + pitch * index
        marks.append(_text(_LEFT - 10, top + (pitch - _GAP) / 2 + 4, row, 'text-anchor="end"'))
        for name, speed in found.items():
            y, time = top + _BAR * engines.index(name), times[row][name]
            label = f"{time:.0f} ms" if time >= 100 else f"{time:.3g} ms"
            marks += [
                _bar(_LEFT, y, speed * scale, name),
                _text(_LEFT + speed * scale + 5, y + 9, label, 'font-size="10"'),
            ]

    frame = f'viewBox="0 0 {_WIDTH} {bottom + 28}" font-family="sans-serif" font-size="12" fill="#24292f"'
    head = [f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', f"<title>{escape(table.title)}</title>"]
    return "\n".join([*head, '<rect width="100%" height="100%" fill="white"/>', *marks, "</svg>\n"])


def _relative_speeds(times: dict[str, float]) -> dict[str, float]:
    baseline = min([time for name, time in times.items() if name != "glassine"] or times.values())
    return {name: baseline / time for name, time in times.items()}


def _bar(x: float, y: float, length: float, engine: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{length:.1f}" height="{_BAR - 1}" rx="1.5" fill="{_COLOURS[engine]}"/>'


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'

"""Draws a race as an SVG bar chart: medians, with a line from the fastest run to the slowest."""

from html import escape
from statistics import median

LABELS, BARS, ROW, TOP = 250, 400, 30, 40


def draw(seconds: dict[str, list[float]]) -> str:
    scale = BARS / max(max(times) for times in seconds.values())
    width, height = LABELS + BARS + 70, TOP + ROW * len(seconds) + 10
    parts = [
        (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
            ' font-family="sans-serif" font-size="13">'
        ),
        '<rect width="100%" height="100%" fill="white"/>',
        (
            '<text x="10" y="22" font-weight="bold">linux-source-6.1 into a container:'
            " median seconds, and the range</text>"
        ),
    ]
    for row, (name, times) in enumerate(sorted(seconds.items(), key=lambda each: median(each[1]))):
        y = TOP + row * ROW
        colour = "#1f77b4" if name.startswith("longshore") else "#bbbbbb"
        low, high = (LABELS + scale * time for time in (min(times), max(times)))
        parts += [
            f'<text x="{LABELS - 8}" y="{y + 15}" text-anchor="end">{escape(name)}</text>',
            (
                f'<rect x="{LABELS}" y="{y}" width="{scale * median(times):.0f}" height="20"'
                f' fill="{colour}"/>'
            ),
            f'<path d="M{low:.0f} {y + 10}H{high:.0f}" stroke="black"/>',
            f'<text x="{high + 6:.0f}" y="{y + 15}">{median(times):.1f}</text>',
        ]
    return "\n".join([*parts, "</svg>", ""])

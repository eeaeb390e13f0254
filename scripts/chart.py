#!/usr/bin/env python3
"""Draws one of the README's charts from a machine's record."""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

Row = dict[str, Any]

# Mid tones on no background, so that one file reads on light and dark pages.
INK, ACCENT = "#747f8b", "#3183e0"
PEER, OURS, FLOOR = f'fill="{INK}"', f'fill="{ACCENT}"', f'fill="none" stroke="{INK}"'
# In pixels: the whole, the column of names, the room after the longest bar, the first bar's top, and a row.
WIDTH, NAMES, LABEL, TOP, ROW = 840, 200, 60, 80, 26


@dataclass
class Chart:
    title: str
    subtitle: str
    paints: dict[str, str]
    """The name of each bar, from the top, and how it is painted."""
    panels: dict[str, dict[str, float | str]]
    """For each panel and name, a figure or why there is none."""
    decimals: int


def peers(header: Row, rows: list[Row]) -> Chart:
    names = {"vllm": "vLLM's packer", "torch": "torch's permute", "floor": "memory floor"}
    panels: dict[str, dict[str, float | str]] = defaultdict(dict)
    for row in rows:
        figure = f"skipped: {row['skipped']}" if "skipped" in row else row["gb_per_s"]
        panels[f"{row['layout']} layout"][names.get(row["entrant"], row["entrant"])] = figure
    job = next(row for row in rows if row["entrant"] == "kvpack")
    return Chart(
        f"Packing {job['tokens']:,} tokens ({job['bytes'] >> 20:,} MiB) in place, in GB/s (longer is better)",
        f"One thread of {header['cpu']}, kvpack's {header['backend']} backend, vLLM {header['vllm']}",
        {names["vllm"]: PEER, names["torch"]: PEER, "libxsmm": PEER, "kvpack": OURS, names["floor"]: FLOOR},
        panels,
        decimals=1,
    )


def decoder(header: Row) -> str:
    return f"{header['cores']} cores of {header['cpu']}, vLLM {header['vllm']}"


def decode_step(header: Row, rows: list[Row]) -> Chart:
    names = {"vLLM": "stock vLLM", "kvpack": "with kvpack"}
    panels: dict[str, dict[str, float | str]] = defaultdict(dict)
    for row in rows:
        panels[f"{row['cache']} cache"][names[row["attention"]]] = row["long_ms"]
    load = f"{rows[0]['requests']} requests of {rows[0]['tokens']:,} tokens"
    return Chart(
        f"A decode step of {load}, in milliseconds (shorter is better)",
        decoder(header),
        {names["vLLM"]: PEER, names["kvpack"]: OURS},
        panels,
        decimals=0,
    )


def first_token(header: Row, rows: list[Row]) -> Chart:
    floor = "the GPU alone"
    panels: dict[str, dict[str, float | str]] = defaultdict(dict)
    for row in rows:
        alone = min(each["gpu_alone_ms"] for each in rows if each["tokens"] == row["tokens"])
        panels[f"{row['tokens']:,}-token prompt"] |= {row["servers"]: row["ms"], floor: alone}
    return Chart(
        "Time to the first token, in milliseconds (shorter is better)",
        f"Prefill on an {header['gpu']}, decode on {decoder(header)}",
        {row["servers"]: OURS if "kvpack" in row["servers"] else PEER for row in rows} | {floor: FLOOR},
        panels,
        decimals=0,
    )


CHARTS = {"decode step": decode_step, "first token": first_token, "peers": peers}


def last_chart(record: str, name: str) -> Chart:
    """A run is a header, which has no case or step, and then its rows."""
    runs: list[tuple[Row, list[Row]]] = []
    for line in map(json.loads, record.splitlines()):
        if not line.keys() & {"case", "step"}:
            runs.append((line, []))
        elif runs and name in (line.get("case"), line.get("step")):
            runs[-1][1].append(line)
    for header, rows in reversed(runs):
        if rows:
            return CHARTS[name](header, rows)
    raise ValueError(f"it has no run of {name!r}")


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words, quote=False)}</text>'.replace(" >", ">", 1)


def draw(chart: Chart) -> Iterator[str]:
    height, panel_width = TOP + ROW * len(chart.paints), (WIDTH - NAMES) // len(chart.panels)
    largest = max(
        each for bars in chart.panels.values() for each in bars.values() if not isinstance(each, str)
    )
    bold = 'font-weight="bold"'
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        f'viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="14" fill="{INK}">'
    )
    yield text(0, 16, chart.title, f'{bold} font-size="16"')
    yield text(0, 38, chart.subtitle)
    for column, panel in enumerate(chart.panels):
        yield text(NAMES + column * panel_width, TOP - 10, panel, bold)
    for index, (name, paint) in enumerate(chart.paints.items()):
        y, emphasis = TOP + index * ROW, OURS if paint == OURS else ""
        yield text(0, y + 14, name, emphasis)
        for column, bars in enumerate(chart.panels.values()):
            x, figure = NAMES + column * panel_width, bars[name]
            if isinstance(figure, str):
                yield text(x, y + 14, figure, 'font-size="12" font-style="italic"')
                continue
            length = (panel_width - LABEL) * figure / largest
            yield f'<rect x="{x}" y="{y}" width="{length:.1f}" height="18" rx="2" {paint}/>'
            yield text(x + length + 6, y + 14, f"{figure:,.{chart.decimals}f}", emphasis)
    yield "</svg>\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=CHARTS, help="what to draw, from the last run that has it")
    parser.add_argument("record", type=Path, help="the JSON Lines to read, as in benches/records/")
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    args = parser.parse_args()
    try:
        args.chart.write_text("\n".join(draw(last_chart(args.record.read_text(), args.name))))
    except KeyError as error:
        parser.error(f"cannot draw {args.record}: it has no field {error}")
    except (OSError, ValueError) as error:
        parser.error(f"cannot draw {args.record}: {error}")


if __name__ == "__main__":
    main()

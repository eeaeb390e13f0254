#!/usr/bin/env python3
"""Draws the README's chart from the last run of `against_vllm.py` in a machine's record."""

import argparse
import json
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

Row = dict[str, Any]

# Mid tones on no background, so that one file reads on light and dark pages.
INK, ACCENT = "#747f8b", "#3183e0"
ENTRANTS = {
    "vllm": ("vLLM's packer", f'fill="{INK}"'),
    "torch": ("torch's permute", f'fill="{INK}"'),
    "libxsmm": ("libxsmm", f'fill="{INK}"'),
    "kvpack": ("kvpack", f'fill="{ACCENT}"'),
    "floor": ("memory floor", f'fill="none" stroke="{INK}"'),
}
# In pixels: the column of names, a layout's panel, its longest bar, the first bar's top, and a row.
NAMES, PANEL, LONGEST, TOP, ROW = 120, 300, 240, 80, 26


def last_run(record: str) -> tuple[Row, list[Row]]:
    """A run is a header, which has no case or step, and then its rows."""
    runs: list[tuple[Row, list[Row]]] = []
    for line in map(json.loads, record.splitlines()):
        if not line.keys() & {"case", "step"}:
            runs.append((line, []))
        elif runs and line.get("case") == "peers":
            runs[-1][1].append(line)
    for header, rows in reversed(runs):
        if rows:
            return header, rows
    raise ValueError("it has no run with peers")


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words, quote=False)}</text>'.replace(" >", ">", 1)


def draw(header: Row, rows: list[Row]) -> Iterator[str]:
    layouts = list(dict.fromkeys(row["layout"] for row in rows))
    fastest = max(rows, key=lambda row: row.get("gb_per_s", 0))
    width, height = NAMES + PANEL * len(layouts), TOP + ROW * len(ENTRANTS)
    bold = 'font-weight="bold"'
    emphasis = {"kvpack": f'{bold} fill="{ACCENT}"'}
    job = f"{fastest['tokens']:,} tokens ({fastest['bytes'] >> 20:,} MiB)"
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="14" fill="{INK}">'
    )
    yield text(0, 16, f"Packing {job} in place on one thread, in GB/s", f'{bold} font-size="16"')
    yield text(0, 38, f"{header['cpu']}, kvpack's {header['backend']} backend, vLLM {header['vllm']}")
    for index, layout in enumerate(layouts):
        yield text(NAMES + index * PANEL, TOP - 10, f"{layout} layout", bold)
    for index, (entrant, (name, _)) in enumerate(ENTRANTS.items()):
        yield text(0, TOP + index * ROW + 14, name, emphasis.get(entrant, ""))
    for row in rows:
        entrant = row["entrant"]
        x, y = NAMES + layouts.index(row["layout"]) * PANEL, TOP + list(ENTRANTS).index(entrant) * ROW
        if "skipped" in row:
            yield text(x, y + 14, f"skipped: {row['skipped']}", 'font-size="12" font-style="italic"')
            continue
        length = LONGEST * row["gb_per_s"] / fastest["gb_per_s"]
        yield f'<rect x="{x}" y="{y}" width="{length:.1f}" height="18" rx="2" {ENTRANTS[entrant][1]}/>'
        yield text(x + length + 6, y + 14, f"{row['gb_per_s']:.1f}", emphasis.get(entrant, ""))
    yield "</svg>\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("record", type=Path, help="the JSON Lines to read, as in benches/records/")
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    args = parser.parse_args()
    try:
        args.chart.write_text("\n".join(draw(*last_run(args.record.read_text()))))
    except KeyError as error:
        parser.error(f"cannot draw {args.record}: it has no field {error}")
    except (OSError, ValueError) as error:
        parser.error(f"cannot draw {args.record}: {error}")


if __name__ == "__main__":
    main()

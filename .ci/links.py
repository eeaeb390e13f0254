"""Fails if a relative link or picture in these Markdown files leads to no file, or to no heading in it."""

import re
import sys
from pathlib import Path


def prose(page: Path) -> str:
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_dead(page: Path, link: str) -> bool:
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return not target.exists() or bool(anchor and anchor not in anchors(target))


links = [
    (page, link)
    for page in map(Path, sys.argv[1:])
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
]
sys.exit("\n".join(f"{page}: dead link {link}" for page, link in links if is_dead(page, link)) or None)

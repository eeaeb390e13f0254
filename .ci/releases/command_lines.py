"""Runs a release's documented command lines on today's program. Usage: command_lines.py RELEASE PROGRAM"""

import functools
import json
import re
import subprocess
import sys
from pathlib import Path

release, program = Path(sys.argv[1]), sys.argv[2]

# These take the place of a line's own values, so that a benchmark lasts a moment.
TINY = {"--llc": "0", "--layers": "1", "--heads": "1", "--head-dim": "16", "-r": "1"}

# Values that the manual names outside any command line.
MORE_LINES = [
    "bench -c main -w linear -l amx-fp8 -b portable --dtype fp8-e4m3 --stores cached",
    "bench -c pack -w hot -l bfmmla --dtype f16 --value-dim 32 --stores streaming",
]


@functools.cache
def kvpack(line):
    words = line.split()
    if words[0] == "bench":
        for flag, value in TINY.items():
            at = words.index(flag) if flag in words else len(words)
            words[at : at + 2] = flag, value
    run = subprocess.run([program, *words], capture_output=True, text=True)
    assert run.returncode == 0, f"kvpack {' '.join(words)}\n{run.stderr}"
    return run.stdout


def fields(value, path=""):
    """Each path into a JSON value, with its type."""
    yield path, type(value).__name__
    if isinstance(value, dict):
        for key, each in value.items():
            yield from fields(each, f"{path}.{key}")
    elif isinstance(value, list):
        for each in value:
            yield from fields(each, f"{path}[]")


def assert_kept(what, released, today):
    released = set(released)
    assert released, f"the release has no {what}"
    lost = released - set(today)
    assert not lost, f"lost {what}: {sorted(lost)}"
    print(f"{len(released)} {what}")


def check_lines(info):
    pages = "\n".join(page.read_text() for page in [release / "README.md", *release.glob("docs/*.md")])
    lines = re.findall(r"(?:^ *|`)kvpack ((?:info|check|bench)\b[^`#>\n]*)", pages, re.MULTILINE)
    assert lines, "the release has no command lines"
    missing = [backend["name"] for backend in info["backends"] if not backend["available"]]

    def available(backends):
        return ",".join(name for name in backends[0].split(",") if name not in missing) or "portable"

    for line in sorted({line.strip() for line in lines + MORE_LINES}):
        print(f"kvpack {line}")
        output = kvpack(re.sub(r"(?<=-b )\S+", available, line))
        assert "--json" in line or re.search(r"^selected: \w+$", output, re.MULTILINE), output


def check_flags():
    manual = (release / "docs/cli.md").read_text()
    for command in ("info", "check", "bench"):
        section = manual.split(f"## `kvpack {command}`")[1].split("\n## ")[0]
        flags, today = re.findall(r"`(--?[a-z][a-z-]*)", section), kvpack(f"{command} --help")
        assert_kept(f"flags of {command}", flags, re.findall(r"--?[a-z][a-z-]*", today))


def records():
    """A record is a JSON file, or in a file of JSON lines one for the run and one for each result."""
    runs = [json.loads(path.read_text()) for path in release.glob("benches/records/*.json")]
    for path in release.glob("benches/records/*.jsonl"):
        for line in map(json.loads, path.read_text().splitlines()):
            if "machine" in line or "cpu" in line:
                runs.append(line | {"results": []})
            else:
                runs[-1]["results"].append(line)
    return [run for run in runs if "selected" in run and run.get("results")]


def check_json(info):
    record = max(records(), key=lambda each: len(each["results"]))  # the complete one
    bench = json.loads(kvpack("bench --json"))

    # No release records `info --json`. It is what a benchmark says of its host, and vLLM's layouts.
    released_info = {key: record[key] for key in ("version", "machine", "build", "selected", "backends")}
    layout = {"model": "", "cache": "", "layout": ""}
    released_info["vllm"] = {"block_size": 0, "head_dim": 0, "layouts": [layout]}

    for command, released, today in [("info", released_info, info), ("bench", record, bench)]:
        today["machine"]["huge_pages"] = today["machine"]["huge_pages"] or ""  # null if Linux has none
        assert_kept(f"JSON fields of {command}", fields(released), fields(today))

    def measured(results):
        return [(each["case"], each["workload"], each["layout"]) for each in results]

    assert_kept("measurements", measured(record["results"]), measured(bench["results"]))


info = json.loads(kvpack("info --json"))
check_flags()
check_json(info)
check_lines(info)

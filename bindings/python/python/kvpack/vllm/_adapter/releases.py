"""The releases of vLLM that the connector is tested with. Importing this needs no vLLM."""

import re

# A name can stay and change its meaning, so CI runs the connector's tests on each of these.
TESTED = ["0.31", "0.32", "0.33", "0.34", "0.35", "0.36"]
SUPPORTED = f"{TESTED[0]} to {TESTED[-1]}"


def is_supported(version: str) -> bool:
    """A nightly is numbered after the last release but is nearly the next, so no pre-release counts."""
    release = re.fullmatch(r"(\d+\.\d+)(\.\d+|\.post\d+)*(\+.*)?", version)
    return release is not None and release[1] in TESTED


def label(mode: str, version: str) -> str:
    """The mode, as the log and the metrics name it."""
    return mode if is_supported(version) else "untested"

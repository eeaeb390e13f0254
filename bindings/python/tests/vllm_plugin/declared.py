"""Prints the adapter's names that the installed vLLM lacks. It runs even where no test can."""

import inspect
import pkgutil
import re
import sys

from kvpack.vllm._adapter.names import Names

DECLARED = [(each, name) for each in Names.__subclasses__() for name in inspect.get_annotations(each)]


def exists(path, name):
    try:
        owner = pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return False
    sources = (inspect.getsource(base) for base in getattr(owner, "__mro__", [None])[:-1])
    return hasattr(owner, name) or any(
        re.search(rf"^ +(self\.)?{name}( =|:)", each, re.M) for each in sources
    )


if __name__ == "__main__":
    missing = [f"missing: {name} in {each.at}" for each, name in DECLARED if not exists(each.at, name)]
    print(*missing, f"{len(DECLARED) - len(missing)} of {len(DECLARED)} are there", sep="\n")
    sys.exit(bool(missing))

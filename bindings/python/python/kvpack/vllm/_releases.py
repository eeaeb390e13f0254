"""The releases of vLLM that the connector is tested with. Importing this needs no vLLM."""

import re

# The connector relies on the meaning of private methods, which no check of their names can confirm.
_OLDEST, _NEWEST = (0, 31), (0, 35)
SUPPORTED = "{}.{} to {}.{}".format(*_OLDEST, *_NEWEST)


def is_supported(version: str) -> bool:
    return _OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= _NEWEST

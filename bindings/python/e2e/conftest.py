import functools
import sys

import pytest
from fleet import Fleet


@pytest.fixture(scope="session")
def fleet(tmp_path_factory):
    print(f"server logs: {tmp_path_factory.getbasetemp()}", file=sys.stderr)
    with Fleet(tmp_path_factory.mktemp) as fleet:
        yield fleet


@pytest.fixture(scope="session")
def oracle(fleet):
    """Gives the oracle's answers for a dtype."""
    from oracle import Oracle  # which downloads a tokenizer

    return functools.cache(functools.partial(Oracle.consult, fleet))


def pytest_configure(config):
    config.addinivalue_line("markers", "servers(*specs): those that a scenario needs")

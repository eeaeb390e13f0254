import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from caches import RELEASE
from nodes import Node, write_model

from kvpack.vllm import compat, report

# So that a release can be tried before it is supported. `.ci/vllm` runs those that are.
compat.TESTED.append("{}.{}".format(*RELEASE))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _nothing_said_yet():
    report.say_once.cache_clear()
    report._attending.clear()


@pytest.fixture
def log(caplog, monkeypatch):
    """The engine's log, whether or not vLLM's settings pass it on to the root logger."""
    logger = logging.getLogger("vllm")
    monkeypatch.setattr(logger, "propagate", False)
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, logger.name):
        yield caplog
    logger.removeHandler(caplog.handler)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def background():
    with ThreadPoolExecutor(8) as pool:
        yield pool


@pytest.fixture
def node(model, background):
    started = []
    yield lambda model=model, **options: Node(model, started, **options)
    workers = [worker for each in started for worker in each.workers]
    for worker in (child for each in workers for child in getattr(each, "sub_connectors", [each])):
        if hasattr(
            worker, "connector_worker"
        ):  # a handshake that a heartbeat began must not outlive its peer
            worker.connector_worker._handshake_initiation_executor.shutdown()
    for worker in workers:
        worker.shutdown()
    for each in started:
        if each.scheduler:
            background.submit(each.scheduler.connector.shutdown)  # which waits for its listener to time out

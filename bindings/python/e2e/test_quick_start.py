"""The deployment that opens docs/vllm.md, run line for line, with the stand-in for its GPU."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import vllm
from fleet import Server, Spec
from process import Process

PAGE = (Path(__file__).parents[3] / "docs" / "vllm.md").read_text()
SECTION = re.search(r"^## A first deployment$(.*?)^## ", PAGE, re.DOTALL | re.MULTILINE)[1]
PREFILL, DECODE, ROUTER, REQUEST = re.findall(r"```sh\n(.*?)```", SECTION, re.DOTALL)
LOG_LINES = re.findall(r"^(prefill|decode): +(kvpack .*)", SECTION, re.MULTILINE)


def port_in(line):
    return int(re.search(r"--port (\d+)", line)[1])


class Line(Server):
    def __init__(self, line, tools, *arguments):
        self._line, self._tools = line, tools
        super().__init__(*arguments, port=port_in(line))

    def launch(self, environment):
        for name in ("KVPACK_VLLM", "VLLM_NIXL_SIDE_CHANNEL_PORT", "VLLM_SSM_CONV_STATE_LAYOUT"):
            del environment[name]  # the line must set what it needs
        # `vllm serve` looks its package up by name, and the third party's CPU wheel has another.
        self.declare("vllm", f"{vllm.__version__.partition('+')[0]}+cpu")
        # The stand-in's attention cannot be compiled.
        environment |= {"PATH": f"{self._tools}:{os.environ['PATH']}", "TORCH_COMPILE_DISABLE": "1"}
        self.start(["sh", "-c", self._line], environment)


@pytest.fixture
def tools(tmp_path):
    """A folder with the page's two programs."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
    subprocess.run([*pip, f"--target={tmp_path}", "vllm-router==0.1.17"], check=True)
    program = tmp_path / "bin" / "vllm"
    program.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m vllm.entrypoints.cli.main "$@"\n')
    program.chmod(0o755)
    return tmp_path / "bin"


@pytest.mark.parametrize(
    ("connector", "way"), [("NixlConnector", "shared_memory"), ("NixlPushConnector", "nixl_push")]
)
def test_the_first_deployment(fleet, tools, tmp_path_factory, connector, way):
    fleet.close()
    folder, servers = tmp_path_factory.mktemp, {}
    with contextlib.ExitStack() as stack:
        # Each reserves its ports first, so none of them can be another program's.
        for line, spec, side_channel in [
            (PREFILL, Spec("prefill", "bf16", emulate="plain", sends="plain"), 5600),
            (DECODE, Spec("decode", "bf16"), 5601),
        ]:
            command = line.replace("NixlConnector", connector)
            servers[spec.role] = Line(command, tools, spec, folder(spec.role), side_channel)
            stack.callback(servers[spec.role].stop)
        for server in servers.values():
            server.wait_until_ready()
        router = Process(folder("router"), port_in(ROUTER))
        router.start(
            ["sh", "-c", ROUTER], {"PATH": f"{tools}:{os.environ['PATH']}", "PYTHONPATH": str(tools.parent)}
        )
        stack.callback(router.stop)
        router.wait_until_ready()

        decoder = servers["decode"]
        for count in (1, 2, 3):  # after the first reply, the router sends a push to both servers at once
            reply = json.loads(subprocess.check_output(["sh", "-c", REQUEST]))
            assert reply["choices"][0]["text"] == re.search(r'"text": "(.*?)"', SECTION)[1]
            decoder.wait_for_metric(count, "kvpack_converted_requests_total")
            decoder.wait_for_metric(count, "kvpack_peer_requests_total", way=way)
        loaded = 3 * reply["usage"]["prompt_tokens"]
        decoder.wait_for_metric(loaded, "prompt_tokens_by_source_total", source="external_kv_transfer")
        assert decoder.metric("prompt_tokens_by_source_total", source="local_compute") == 0

    assert len(LOG_LINES) == 6
    for role, line in LOG_LINES if way == "shared_memory" else ():
        # What depends on the machine and the releases.
        pattern = re.sub(r"\d+(\\\.\d+)+|VERSION|amx|avx512|direct|pinned", ".+", re.escape(line))
        assert re.search(pattern, servers[role].log), line

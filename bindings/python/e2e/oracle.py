"""The servers that the scenarios share, and the right answers: stock CPU prefill into stock CPU decode."""

from dataclasses import dataclass

import torch
from client import Answer, ask, prompt
from fleet import Spec, through_nixl

# 33 tokens in the last block of 64: an odd count, and one at which stale NaN reaches the output.
PROMPT = prompt(97)
# The second shares 128 tokens with the first, and fills three blocks of 64 or one and a half of 128.
SHARING_A_PREFIX = [prompt(150), prompt(161)]
WORDS = {"tiger": 64, "violin": 65, "glacier": 78, "lantern": 127}
CONCURRENT = [prompt(num_tokens, word) for word, num_tokens in WORDS.items()]

# vLLM's own fp8 kernels need AVX-512.
EMULATE_FP8_DECODE = not torch.cpu._is_avx512_supported()


def gpu_prefill(dtype):
    return Spec("prefill", dtype, emulate="plain")


def buffered_prefill(sends):
    """Its chunks of `PROMPT` end inside each block, and the last needs no new one."""
    return through_nixl(Spec("prefill", "bf16", emulate="plain", sends=sends, chunk=40))


def cpu_prefill(dtype, kvpack="on"):
    # Emulated on every CPU for fp8, so that it rounds as the GPU stand-in does.
    return Spec("prefill", dtype, kvpack, emulate="vec" if dtype == "fp8" else "")


def decoder(dtype, kvpack="on", **options):
    return Spec("decode", dtype, kvpack, "vec" if dtype == "fp8" and EMULATE_FP8_DECODE else "", **options)


@dataclass
class Oracle:
    answer: Answer
    sharing_a_prefix: list[Answer]
    concurrent: list[Answer]

    @classmethod
    def consult(cls, fleet, dtype, attention="on"):
        """Asks everything at once, since a stock decoder is spoilt for CPU peers by its first GPU peer."""
        source, stock = fleet(cpu_prefill(dtype, "off"), decoder(dtype, "off", attention=attention))
        oracle = cls(ask(source, stock, PROMPT), [], [])
        assert oracle.answer.text.startswith("pineapple")
        if dtype != "fp8":
            oracle.sharing_a_prefix = [ask(source, stock, each, salt="shared") for each in SHARING_A_PREFIX]
        if dtype == "bf16":
            oracle.concurrent = [ask(source, stock, each) for each in CONCURRENT]
        fleet.stop(source.spec)
        return oracle

"""What the check of a ticket adds to a hand-off, in live servers: stock vLLM on both sides against kvpack."""

import collections
import random
import statistics
import sys
import tempfile
from dataclasses import replace

import transformers
from blocked import ROUNDS, cpu_name, milliseconds, run
from client import answer_of, decode, prefill, tokenizer
from oracle import cpu_prefill, decoder

TOKENS = 9000
# The check never touches the cache, so a tiny model with random weights does.
MODEL = transformers.LlamaConfig(
    hidden_size=128,
    intermediate_size=128,
    num_attention_heads=2,
    num_hidden_layers=2,
    vocab_size=49152,
    max_position_embeddings=9216,
)
STRETCHES = ("issue", "before", "after")


def hand_off(source, server, tokens):
    """The answer, and the seconds of each stretch."""
    with source.witnessed("checked") as issued, server.witnessed("checked") as checked:
        answer = answer_of(decode(server, tokens, prefill(source, tokens), max_tokens=2))
    return answer, dict(collections.ChainMap(*checked)) | {"issue": issued[-1]["issue"]}


def main(fleet):
    with tempfile.TemporaryDirectory() as model:
        transformers.AutoModelForCausalLM.from_config(MODEL).save_pretrained(model)
        tokenizer().save_pretrained(model)
        specs = [
            replace(spec, model=model, max_tokens=9216) for spec in (cpu_prefill("fp16"), decoder("fp16"))
        ]
        servers = fleet(*(replace(spec, kvpack=mode) for mode in ("off", "strict") for spec in specs))
    pairs, records = {"stock vLLM": servers[:2], "kvpack": servers[2:]}, collections.defaultdict(list)
    for _ in range(1 + ROUNDS):  # the first has the handshake, and is not counted
        tokens, answers = random.choices(range(MODEL.vocab_size), k=TOKENS), []
        for name, pair in pairs.items():
            answer, seconds = hand_off(*pair, tokens)
            answers.append(answer)
            records[name].append(seconds)
        if answers[0] != answers[1]:
            sys.exit(f"the decoders disagree: {answers}")
    servers[3].wait_until(lambda: servers[3].metric("kvpack_converted_requests_total") == 1 + ROUNDS)

    print(f"{cpu_name()}, {TOKENS} tokens. Milliseconds: median (least) of {ROUNDS}.")
    print("| servers | issuing the ticket | from arrival to the read | from the read to its use | all |")
    totals = {}
    for name, (_, *own) in records.items():
        totals[name] = [sum(each[stretch] for stretch in STRETCHES) for each in own]
        columns = [[each[stretch] for each in own] for stretch in STRETCHES] + [totals[name]]
        print("|", " | ".join([name, *map(milliseconds, columns)]), "|")
    added = statistics.median(totals["kvpack"]) - statistics.median(totals["stock vLLM"])
    print(f"The check adds {added * 1e3:.2f} ms.")


if __name__ == "__main__":
    run(main)

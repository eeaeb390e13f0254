"""transformers prefills SmolLM2, kvpack converts its cache, and llama.cpp decodes from it.

    micromamba create -y -p target/llama -c conda-forge 'llama.cpp=*=cpu*'   # or your own build
    pip install ./bindings/python torch transformers gguf
    python bindings/python/examples/llama_cpp.py target/llama/bin/llama-server

llama.cpp keeps a Llama model's rotary channels interleaved, and transformers keeps them in halves. The
shapes are the same, so without the reordering the server takes the cache and answers garbage.
It knows slot files of version 2, as in build 9222, and of version 4, as in commit f5e6915c2.
"""

import argparse
import contextlib
import json
import re
import socket
import struct
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvpack

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of Portugal?"
GGML_F16 = 1

Post = Callable[[str, dict[str, Any]], Any]


def slot_file(
    tokens: list[int], cache: Any, rotary: Literal["to-interleaved"] | None, sample: bytes
) -> bytes:
    """A slot as llama.cpp saves it with flash attention: each layer's keys, then each layer's values.

    The file's version, and the cache's settings that newer versions put before the first layer, are those of
    `sample`, which is any slot that the same server has saved.
    """
    keys, values = [layer.keys for layer in cache.layers], [layer.values for layer in cache.layers]
    _, heads, count, dim = keys[0].shape
    rows = torch.empty(2, len(keys), count, heads, dim, dtype=torch.float16)
    kvpack.convert(
        kvpack.Cache.split(keys, values, order="head-major"),
        kvpack.Cache.split(list(rows[0]), list(rows[1]), order="token-major"),
        [0],
        cast="round",
        rotary=rotary,
    )
    layer_count, layer_start = (
        struct.pack("<II", 0, len(keys)),
        struct.pack("<iQ", GGML_F16, rows[0, 0, 0].nbytes),
    )
    settings = re.search(
        re.escape(layer_count) + b".{0,64}?(?=%b)" % re.escape(layer_start), sample, re.DOTALL
    )
    if not settings:
        sys.exit("this llama.cpp's slot files do not hold each layer as rows of f16")
    parts = [sample[:8], struct.pack(f"<I{count}i", count, *tokens), struct.pack("<II", 1, count)]
    parts += [struct.pack("<iIi", position, 1, 0) for position in range(count)]
    return b"".join(
        [*parts, settings[0], *(layer_start + layer.numpy().tobytes() for layer in rows.flatten(0, 1))]
    )


def write_gguf(model: Any, tokenizer: Any, path: Path) -> None:
    """The model as llama.cpp's own converter writes it, which is what interleaves the rotary channels."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    tokenizer.save_pretrained(path.parent)
    gguf.SpecialVocab(path.parent, load_merges=True).add_to_gguf(writer, quiet=True)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextlib.contextmanager
def serve(program: str, folder: Path) -> Iterator[Post]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(route: str, body: dict[str, Any]) -> Any:
        return json.load(opener.open(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode(), 120))

    command = [program, "--model", f"{folder}/model.gguf", "--slot-save-path", str(folder), "--parallel", "1"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--flash-attn", "on", "--cache-ram", "0"]
    log = folder / "server.log"
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError):
                    post("tokenize", {"content": ""})
                    break
                time.sleep(0.2)
            else:
                sys.exit(f"llama-server ended:\n{log.read_text()}")
            yield post
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("server", help="the path of llama-server")
    program = parser.parse_args().server

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    # The server computes the last token itself, for its logits.
    cache = model(torch.tensor([prompt[:-1]])).past_key_values

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_gguf(model, tokenizer, folder / "model.gguf")
        with serve(program, folder) as post:

            def answer(label: str) -> tuple[str, int]:
                reply = post("completion", {"prompt": prompt, "n_predict": 16, "temperature": 0})
                text, computed = reply["content"], reply["timings"]["prompt_n"]
                print(f"{label:18} computed {computed:2} of {len(prompt)} tokens: {text!r}")
                return text, computed

            def restored(label: str, rotary: Literal["to-interleaved"] | None) -> tuple[str, int]:
                (folder / "slot").write_bytes(
                    slot_file(prompt[:-1], cache, rotary, (folder / "saved").read_bytes())
                )
                post("slots/0?action=restore", {"filename": "slot"})
                return answer(label)

            own, _ = answer("its own prefill")
            post("slots/0?action=save", {"filename": "saved"})
            garbage, _ = restored("without reordering", None)
            if restored("with reordering", "to-interleaved") != (own, 1) or garbage == own:
                sys.exit("only the reordered cache should give the server's own answer")


if __name__ == "__main__":
    main()

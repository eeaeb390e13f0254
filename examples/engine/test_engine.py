"""The engine's greedy tokens are those of transformers in f32."""

import json
import subprocess
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT = "The three largest cities of France are"
# Its answer lies in the first block, and the decoding crosses from the second into the third.
LONG = (
    'The secret word is "pineapple". '
    + "On that day it rained, and we stayed at home. " * 8
    + 'The secret word is "'
)


@pytest.mark.parametrize("prompt", [SHORT, LONG], ids=["short", "long"])
def test_thirty_greedy_tokens(prompt):
    folder = huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    ids = transformers.AutoTokenizer.from_pretrained(folder)(prompt, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = model.generate(ids, max_new_tokens=30, do_sample=False, eos_token_id=None)[0, ids.shape[1] :]
    assert prompt == SHORT or 128 - 29 < ids.shape[1] < 128

    command = ["cargo", "run", "--quiet", "--release", "-p", "kvpack-engine", "--", folder, prompt]
    output = subprocess.check_output(command, cwd=Path(__file__).parent, text=True)
    assert json.loads(output.splitlines()[0]) == expected.tolist()
    assert len(expected) == 30

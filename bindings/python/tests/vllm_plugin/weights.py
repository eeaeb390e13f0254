"""A model with only what tells it from another: a few tensors, and vLLM's own rotary table."""

import json

import safetensors.torch
import torch
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.rotary_embedding import get_rope


def checkpoint(**changed):
    generator = torch.Generator().manual_seed(0)
    shapes = {"norm": (64,), "matrix": (300, 64), "odd": (2047,), "empty": (0,), "scalar": ()}
    return {
        name: torch.randn(shape, generator=generator).bfloat16() for name, shape in shapes.items()
    } | changed


def with_one_number_changed():
    tensors = checkpoint()
    tensors["matrix"][123, 45] *= 1.01
    return tensors


class Weights(torch.nn.Module):
    def __init__(self, vllm_config, **_):
        super().__init__()
        config = vllm_config.model_config.hf_config
        dtype = vllm_config.model_config.dtype
        self.rotary = get_rope(64, config.max_position_embeddings, True, config.rope_parameters, dtype)

    def load_weights(self, weights):
        return {name for name, _ in weights}


def adapter(folder, seed, name="adapter", number=1, **options):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 16, **options}))
    tensor = torch.randn(8, 512, generator=torch.Generator().manual_seed(seed))
    safetensors.torch.save_file({"lora_A": tensor}, folder / "adapter_model.safetensors")
    return LoRARequest(name, number, str(folder))

"""Checkpoints that differ from a toy's only in their values."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.engine.driving import TOYS

GROUPED_QUERY = {
    "model_type": "qwen2",
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": True,
}


def tensors_of(folder):
    return {name: tensor for path in sorted(folder.glob("*.safetensors")) for name, tensor in load_file(path).items()}


def save(tensors, like, folder, **config):
    """With the config and the tokenizer of the checkpoint `like`."""
    shutil.copytree(like, folder, ignore=shutil.ignore_patterns("*.safetensors*", "golden*"), dirs_exist_ok=True)
    folder.chmod(0o755)
    if config:
        stored = json.loads((like / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(stored | config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def trained(tensors, seed=0):
    """Every tensor is changed, be it values, codes, scales or indices."""
    generator = torch.Generator().manual_seed(seed)
    changed = {}
    for name, tensor in tensors.items():
        if tensor.dtype in (torch.bfloat16, torch.float16, torch.float32):
            changed[name] = (tensor * (1 + 0.05 * torch.randn(tensor.shape, generator=generator))).to(tensor.dtype)
        elif tensor.itemsize == 1:
            codes = tensor.view(torch.uint8).clone()
            codes[0] = codes[0].roll(seed + 1, -1)
            changed[name] = codes.view(tensor.dtype)
        else:
            changed[name] = tensor.roll(seed + 1, 0)
    return changed


def original(model, folder):
    """A toy's folder, or for "gqa" a random model with biases and a tied head that is written to `folder`."""
    if model != "gqa":
        return TOYS / model
    shapes = {"model.embed_tokens.weight": (512, 128), "model.norm.weight": (128,)}
    for layer in (f"model.layers.{index}" for index in range(2)):
        for name, rows in {"q": 128, "k": 64, "v": 64}.items():
            shapes[f"{layer}.self_attn.{name}_proj.weight"] = (rows, 128)
            shapes[f"{layer}.self_attn.{name}_proj.bias"] = (rows,)
        shapes[f"{layer}.self_attn.o_proj.weight"] = (128, 128)
        shapes[f"{layer}.mlp.gate_proj.weight"] = (256, 128)
        shapes[f"{layer}.mlp.up_proj.weight"] = (256, 128)
        shapes[f"{layer}.mlp.down_proj.weight"] = (128, 256)
        shapes[f"{layer}.input_layernorm.weight"] = (128,)
        shapes[f"{layer}.post_attention_layernorm.weight"] = (128,)
    generator = torch.Generator().manual_seed(1)
    tensors = {name: (0.3 * torch.randn(shape, generator=generator)).bfloat16() for name, shape in shapes.items()}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(GROUPED_QUERY))
    save_file(tensors, folder / "model.safetensors")
    return folder

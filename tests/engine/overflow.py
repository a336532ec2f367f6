"""A toy whose weights are finite, but whose activations overflow on one token."""

import shutil

import torch

from tests.engine.driving import TOYS
from tests.models.test_loading import edited

OVERFLOWING_TOKEN = 700


def overflowing_toy(folder):
    """The first norm has a huge gain on a channel that only one token's embedding uses."""

    def edit(tensors):
        embeddings = tensors["model.embed_tokens.weight"]
        embeddings[:, 0] = 0
        embeddings[OVERFLOWING_TOKEN, 0] = 1000
        tensors["model.layers.0.input_layernorm.weight"][0] = torch.finfo(torch.bfloat16).max

    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(TOYS / "deepseek-v3" / name, folder / name)
    return edited(folder, tensors=edit)

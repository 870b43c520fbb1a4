"""Undoes what mlx-lm changes when it converts a model, besides quantizing it."""

from collections.abc import Iterable
from typing import Any

import torch

_LANGUAGE = "language_model."
# mlx-lm adds the 1 that these models add to the weights of their norms.
_SHIFTED = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
_NORMS = ("layernorm.weight", "model.norm.weight", ".q_norm.weight", ".k_norm.weight")
# MLX has a convolution's channels last. In a model that is not listed, mlx-lm may also change
# values, as it does in Falcon-H1. The wrong shape then stays, and so the model is refused.
_WITH_CONVOLUTIONS = (*_SHIFTED, "lfm2", "mamba", "mamba2")


def language_config(config: Any, names: Iterable[str]) -> Any:
    """mlx-lm keeps only the language model of one that also sees or hears, and so do we."""
    own = {name.removeprefix(_LANGUAGE) for name in names if name.startswith(_LANGUAGE)}
    text = config.get_text_config()
    if not own or text is config:
        return config
    text.architectures, text.dtype = None, text.dtype or config.dtype
    text.tie_word_embeddings = "lm_head.weight" not in own
    return text


def restore(state: dict[str, torch.Tensor], config: Any) -> dict[str, torch.Tensor]:
    if any(name.startswith(_LANGUAGE) for name in state):
        state = {n.removeprefix(_LANGUAGE): t for n, t in state.items() if n.startswith(_LANGUAGE)}
    if config.model_type not in _WITH_CONVOLUTIONS:
        return state
    turned = [
        name
        for name, tensor in state.items()
        if name.endswith(("conv1d.weight", "conv.weight")) and tensor.shape[2:] == (1,)
    ]
    state |= {name: state[name].reshape(len(state[name]), 1, -1) for name in turned}
    if turned and config.model_type in _SHIFTED:
        state |= {name: each.float() - 1 for name, each in state.items() if name.endswith(_NORMS)}
    return state

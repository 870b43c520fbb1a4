"""Loading a model in one call. transformers is imported only when that is called."""

import os
from typing import Any

import torch

import packmul
from packmul._arguments import precision_code
from packmul.torch._swap import Choice


def from_pretrained(
    path_or_name: str | os.PathLike[str],
    format: Choice | None = None,
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    gguf_file: str | None = None,
    model_class: type | None = None,
    fallback: str | None = "et_int8",
    precision: packmul.Precision = "int8",
    batch_invariant: bool = False,
    **options: Any,
) -> Any:
    """Loads a model of transformers, with its quantized weights packed as they are in the file.

    The model is never held in floats. What cannot be loaded rightly raises UnsupportedError, and a
    checkpoint that lacks some of the model's weights BadFileError.

    Args:
        path_or_name: A GGUF file, a folder, or a name on the Hugging Face hub. A folder may hold a
            float model, any checkpoint that packmul.open reads, or what a packed model has saved.
        format: Quantizes the linear layers, experts and token embedding that the checkpoint has in
            floats. It is a name such as "q4_K", or a function as for `swap_linears`.
        device: "cpu", "cuda" or "cuda:N". Or pass transformers' `device_map`, with "auto" and
            `max_memory` if you like. Layers that it puts on the CPU also run there.
        dtype: Of activations and of the weights that stay floats. The default is the config's. A
            GGUF file has none, and gets float32 on the CPU and bfloat16 on a GPU.
        gguf_file: Which file of a folder or a repository, or a pattern such as "*Q4_K_M*".
        model_class: Such as AutoModelForSequenceClassification. The default is the class that the
            config names, or else the one that generates text.
        fallback, precision, batch_invariant: As for `swap_linears`.
        options: For transformers' from_pretrained, such as `revision`, `token`, `config`,
            `attn_implementation` and `trust_remote_code`.
    """
    from packmul.torch import _loader

    precision_code(precision)
    for name in format, fallback:
        if isinstance(name, str):
            packmul.format_info(name)
    places = [each for each in (device, options.pop("device_map", None)) if each is not None]
    if len(places) > 1:
        raise TypeError("pass either device or device_map")
    request = _loader.Request(
        format=format,
        fallback=fallback,
        precision=precision,
        batch_invariant=batch_invariant,
        device_map=places[0] if places else torch.get_default_device(),
        max_memory=options.pop("max_memory", None),
    )
    older_name = options.pop("torch_dtype", None)
    # A model that is made in inference mode could not be trained afterwards. And transformers would
    # read every weight onto a default device, as floats.
    with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
        return _loader.load(
            os.fspath(path_or_name), gguf_file, model_class, dtype or older_name, request, options
        )

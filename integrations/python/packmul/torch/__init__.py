"""Packed layers for PyTorch models, on the CPU and on CUDA.

    model = packmul.torch.from_pretrained("model-Q4_K_M.gguf", device="cuda")
    packmul.torch.swap_linears(any_float_model, "q4_0")

They run through custom operators such as packmul::linear, so they work under torch.compile.
Gradients reach inputs and biases, but not the packed weights.
"""

from packmul.torch._devices import context_on
from packmul.torch._layers import Embedding, Linear
from packmul.torch._packed import PackedWeight
from packmul.torch._pretrained import from_pretrained
from packmul.torch._swap import swap_linears

__all__ = ["Embedding", "Linear", "PackedWeight", "context_on", "from_pretrained", "swap_linears"]

# Pickles then use the public names.
Embedding.__module__ = Linear.__module__ = PackedWeight.__module__ = __name__

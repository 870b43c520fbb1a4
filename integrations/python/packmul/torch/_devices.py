"""The contexts that stand for PyTorch's devices."""

from typing import Any

import torch

import packmul


class DeviceContext(packmul.Context):
    """On CUDA, its weights lie in tensors, so PyTorch counts their memory and reuses it."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(str(device))
        self.torch_device = device
        if device.type == "cuda":
            self._allocate = self._new_storage

    def _new_storage(self, size: int) -> torch.Tensor:
        # A weight that was packed in inference mode may still be used in training.
        with torch.inference_mode(False):
            storage = torch.empty(size, dtype=torch.uint8, device=self.torch_device)
        # Queued work may still use this memory, and packmul fills it from a stream of its own.
        torch.cuda.current_stream(self.torch_device).synchronize()
        return storage

    def _in_pickles(self) -> packmul.Context:
        """The CPU, which every machine has. A layer then goes where torch.load maps its tensors."""
        return context_on("cpu")

    def __reduce__(self) -> Any:
        return context_on, (str(self.torch_device),)


_contexts: dict[tuple[torch.device, int], DeviceContext] = {}


def context_on(device: torch.device | str | int) -> packmul.Context:
    """The context of the layers on one of PyTorch's devices: "cpu", "cuda" or "cuda:N".

    Pass it as `context` to pack a weight straight onto that device. On the CPU it has PyTorch's
    present number of threads, so that both use one OpenMP team.
    """
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cpu":
        key = torch.device("cpu"), torch.get_num_threads()
    elif device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        key = torch.device("cuda", index), 0
    else:
        raise packmul.UnsupportedError(f"packed layers run on cpu and cuda, but not on {device}")
    return _contexts.get(key) or _contexts.setdefault(key, DeviceContext(key[0]))


def device_of(context: packmul.Context) -> torch.device:
    """Where a layer's tensors are. With a GPU's plain Context, the layer copies the CPU's."""
    return context.torch_device if isinstance(context, DeviceContext) else torch.device("cpu")

"""Model files."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Self

from packmul._arguments import Progress, Shape
from packmul._context import Context, resolve
from packmul._library import native
from packmul._weight import Weight, adopt


@dataclass(frozen=True, kw_only=True)
class TensorInfo:
    """A tensor in a file. `problem` says why it cannot be a weight, and is None if it can."""

    name: str
    format: str
    shape: Shape
    file_bytes: int
    problem: str | None


class Model(Mapping[str, Weight]):
    """A memory-mapped model, from `packmul.open`: a mapping from names to weights.

    A weight is packed when it is first looked up, and kept until the model is closed or dropped.
    Weights outlive their model.
    """

    def __init__(self, path: str | os.PathLike[str], *, context: Context | None = None) -> None:
        self._path = os.fsdecode(path)
        # The default is not opened yet, since listing tensors needs no device.
        self._context = None if context is None else resolve(context)
        self._handle: native.Handle | None
        self._handle, self._kind, tensors = native.open_file(os.fsencode(path))
        self._tensors = {fields["name"]: TensorInfo(**fields) for fields in tensors}
        self._usable = {name: None for name, info in self._tensors.items() if not info.problem}
        self._weights: dict[str, Weight] = {}

    @property
    def kind(self) -> str:
        """A description, such as "GGUF version 3"."""
        return self._kind

    @property
    def tensors(self) -> Mapping[str, TensorInfo]:
        """What the file holds, without loading it. Tensors that cannot be weights are here too."""
        return MappingProxyType(self._tensors)

    @property
    def context(self) -> Context:
        """Where its weights go."""
        self._context = resolve(self._context)
        return self._context

    def load(
        self, name: str, *, context: Context | None = None, progress: Progress | None = None
    ) -> Weight:
        """Packs a weight anew, and does not keep it. `progress` is told (rows done, all rows)."""
        handle = self._handle
        if handle is None:
            raise ValueError(f"{self._path} is closed")
        if not isinstance(name, str) or "\0" in name:
            raise KeyError(name)
        encoded = name.encode(errors="surrogateescape")
        native.find_tensor(handle, encoded)  # Its KeyError suggests the closest names.
        info = self._tensors[name]
        if info.problem:
            raise KeyError(f"tensor {name!r} cannot be a weight: {info.problem}")
        context = self.context if context is None else resolve(context)
        made = native.load_weight(context._handle, context._allocate, handle, encoded, progress)
        return adopt(context, *made, info.shape)

    def close(self) -> None:
        """Unmaps the file, and lets go of the weights that it has kept."""
        self._handle = None
        self._weights = {}

    def __getitem__(self, name: str) -> Weight:
        kept = self._weights
        return kept.get(name) or kept.setdefault(name, self.load(name))

    def __contains__(self, name: object) -> bool:
        return name in self._usable

    def __iter__(self) -> Iterator[str]:
        return iter(self._usable)

    def __len__(self) -> int:
        return len(self._usable)

    # A mapping's own comparison would load every weight.
    def __eq__(self, other: object) -> bool:
        return self is other

    __hash__ = object.__hash__

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._handle is None else f"{self._kind}, {len(self)} weights"
        return f"<packmul.Model {self._path!r}: {state}>"


def open(path: str | os.PathLike[str], *, context: Context | None = None) -> Model:
    """Opens a GGUF file, a safetensors file or index, or a model's folder.

    A folder may hold floats, or a checkpoint of MLX, GPTQ, AWQ, compressed-tensors, FP8, ModelOpt
    or gpt-oss. A quantized layer is the one weight NAME.weight, whatever its parts are called.

    Only the headers and side scales are read. If a file is written to while the model is open,
    loading a weight from it raises BadFileError.
    """
    return Model(path, context=context)

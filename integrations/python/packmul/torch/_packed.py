"""A packed weight as a part of a module: its place in state_dict, and its key for the operators."""

import secrets
import weakref
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

import packmul
from packmul._context import resolve
from packmul._weight import require_weight
from packmul.torch._devices import context_on, device_of

_by_number: "weakref.WeakValueDictionary[int, packmul.Weight]" = weakref.WeakValueDictionary()
# A key keeps its weight alive, for a backward pass that outlasts the layer.
_by_key = WeakIdKeyDictionary()


def context_for_torch(
    context: packmul.Context | None, device: torch.device | str | int = "cpu"
) -> packmul.Context:
    """The caller's choice, or else the context on that device."""
    return context_on(device) if context is None else resolve(context)


def weight_of(key: torch.Tensor) -> packmul.Weight:
    try:
        return _by_number[key.data_ptr() if key.dtype is torch.uint8 else int(key.item())]
    except KeyError:
        raise RuntimeError(
            "this packed weight is gone: a traced or exported graph works only in its own process, "
            "and only while its model is alive and has not moved"
        ) from None


def to_state(weight: packmul.Weight, prefix: str) -> dict[str, torch.Tensor]:
    """Tensors alone, so that safetensors and torch.load(weights_only=True) take them."""
    state = {
        name: torch.from_numpy(array)
        for name, array in weight.to_blocks()._asdict().items()
        if array is not None
    }
    state["format"] = torch.tensor(list(weight.format.encode()), dtype=torch.uint8)
    state["shape"] = torch.tensor(weight.shape)
    if weight.global_scale:
        state["global_scale"] = torch.tensor(weight.global_scale, dtype=torch.float64)
    if weight.matrix_scales is not None:
        state["matrix_scales"] = torch.tensor(weight.matrix_scales)
    if weight.column_order is not None:
        state["column_order"] = torch.tensor(weight.column_order)
    return {prefix + name: tensor for name, tensor in state.items()}


def _from_state(state: dict[str, torch.Tensor], context: packmul.Context) -> packmul.Weight:
    state = {name: tensor.cpu() for name, tensor in state.items()}
    return packmul.Weight.from_blocks(
        bytes(state["format"].tolist()).decode(),
        state["data"],
        state.get("scales"),
        state.get("offsets"),
        shape=state["shape"].tolist(),
        global_scale=float(state.get("global_scale", 0)),
        matrix_scales=state.get("matrix_scales"),
        column_order=state.get("column_order"),
        context=context,
    )


class PackedWeight(torch.nn.Module):
    """The `weight` of a packed layer. Layers that share one are tied.

    Code that reads it as a tensor gets a copy of its values, and writing to it raises
    UnsupportedError.

    Attributes:
        packed: The packmul.Weight (m, k), or a stack of experts.
        shape, dtype, device: As a tensor's. `dtype` is the type of an Embedding's output. It and
            `device` follow `module.to`, which packs the weight anew for another device.
    """

    _REQUIRED = ("format", "shape", "data")
    _OPTIONAL = ("scales", "offsets", "global_scale", "matrix_scales", "column_order")
    _LABEL = "packed_by_packmul"
    _sample: torch.Tensor
    requires_grad = False

    def __init__(self, packed: packmul.Weight, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.register_buffer("_sample", torch.empty(0, dtype=dtype, device="cpu"), persistent=False)
        # Random, so that a graph from another process cannot name the wrong weight.
        self._number = secrets.randbits(63)
        self.packed = packed

    @property
    def packed(self) -> packmul.Weight:
        return self._packed

    @packed.setter
    def packed(self, packed: packmul.Weight) -> None:
        require_weight(packed, "weight")
        self._hold(packed)
        self._sample = self._sample.new_empty(0, device=device_of(packed.context))

    def _hold(self, packed: packmul.Weight) -> None:
        self._packed, self.shape = packed, torch.Size(packed.shape)
        # The key is a tensor, so that torch.compile takes it as an input, and compiles equal layers
        # once. One on the host would keep it from using CUDA graphs, and reading one on the card
        # would wait. So there the key is the weight's own memory, and its number is its address.
        if packed._storage is None:
            self._key, number = torch.tensor([self._number], device="cpu"), self._number
        else:
            self._key, number = packed._storage.detach(), packed._storage.data_ptr()
            # A CUDA graph would otherwise be given a copy.
            torch._dynamo.mark_static_address(self._key, guard=False)
        _by_number[number] = _by_key[self._key] = packed

    def key(self, device: torch.device) -> torch.Tensor:
        """What names the weight to an operator whose input is on `device`.

        accelerate sends a module somewhere by replacing its buffers, and calls none of its methods,
        so the weight may still have to follow.
        """
        if self._key.device != device and self._sample.device == device:
            is_traced = torch.compiler.is_compiling()
            (torch.compiler.disable(self._follow) if is_traced else self._follow)()
        return self._key

    def _follow(self) -> None:
        if self.device not in (self._key.device, torch.device("meta")):
            self._hold(self._packed.to(context_on(self.device)))

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        super()._apply(*arguments, **options)
        self._follow()
        return self

    @property
    def dtype(self) -> torch.dtype:
        return self._sample.dtype

    @property
    def device(self) -> torch.device:
        return self._sample.device

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def _values(self) -> torch.Tensor:
        key = self.key(self.device)
        ids = torch.arange(self.shape[:-1].numel(), device=key.device).reshape(self.shape[:-1])
        rows: torch.Tensor = torch.ops.packmul.embedding(ids, key, self.shape[-1], self.dtype)
        return rows

    def _refuse_writing(self, *_: object, **__: object) -> NoReturn:
        raise packmul.UnsupportedError(
            f"this weight is packed as {self.packed.format}, so it cannot be changed in place: "
            "merge adapters or resize embeddings in the float model, and then call swap_linears"
        )

    __setitem__ = __iadd__ = __isub__ = __imul__ = __itruediv__ = _refuse_writing
    # A copy here would swallow `weight.data += change`.
    data = property(lambda self: self, _refuse_writing)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            return super().__getattr__(name)
        return self._refuse_writing if name.endswith("_") else getattr(self._values(), name)

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._values()[index]

    def __matmul__(self, other: torch.Tensor) -> torch.Tensor:
        return self._values() @ other

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function.__name__
        in_place = name.endswith("_") and not name.endswith("__")
        # The functions of torch.nn.init pass their target by name.
        target = (args[0] if args else kwargs.get("tensor")) if in_place else kwargs.get("out")
        if isinstance(target, cls):
            target._refuse_writing()
        args, kwargs = tree_map_only(cls, cls._values, (args, kwargs))
        return function(*args, **kwargs)

    def extra_repr(self) -> str:
        return f"{self.packed.format}, on {self.packed.context.device.id}"

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        del state["_key"], state["_number"]
        state["packed"] = state.pop("_packed")
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        packed = state.pop("packed")
        super().__setstate__(state)
        self._number = secrets.randbits(63)
        self._hold(packed)
        self._follow()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # A float model's loader makes up a weight that is missing, but refuses one of the wrong
        # shape. It then lists the keys that it did not expect, so one of those gives the cause.
        if prefix:
            destination[prefix[:-1]] = torch.zeros(1, dtype=torch.uint8)
        destination[prefix + self._LABEL] = torch.ones(1, dtype=torch.uint8)
        destination.update(to_state(self.packed, prefix))

    def _load_from_state_dict(
        self,
        state_dict: dict[str, torch.Tensor],
        prefix: str,
        local_metadata: object,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        state = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        known = (*self._REQUIRED, *self._OPTIONAL, self._LABEL)
        unexpected_keys += [prefix + name for name in state if name not in known]
        if missing := [prefix + name for name in self._REQUIRED if name not in state]:
            missing_keys += missing
        elif (shape := tuple(state["shape"].tolist())) != self.packed.shape:
            error_msgs.append(f"{prefix[:-1]} is {shape} there, but {self.packed.shape} here")
        else:
            try:
                self._hold(_from_state(state, self.packed.context))
            except ValueError as error:
                error_msgs.append(f"{prefix[:-1]}: {error}")

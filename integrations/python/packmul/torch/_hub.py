"""Finding a model's files, on this machine or on the Hugging Face hub."""

import errno
import fnmatch
import re
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
_SHARD = re.compile(r"-\d{5}(-of-\d{5}\.gguf)$")


def first_shard(name: str) -> str:
    return _SHARD.sub(r"-00001\1", name)


def _one_gguf(folder: Path, pattern: str, owner: str) -> Path:
    if (folder / pattern).is_file():
        return folder / pattern
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf"))
    found = {first_shard(name) for name in fnmatch.filter(names, pattern) if "mmproj" not in name}
    if not found:
        raise FileNotFoundError(errno.ENOENT, f"{owner} has no GGUF file named", pattern)
    if len(found) > 1:
        raise ValueError(f"{owner} has several models; pass one as gguf_file: {sorted(found)}")
    return folder / found.pop()


def _has_weights(folder: Path) -> bool:
    return any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin"))


def _download(name: str, subfolder: str, gguf_file: str | None, options: dict[str, Any]) -> Path:
    """Only the model's own files: a repository may also hold ONNX, or the model in another form."""

    def fetch(*patterns: str, but: tuple[str, ...]) -> Path:
        wanted, others = (
            [(Path(subfolder) / each).as_posix() for each in p] for p in (patterns, but)
        )
        return Path(
            snapshot_download(name, allow_patterns=wanted, ignore_patterns=others, **options)
        )

    if gguf_file:
        return fetch(_SHARD.sub(r"-?????\1", gguf_file), but=("*mmproj*",))
    folder = fetch("*.json", "*.py", "*.safetensors", but=("*/*", "consolidated*"))
    if not _has_weights(folder / subfolder):
        fetch("pytorch_model*.bin", but=("*/*",))
    if not _has_weights(folder / subfolder):
        raise FileNotFoundError(
            f"{name} has neither safetensors nor PyTorch's weights. For a repository of GGUF "
            'files, say which one you want, such as gguf_file="*Q4_K_M*"'
        )
    return folder


def locate(path_or_name: str, gguf_file: str | None, options: dict[str, Any]) -> Path:
    """A GGUF file or a model's folder. It takes the options that are about the hub."""
    for_hub = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    path, subfolder = Path(path_or_name).expanduser(), options.pop("subfolder", "")
    if path.is_file():
        return path.parent if path.suffix in (".safetensors", ".json") else path
    if not path.exists():
        if path.suffix == ".gguf" or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", path_or_name):
            raise FileNotFoundError(errno.ENOENT, "No such file or folder", path_or_name)
        path = _download(path_or_name, subfolder, gguf_file, for_hub)
    folder: Path = path / subfolder
    if gguf_file or (not _has_weights(folder) and any(folder.glob("*.gguf"))):
        return _one_gguf(folder, gguf_file or "*", path_or_name)
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(
            errno.ENOENT, "A model needs this file", str(folder / "config.json")
        )
    return folder

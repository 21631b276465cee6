"""The library's own files: tensors and JSON in one safetensors file, written atomically."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

if TYPE_CHECKING:
    from torch import Tensor

PathLike = str | os.PathLike[str]

FORMAT_VERSION = 1


def check_writable(path: PathLike) -> Path:
    """Fail before the work, and not after it."""
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"the folder {path.parent} cannot be written to")
    return path


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A new file that takes the place of `path` only once it is whole."""
    path = check_writable(path).resolve()
    partial = path.with_name(f".{uuid4().hex}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def digest(text: str, tensors: Iterable["Tensor"]) -> str:
    """The SHA-256 of a text and of the bytes of some tensors."""
    import torch

    result = hashlib.sha256(text.encode())
    for tensor in tensors:
        flat = tensor.detach().cpu().contiguous().reshape(-1)
        result.update(flat.view(torch.uint8).numpy().data)
    return result.hexdigest()


def write_file(path: PathLike, kind: str, content: Any, tensors: Mapping[str, "Tensor"]) -> None:
    from safetensors.torch import save

    plain = {name: tensors[name].detach().cpu().contiguous().clone() for name in sorted(tensors)}
    text = json.dumps(content)
    metadata = {
        "format": f"pyro_mcd {kind}",
        "format_version": str(FORMAT_VERSION),
        "content": text,
        "sha256": digest(text, plain.values()),
    }
    with replacing(path) as partial:
        partial.write_bytes(save(plain, metadata))


def read_file(path: PathLike, kind: str) -> tuple[Any, dict[str, "Tensor"]]:
    from safetensors import SafetensorError, safe_open

    Path(path).open("rb").close()  # Its errors name the file and the cause.
    try:
        with safe_open(os.fspath(path), "pt") as file:
            metadata = file.metadata() or {}
            _check_format(path, kind, metadata)
            tensors = {name: file.get_tensor(name).clone() for name in sorted(file.keys())}
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a pyro_mcd {kind} ({error})") from error
    text = metadata.get("content", "")
    if digest(text, tensors.values()) != metadata.get("sha256"):
        raise ValueError(f"{path} is damaged: its contents do not match their checksum")
    return json.loads(text), tensors


def _check_format(path: PathLike, kind: str, metadata: Mapping[str, str]) -> None:
    found, version = metadata.get("format", ""), metadata.get("format_version", "")
    if not found.startswith("pyro_mcd ") or not version.isdecimal():
        raise ValueError(f"{path} is from another program, and is not a pyro_mcd {kind}")
    if int(version) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, which is newer than this release's "
            f"{FORMAT_VERSION}; upgrade pyro_mcd"
        )
    if found != f"pyro_mcd {kind}":
        raise ValueError(f"{path} is a {found}, not a {kind}")

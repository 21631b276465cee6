"""The library's own files: tensors and JSON in one safetensors file, written atomically."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from pyro_mcd._utils.plain import digest
from pyro_mcd._utils.writing import PathLike, replacing
from pyro_mcd.io.migrations import FORMAT_VERSION, migrate


def write_file(path: PathLike, kind: str, content: Any, tensors: Mapping[str, Tensor]) -> None:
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


def read_file(path: PathLike, kind: str, *context: Any) -> tuple[Any, dict[str, Tensor]]:
    """In today's format, whichever it was written in. `context` goes to the migrations."""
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
    content = json.loads(text)
    migrate(kind, int(metadata["format_version"]), content, tensors, *context)
    return content, tensors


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

"""Building the kernels, once for each source, compiler and CPU."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from pyro_mcd._utils.notices import notify
from pyro_mcd._utils.writing import replacing
from pyro_mcd.inference.engine.code_cache import is_private, private_cache
from pyro_mcd.inference.engine.native.formulas import FORMULAS

_SOURCE = Path(__file__).with_name("kernels.cpp")
_FLAGS = ["-std=c++17", "-O2", "-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math"]
_FLAGS += ["-fpeel-loops", "-ffp-contract=fast", "-shared", "-fPIC"]
_X86_FLAGS = ["-march=native", "-mprefer-vector-width=512"]


@functools.cache
def kernels() -> Any:
    """The functions of kernels.cpp, or None, with one notice, if they cannot be built here."""
    if os.name != "posix":
        return None
    try:
        return build()
    except (OSError, subprocess.CalledProcessError) as error:
        # A compiler first lists the files that include the faulty one.
        lines = str(getattr(error, "stderr", None) or error).splitlines()
        cause = next((line[line.index("error") :] for line in lines if "error:" in line), lines[0])
        notify(
            "No C++ compiler could be used, so the work is slower. It needs g++ or clang, and a "
            f"temporary folder to write to: {cause[:200]}"
        )
        return None


def build() -> ctypes.CDLL:
    """By the command in `CXX`, which may have flags of its own."""
    listed = " ".join(f"X({expression})" for expression in FORMULAS.values())
    command = [*shlex.split(os.environ.get("CXX", "c++")), *_FLAGS, f"-DFORMULAS(X)={listed}"]
    if platform.machine() == "x86_64":
        libc, version = platform.libc_ver()
        has_vector_maths = libc == "glibc" and [*map(int, version.split(".")[:2])] >= [2, 35]
        command += _X86_FLAGS + ["-DVECTOR_MATHS"] * has_vector_maths
    library = _kept_or_built(command)
    address, number = ctypes.c_void_p, ctypes.c_long
    library.run.argtypes = [address, number, address, number, number, number, address]
    library.run.restype = ctypes.c_bool
    library.draw.argtypes = [address, number, number, address, number, address, number, address]
    library.draw.restype = None
    return library


def _kept_or_built(command: list[str]) -> ctypes.CDLL:
    # The compiler's own macros give its version, and each feature of the CPU that it builds for.
    macros = _run(*command, "-E", "-dM", "-x", "c++", os.devnull)
    sources = [path.read_bytes() for path in (_SOURCE, *sorted(_SOURCE.parent.glob("*.h")))]
    key = repr((command, sorted(macros.splitlines()), platform.libc_ver(), sources))
    name = f"kernels-{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"
    with suppress(OSError):
        if is_private(kept := private_cache() / name):
            return ctypes.CDLL(str(kept))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        _run(*command, "-o", str(path), str(_SOURCE), "-lm")
        with suppress(OSError), replacing(private_cache() / name) as draft:
            draft.chmod(0o600)
            draft.write_bytes(path.read_bytes())
        return ctypes.CDLL(str(path))


def _run(*command: str) -> str:
    return subprocess.run(command, text=True, capture_output=True, check=True).stdout

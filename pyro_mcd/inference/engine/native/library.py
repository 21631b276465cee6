"""Building the kernels, once in each process."""

import ctypes
import functools
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from pyro_mcd._utils.notices import notify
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
        cause = getattr(error, "stderr", None) or error
        notify(
            "No C++ compiler could be used, so the work is slower. It needs g++ or clang, and a "
            f"temporary folder to write to: {str(cause).strip()[:200]}"
        )
        return None


def build() -> ctypes.CDLL:
    """By the command in `CXX`, which may have flags of its own."""
    listed = " ".join(f"X({expression})" for expression in FORMULAS.values())
    flags = [*_FLAGS, f"-DFORMULAS(X)={listed}"]
    if platform.machine() == "x86_64":
        libc, version = platform.libc_ver()
        has_vector_maths = libc == "glibc" and [*map(int, version.split(".")[:2])] >= [2, 35]
        flags += _X86_FLAGS + ["-DVECTOR_MATHS"] * has_vector_maths
    # A folder of this process's own, so that no one else's code can be loaded from it.
    with tempfile.TemporaryDirectory() as folder:
        path, compiler = Path(folder, "kernels.so"), shlex.split(os.environ.get("CXX", "c++"))
        command = [*compiler, *flags, "-o", str(path), str(_SOURCE), "-lm"]
        subprocess.run(command, text=True, capture_output=True, check=True)
        library = ctypes.CDLL(str(path))
    address, number = ctypes.c_void_p, ctypes.c_long
    library.run.argtypes = [address, number, address, number, number, number, address]
    library.run.restype = ctypes.c_bool
    library.draw.argtypes = [address, number, number, address, number, address, number, address]
    library.draw.restype = None
    return library

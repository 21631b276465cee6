"""Building the kernels, once in each process."""

import ctypes
import functools
import os
import platform
import subprocess
import tempfile
from importlib import resources
from pathlib import Path
from typing import Any

from pyro_mcd.inference.engine.native.formulas import FORMULAS

_FLAGS = ["-std=c++17", "-O2", "-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math"]
_FLAGS += ["-fpeel-loops", "-ffp-contract=fast", "-shared", "-fPIC", "-w"]
_X86_FLAGS = ["-march=native", "-mprefer-vector-width=512"]


@functools.cache
def kernels() -> Any:
    """The function `run` of kernels.cpp, or None if it cannot be built here."""
    if os.name != "posix":
        return None
    source = resources.files(__package__).joinpath("kernels.cpp").read_text(encoding="utf-8")
    listed = " ".join(f"X({expression})" for expression in FORMULAS.values())
    flags = [*_FLAGS, f"-DFORMULAS(X)={listed}"]
    if platform.machine() == "x86_64":
        libc, version = platform.libc_ver()
        has_vector_maths = libc == "glibc" and [*map(int, version.split(".")[:2])] >= [2, 35]
        flags += _X86_FLAGS + ["-DVECTOR_MATHS"] * has_vector_maths
    # A folder of this process's own, so that no one else's code can be loaded from it.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernels.so")
        command = [os.environ.get("CXX", "c++"), *flags, "-o", str(path), "-x", "c++", "-", "-lm"]
        try:
            subprocess.run(command, input=source, text=True, capture_output=True, check=True)
            run = ctypes.CDLL(str(path)).run
        except (OSError, subprocess.CalledProcessError):
            return None
    address, number = ctypes.c_void_p, ctypes.c_long
    run.argtypes, run.restype = [address, number, address, number, number, address], None
    return run

"""Where compiled code is kept. Whoever can write to that folder can run code as the user."""

import os
import stat
import sys
from pathlib import Path


def private_cache() -> Path:
    """This library's folder in the user's cache, or an `OSError` if it is not theirs alone."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    folder = Path(home, "pyro_mcd")
    if folder.is_absolute():
        for each in (folder.parent, folder):
            each.mkdir(0o700, exist_ok=True)
        if is_private(folder):
            return folder
    raise PermissionError(f"{folder} is not private")


def is_private(path: Path) -> bool:
    """Whether no other user can change it, or put something else in its place."""
    if sys.platform == "win32":
        return True  # There, each user has a temporary folder of their own.
    path, real = path.absolute(), path.resolve()
    for each in {path, *path.parents, real, *real.parents}:
        mode = each.stat().st_mode
        # In a sticky folder such as /tmp, others can add files, but cannot replace the user's.
        is_open = mode & 0o022 and (each in (path, real) or not mode & stat.S_ISVTX)
        if is_open or each.lstat().st_uid not in (0, os.getuid()):
            return False
    return True

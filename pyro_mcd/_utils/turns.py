"""Threads take turns, because Pyro's handler stack and torch's generators belong to the process."""

import inspect
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

T = TypeVar("T", bound=type)

# Whoever waits for `_running` holds `_next_in_line`, so a thread that has just let go cannot
# jump the queue.
_running, _next_in_line = threading.RLock(), threading.Lock()
_this_thread = threading.local()


def _wait_for_turn() -> None:
    with _next_in_line:
        _running.acquire()


@contextmanager
def in_turn() -> Iterator[None]:
    """Run while no other thread is in the library. It nests, and also serves as a decorator."""
    if getattr(_this_thread, "has_turn", False):
        yield
        return
    _wait_for_turn()
    try:
        _this_thread.has_turn = True
        yield
    except Exception as error:
        if _is_due_to_a_fork(error):
            raise RuntimeError(
                "this process was forked on a machine with a GPU, after which torch can use "
                'neither CUDA nor gradients. Start processes with "spawn" or "forkserver".'
            ) from error
        raise
    finally:
        _this_thread.has_turn = False
        _running.release()


def _is_due_to_a_fork(error: BaseException) -> bool:
    """Torch's own error may be obscure, or have been taken for a fault in the user's network."""
    while error.__cause__:
        error = error.__cause__
    is_torchs = type(error) in (RuntimeError, torch.AcceleratorError)
    return is_torchs and (torch.cuda._is_in_bad_fork() or "fork-based" in str(error))


def yield_to_threads() -> None:
    """Let waiting threads go first. Call it only where no global state is changed."""
    if _next_in_line.locked() and getattr(_this_thread, "has_turn", False):
        _running.release()
        try:
            _wait_for_turn()
        except KeyboardInterrupt:
            _wait_for_turn()  # What has been trained is still to be put together.
            raise


def takes_turns(cls: T) -> T:
    """Make every public method and property of a class run `in_turn`."""
    for name, member in list(vars(cls).items()):
        if name.startswith("_"):
            continue
        if isinstance(member, property) and member.fget is not None:
            setattr(cls, name, member.getter(in_turn()(member.fget)))
        elif inspect.isfunction(member):
            setattr(cls, name, in_turn()(member))
    return cls


def _after_fork() -> None:
    """OpenMP's workers do not survive a fork, and torch would wait for them for ever."""
    torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):  # Windows does not fork.
    os.register_at_fork(after_in_child=_after_fork)

"""Threads take turns, because Pyro's handler stack and torch's generators belong to the process."""

import gc
import inspect
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TypeVar

import torch
from pyro.poutine.runtime import _PYRO_STACK

T = TypeVar("T", bound=type)

# Whoever waits for `_running` holds `_next_in_line`, so a thread that has just let go cannot
# jump the queue.
_running, _next_in_line = threading.RLock(), threading.Lock()
_this_thread = threading.local()
# How long `fork` waits for its turn. The thread that has the turn may be waiting for the fork.
FORK_PATIENCE_SECONDS = 2.0
# What puts back each change to a model that is under way, for a child that could not wait.
UNDO: dict[object, Callable[[], None]] = {}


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
    finally:
        _this_thread.has_turn = False
        _running.release()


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


def _before_fork() -> None:
    """Wait for a turn, so that the child inherits no other thread's half-done work."""
    _this_thread.forks_in_turn = _running.acquire(blocking=False)
    if not _this_thread.forks_in_turn and _next_in_line.acquire(timeout=FORK_PATIENCE_SECONDS):
        try:
            _this_thread.forks_in_turn = _running.acquire(timeout=FORK_PATIENCE_SECONDS)
        finally:
            _next_in_line.release()


def _after_fork_in_parent() -> None:
    if _this_thread.forks_in_turn:
        _running.release()


def _after_fork_in_child() -> None:
    """The other threads are gone, and will never release their locks or leave their handlers."""
    global _running, _next_in_line
    _running, _next_in_line = threading.RLock(), threading.Lock()
    if getattr(_this_thread, "has_turn", False):
        _running.acquire()
    if not _this_thread.forks_in_turn:
        _PYRO_STACK.clear()
        while UNDO:
            UNDO.popitem()[1]()
        # Before Python 3.12, a cached property holds a lock while it is being computed.
        for cached in (each for each in gc.get_objects() if type(each) is cached_property):
            vars(cached)["lock"] = threading.RLock()
    # OpenMP's workers are gone too, and torch would wait for them for ever.
    torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):  # Windows does not fork.
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )

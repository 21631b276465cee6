"""A hand-written model's plates."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pyro.poutine.runtime import _DIM_ALLOCATOR
from pyro.poutine.subsample_messenger import SubsampleMessenger


@contextmanager
def whole_plates() -> Iterator[None]:
    """Plates ignore `subsample_size`. No handler can do this: Pyro checks the length afterwards."""
    original = SubsampleMessenger._subsample

    def whole(name: str, size: int | None = None, _: Any = None, *rest: Any) -> Any:
        return original(name, size, None, *rest)

    SubsampleMessenger._subsample = staticmethod(whole)
    try:
        yield
    finally:
        SubsampleMessenger._subsample = staticmethod(original)


@contextmanager
def apart_from_plates() -> Iterator[None]:
    """Frees the names and axes of enclosing plates, which `poutine.block` leaves taken."""
    taken, _DIM_ALLOCATOR._stack = _DIM_ALLOCATOR._stack, []
    try:
        yield
    finally:
        _DIM_ALLOCATOR._stack = taken


def axis_names(site: Mapping[str, Any], shape: tuple[int, ...], event_dims: int) -> list[str]:
    """For a value of this shape: its plates' names, and for other axes the site's own."""
    frames = [frame for frame in site["cond_indep_stack"] if frame.vectorized]
    # Unless it is told otherwise, `pyro.deterministic` takes its whole value for one event.
    choices = range(event_dims + 1) if site["infer"].get("_deterministic") else [event_dims]
    plates: dict[int, str] = {}
    for events in choices:
        places = {len(shape) - events + frame.dim: frame for frame in frames}
        found = {at: f.name for at, f in places.items() if at >= 0 and f.size in (-1, shape[at])}
        plates = max(plates, found, key=len)
    # ArviZ and this library keep these names for axes of their own.
    plates = {at: name + "_" * (name in ("chain", "draw")) for at, name in plates.items()}
    return [plates.get(axis, f"{site['name']}_dim_{axis}") for axis in range(len(shape))]

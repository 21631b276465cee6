"""How a dense output, such as an image or a sequence, lines up with its target."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

# The code of a label that plays no part, as in torch's `cross_entropy`. For numbers it is NaN.
IGNORED = -100


class Layout(NamedTuple):
    """A network gives `width` numbers for each element of a target that has `axes` beyond its rows.

    Attributes:
        axis: the negative axis of the output along which they lie, or None if there is just one.
        shares_axis: whether the target has that axis too, as with means and then log scales.
    """

    axes: int
    width: int = 1
    axis: int | None = None
    shares_axis: bool = False

    @classmethod
    def of(
        cls,
        output: Sequence[int],
        target: Sequence[int] | None,
        width: int | None,
        axis: int | None,
    ) -> "Layout":
        """From the two shapes. `width` is None for classes, and `axis` is the user's, if any."""
        output = tuple(output)
        if axis is not None and not 0 < axis % len(output) == axis + len(output) * (axis < 0):
            raise ValueError(f"class_axis is {axis}, but the network gives the shape {output}")
        if width == 1 and axis is None and output[1:] == tuple(target or output)[1:]:
            return cls(len(output) - 1)
        places = range(1, len(output)) if axis is None else [axis % len(output)]
        found = [layout for place in places if (layout := cls._along(place, output, target, width))]
        # Torch puts channels first, and token models last. Nothing common puts them between.
        found = [each for each in found if each.axis in (-1, 1 - len(output))] or found
        if not found:
            needs = "a logit for each class" if width is None else f"{width} number(s)"
            raise ValueError(
                f"the network gives the shape {output}, and y has {tuple(target or ())}. The "
                f"likelihood needs {needs} for each element of y, with rows along the first axis."
            )
        # An axis of length one may stand anywhere.
        if len(found) > 1 and found[0].width > 1:
            raise ValueError(
                f"the network gives the shape {output}, which leaves in doubt where the classes, "
                "or means and scales, lie: pass class_axis=1 for (N, C, ...) or -1 for (N, ..., C)"
            )
        return found[0]

    @classmethod
    def _along(
        cls, place: int, output: tuple[int, ...], target: Sequence[int] | None, width: int | None
    ) -> "Layout | None":
        rest, size, axis = output[1:place] + output[place + 1 :], output[place], place - len(output)
        if target is None or tuple(target[1:]) == rest:
            return cls(len(rest), size, axis) if width in (None, size) else None
        if len(target) != len(output) or (*target[1:place], *target[place + 1 :]) != rest:
            return None
        fits = target[place] == 1 < size if width is None else size == width * target[place]
        return cls(len(rest) + 1, width or size, axis, True) if fits else None

    def by_element(self, output: Tensor) -> Tensor:
        """Of shape (..., rows, *target, width)."""
        if self.axis is None:
            return output.unsqueeze(-1)
        if not self.shares_axis:
            return output.movedim(self.axis, -1)
        return output.unflatten(self.axis, (self.width, -1)).movedim(self.axis - 1, -1)

    def as_output(self, by_element: Tensor) -> Tensor:
        """The inverse of `by_element`."""
        if self.axis is None:
            return by_element.squeeze(-1)
        if not self.shares_axis:
            return by_element.movedim(-1, self.axis)
        return by_element.movedim(-1, self.axis - 1).flatten(self.axis - 1, self.axis)


def is_observed(y: Tensor) -> Tensor:
    return ~y.isnan() if y.is_floating_point() else y != IGNORED


def has_target(y: Tensor) -> Tensor:
    """For each row, whether any of its target is observed."""
    return is_observed(y).reshape(len(y), -1).any(1)


def cut_to(y: Tensor, shape: Sequence[int]) -> Tensor:
    """Targets that are padded to a loader's longest batch, cut to the `shape` of this one."""
    if y.shape == tuple(shape):
        return y
    part = y[tuple(map(slice, shape))] if y.dim() == len(shape) else y
    if part.shape != tuple(shape) or is_observed(part).sum() != is_observed(y).sum():
        raise ValueError(
            f"y has elements of the shape {tuple(y.shape[1:])}, but the network gives "
            f"{tuple(shape[1:])}. Pad shorter targets at their ends with {IGNORED}, or NaN."
        )
    return part

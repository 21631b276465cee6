"""The user's rows in the types that they came in, to be handed to the user's own code."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from torch import Tensor

from pyro_mcd._utils.notices import collected_notices
from pyro_mcd.data.arrays import Array, is_several
from pyro_mcd.data.pairing import rows_of, split_off, without_target
from pyro_mcd.data.tables.missing import as_codes, without_codes


class AsGiven(NamedTuple):
    x: Any
    y: Any

    @classmethod
    def of(cls, x: Any, y: Any, **about: Any) -> Self:
        """With gaps for the missing codes, and only inputs in x. The keywords are `fit`'s."""
        x = split_off(split_off(x, about.get("groups"))[0], about.get("sample_weight"))[0]
        codes = as_codes(about.get("missing"))
        x, y = split_off(without_codes(x, codes), y)
        y = without_codes(y, codes)
        with collected_notices():  # Reading the rows has said it already.
            return cls(without_target(x, y), y)

    def take(self, positions: Array) -> "AsGiven":
        return AsGiven(_at(self.x, positions), _at(self.y, positions))


def _at(values: Any, positions: Array) -> Any:
    if isinstance(values, Mapping):
        return {key: _at(part, positions) for key, part in values.items()}
    if is_several(values):
        return tuple(_at(part, positions) for part in values)
    return values[positions] if isinstance(values, Tensor) else rows_of(values, positions)

"""Checks of scalar arguments, each naming the argument that is wrong."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def check_rate(name: str, value: Any) -> float:
    if not (_is_number(value) and 0 <= value < 1):
        raise ValueError(
            f"{name} is the probability of dropping a row and must be in [0, 1), got {value!r}"
        )
    return float(value)


def check_fraction(name: str, value: Any) -> float:
    if not (_is_number(value) and 0 < value < 1):
        raise ValueError(f"{name} must be between 0 and 1, such as 0.9, got {value!r}")
    return float(value)


def check_positive(name: str, value: Any) -> float:
    if not (_is_number(value) and 0 < value < math.inf):
        raise ValueError(f"{name} must be a positive, finite number, got {value!r}")
    return float(value)


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    if not (_is_number(value) and isinstance(value, Integral) and int(value) >= minimum):
        raise ValueError(f"{name} must be a whole number of at least {minimum}, got {value!r}")
    return int(value)


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_known(name: str, given: Collection[str], known: Collection[str]) -> None:
    """Refuse a per-site setting for a site that does not exist, which would go unused."""
    if unknown := [site for site in given if site not in known]:
        raise ValueError(f"{name} names unknown sites {unknown}; the sites are {list(known)}")


def check_share(name: str, value: Any) -> None:
    if not (_is_number(value) and 0 <= value <= 1):
        raise ValueError(f"{name} is a share of the steps, in [0, 1], got {value!r}")

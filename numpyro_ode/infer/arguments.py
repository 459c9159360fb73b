"""Checks of an engine's arguments."""

import numbers
from typing import Any

from numpyro_ode.infer.importance import FEWEST_DRAWS

LARGEST_RESULT = 32e9


def check_counts(**counts: tuple[Any, int]) -> None:
    """Each keyword is a value and the least that it may be."""
    for name, (value, least) in counts.items():
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
            raise ValueError(
                f"`{name}` must be an integer of at least {least}, but it is {value!r}."
            )


def check_optional_counts(**counts: tuple[Any, int]) -> None:
    """The same where None stands for a default."""
    check_counts(**{name: pair for name, pair in counts.items() if pair[0] is not None})


def check_approximation(seed: int, draws: int, starts: int | None) -> None:
    """For an engine that may make no draws, and judges those that it makes by their weights."""
    check_counts(seed=(seed, 0), draws=(draws, FEWEST_DRAWS if draws else 0))
    check_optional_counts(starts=(starts, 1))


def check_result_size(draws: int, width: int) -> None:
    if (size := 8 * int(draws) * width) > LARGEST_RESULT:
        raise ValueError(
            f"The result would take about {size / 1e9:,.0f} GB, and the limit is "
            f"{LARGEST_RESULT / 1e9:.0f} GB. Ask for fewer `draws`, or record smaller sites."
        )

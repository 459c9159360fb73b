"""Refuse a matrix that won't fit, before any of it is allocated."""

# A Laplace gradient holds about ten arrays of this size at once: 8 GB in float64.
MOST_ENTRIES = 10**8


class TooLargeError(MemoryError):
    """A matrix, or its factor, has more than `MOST_ENTRIES` entries."""


def require(entries: int, what: str) -> None:
    if entries > MOST_ENTRIES:
        raise TooLargeError(
            f"{what} needs at least {entries:,} entries, and the limit is {MOST_ENTRIES:,}."
        )

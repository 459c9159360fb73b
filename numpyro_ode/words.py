"""Naming a model's entries in labels and messages."""

from collections.abc import Iterable, Mapping

import numpy as np


def label(name: str, index: Iterable[int]) -> str:
    """A name such as `eta[3, 0]`."""
    subscript = ", ".join(map(str, index))
    return f"{name}[{subscript}]" if subscript else name


def in_words(names: Iterable[str], most: int = 6) -> str:
    """A list such as "a, b and c", cut short after `most` names."""
    words = list(names)
    if len(words) > most + 1:
        words[most:] = [f"{len(words) - most} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def describe(masks: Mapping[str, np.ndarray]) -> str:
    """The entries that a mask for each site picks, in words."""
    return in_words(label(name, at) for name, mask in masks.items() for at in np.argwhere(mask))

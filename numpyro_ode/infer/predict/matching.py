"""Which entries of a model's unknowns, under new data, are those that a fit has estimated."""

import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from numpyro_ode.infer.layout import Site
from numpyro_ode.infer.results import Result


class Unknown(NamedTuple):
    site: Site
    joint_axes: int
    """How many of the last axes hold entries that are not independent under the prior."""
    is_scanned: bool


class Known(NamedTuple):
    """A site's draws in its new shape. Where `mask` is false they are only padding."""

    draws: Float[np.ndarray, "draws ..."]
    mask: Bool[np.ndarray, "..."]


class Matcher:
    """Matches each axis by the labels in `coords`, or by the subjects' IDs, or else by position."""

    def __init__(
        self,
        result: Result,
        ids: np.ndarray | None,
        coords: Mapping[str, Any],
        subject_dims: Collection[str],
        new: Collection[str],
    ) -> None:
        self._result, self._coords, self._subject_dims, self._new = (
            result,
            coords,
            subject_dims,
            new,
        )
        self._subjects = None
        if ids is not None and result.ids is not None:
            places = _places(result.ids, ids)
            if not np.array_equal(places, np.arange(len(result.ids))):
                self._subjects = len(result.ids), places

    def known(self, name: str, unknown: Unknown) -> Known | None:
        """None for a site that is to be drawn afresh."""
        site, axes = unknown.site, self._result.axes(name)
        was_observed = self._result.find("observed_data", name) is not None
        if was_observed or {name, *site.plates, *axes} & set(self._new):
            return None
        draws = self._result.draws(name)
        if len(axes) != len(site.shape):
            raise ValueError(
                f"Site '{name}' has shape {site.shape}, but in the result {draws.shape[1:]}."
            )
        masks = []
        for axis, (dim, labels) in enumerate(axes.items()):
            places = self._match(name, dim, labels, site.shape[axis], site.plates[axis] is not None)
            masks.append(places >= 0)
            if not masks[-1].any():
                return None
            is_step = unknown.is_scanned and axis == 0
            is_joint = axis >= len(axes) - unknown.joint_axes
            is_forecast = np.array_equal(places[masks[-1]], np.arange(masks[-1].sum())) and (
                np.all(masks[-1][:-1] >= masks[-1][1:])
            )
            if not masks[-1].all() and (is_joint or (is_step and not is_forecast)):
                raise ValueError(
                    f"The entries of site '{name}' depend on each other along '{dim}', so new ones "
                    "cannot be drawn beside the known. Sample independent increments instead, or "
                    f"draw them all afresh with `new=['{name}']`."
                )
            if not np.array_equal(places, np.arange(len(labels))):
                draws = np.take(draws, np.maximum(places, 0), axis=axis + 1)
        return Known(draws, functools.reduce(np.logical_and.outer, masks, np.array(True)))

    def _match(self, name: str, dim: str, old: np.ndarray, size: int, in_plate: bool) -> np.ndarray:
        """The place in the result of each entry along an axis, or -1."""
        if dim in self._coords:
            if len(places := _places(old, self._coords[dim])) != size:
                raise ValueError(f"`coords` gives {dim!r} {len(places)} labels, not {size}.")
            return places
        if self._subjects and (len(old), size) == (self._subjects[0], len(self._subjects[1])):
            if dim in self._subject_dims or len(old) != size:
                return self._subjects[1]
            has_subjects = self._result.has_any(self._subject_dims)
            if not (in_plate and has_subjects):
                raise ValueError(
                    f"The table's subjects are not those of the fit, and axis '{dim}' of site "
                    f"'{name}' may or may not run over them. If it does, pass "
                    f"`subject_dims=['{dim}']`. If not, give its labels in `coords`."
                )
        if len(old) != size:
            raise ValueError(
                f"Axis '{dim}' of site '{name}' has {size} entries, but in the result {len(old)}. "
                f"Say which is which with `coords={{'{dim}': labels}}`: those that the result "
                f"lacks are new. Or draw them all afresh with `new=['{name}']`."
            )
        return np.arange(size)


def _places(old: Any, new: Any) -> np.ndarray:
    """Labels are compared as text, since one ID with a letter makes text of all the others."""
    index, labels = (pd.Index(np.asarray(each).astype(str)) for each in (old, new))
    # A file of numeric IDs loses their leading zeros.
    index, labels = (each.str.replace(r"^0+(?=\d+$)", "", regex=True) for each in (index, labels))
    if np.array_equal(index, labels):
        return np.arange(len(index))
    if not index.is_unique:
        raise ValueError(f"The result has the label {index[index.duplicated()][0]!r} twice.")
    return index.get_indexer(labels)

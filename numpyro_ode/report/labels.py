"""Names for the axes of a model's sites, checked before any long work."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

SAMPLE_DIMS = ("chain", "draw")
# The axis of a marginal model's independent groups of latents.
GROUP = "latent_group"


class Labels(NamedTuple):
    """The dimensions of each site, and the coordinates of those dimensions that have any."""

    dims: dict[str, list[str]]
    coords: dict[str, np.ndarray]


def stored_name(name: str) -> str:
    """A name that a `DataTree` can hold. There `/`, which `handlers.scope` inserts, is a path."""
    return name.replace("/", ".")


def label_axes(
    shapes: Mapping[str, tuple[int, ...]],
    plates: Mapping[str, Sequence[str | None]],
    dims: Mapping[str, Sequence[str] | str] | None,
    coords: Mapping[str, Any] | None,
) -> Labels:
    """Name each axis as `dims` says, or else after its plate, or else after its site.

    A list in `dims` names all of a site's axes, or just those that lie in no plate.
    """
    dims, coords = dims or {}, coords or {}
    if unknown := [name for name in dims if name not in shapes]:
        raise ValueError(f"`dims` names {unknown}, but the model's sites are {list(shapes)}.")
    taken = [*SAMPLE_DIMS, *map(stored_name, shapes)]
    if clashes := {name for name in set(taken) if taken.count(name) > 1}:
        raise ValueError(f"The name {clashes.pop()!r} is taken in the result. Rename that site.")

    sizes: dict[str, int] = {}
    named = {}
    for name in sorted(shapes, key=lambda name: name not in dims):
        axes = _given_axes(name, shapes[name], plates[name], dims.get(name))
        for i, (axis, size) in enumerate(zip(axes, shapes[name], strict=True)):
            usable = axis and axis not in [*taken, *axes[:i]] and sizes.get(axis, size) == size
            if not usable and axis and axis != stored_name(plates[name][i] or ""):
                raise ValueError(
                    f"`dims` gives {axis!r} to axis {i} of '{name}', of length {size}, but that "
                    "name already belongs to a site, to another of its axes or to another length."
                )
            axes[i] = axis if usable else f"{stored_name(name)}_dim_{i}"
            sizes[axes[i]] = size
        named[name] = axes

    values = {stored_name(dim): np.asarray(labels) for dim, labels in coords.items()}
    for dim, labels in values.items():
        if dim not in sizes:
            raise ValueError(f"`coords` names {dim!r}, but the dimensions are {list(sizes)}.")
        if labels.shape != (sizes[dim],):
            raise ValueError(
                f"`coords` gives {dim!r} labels of shape {labels.shape}, but it has length "
                f"{sizes[dim]}."
            )
    # netCDF has no type for Python objects, which is how pandas hands over text.
    return Labels(named, {d: v.astype(str) if v.dtype == object else v for d, v in values.items()})


def _given_axes(
    name: str,
    shape: tuple[int, ...],
    plates: Sequence[str | None],
    given: Sequence[str] | str | None,
) -> list[str]:
    if given is None:
        return [stored_name(plate or "") for plate in plates]
    given = [given] if isinstance(given, str) else list(given)
    if len(given) == len(shape):
        return [stored_name(axis) for axis in given]
    if len(given) == list(plates).count(None):
        return [stored_name(plate or given.pop(0)) for plate in plates]
    raise ValueError(f"`dims` gives '{name}' the axes {given}, but its shape is {shape}.")

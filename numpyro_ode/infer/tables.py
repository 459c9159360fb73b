"""The event tables among a model's data: their subjects' IDs, and their censoring."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from numpyro_ode.infer import runs
from numpyro_ode.infer.data import Data
from numpyro_ode.infer.layout import Site
from numpyro_ode.infer.warn import warn
from numpyro_ode.ode import Design
from numpyro_ode.sites.fingerprint import fingerprint

SUBJECT = "subject"
ID = "subject_id"


def subject_ids(data: Data) -> np.ndarray | None:
    """Those of the event tables among the model's arguments, if there are any and they agree."""
    found = {leaf.ids for leaf in jax.tree.leaves(data.arguments(), _is_table) if _is_table(leaf)}
    return np.array(found.pop()) if len(found) == 1 else None


def with_subjects(
    coords: Mapping[str, Any] | None, ids: np.ndarray | None, sites: Mapping[str, Site]
) -> dict[str, Any]:
    """`coords`, with the IDs as the labels of a plate named "subject"."""
    sizes = {
        size
        for site in sites.values()
        for plate, size in zip(site.plates, site.shape, strict=True)
        if plate == SUBJECT and site.kind in ("latent", "deterministic", "observed")
    }
    return ({SUBJECT: ids} if ids is not None and sizes == {len(ids)} else {}) | dict(coords or {})


def id_group(ids: np.ndarray | None) -> dict[str, dict[str, tuple]]:
    return {} if ids is None else {"constant_data": {ID: (f"{ID}_dim", ids)}}


def warn_of_ignored_censoring(model: Callable, data: Data) -> None:
    """Warn if the model is the same program whether or not a table's rows are censored."""
    leaves, tree = jax.tree.flatten(data.arguments(), _is_table)
    if not (count := sum(np.count_nonzero(leaf.cens) for leaf in leaves if _is_table(leaf))):
        return

    def program(leaves: list) -> str:
        bound = functools.partial(model, **jax.tree.unflatten(tree, leaves))
        draw = jax.make_jaxpr(lambda key: runs.draw_prior(bound, key, is_marginal=True)[1])
        return fingerprint(draw(jax.ShapeDtypeStruct((2,), np.uint32)))

    plain = [dataclasses.replace(x, cens=0 * x.cens) if _is_table(x) else x for x in leaves]
    if program(leaves) == program(plain):
        warn(
            f"CENS marks {count} observations, but the model does not use the table's `cens`, and "
            "so takes each limit for a measurement. Wrap their distribution, as in "
            "`dist.LeftCensoredDistribution(error, events.cens == 1)`."
        )


def _is_table(node: Any) -> bool:
    # Importing `Events` would load pandas.
    return isinstance(node, Design) and hasattr(node, "ids")

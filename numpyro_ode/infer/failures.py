"""Failures as bit masks: one for each guard, in which bit `status` is set if that occurred."""

from collections.abc import Iterable, Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int

from numpyro_ode.infer.warn import warn
from numpyro_ode.report.labels import SAMPLE_DIMS
from numpyro_ode.sites.failure import guarded_name
from numpyro_ode.status import Status


def bit_masks(statuses: Iterable[ArrayLike]) -> Int[Array, " guards"]:
    masks = [jnp.ravel((1 << jnp.asarray(each)) & ~1) for each in statuses]
    return jnp.array([jnp.bitwise_or.reduce(mask) for mask in masks], jnp.int32)


def causes(masks: np.ndarray) -> list[Status]:
    """The statuses in any of these masks."""
    mask = np.bitwise_or.reduce(np.ravel(masks).astype(int))
    return [status for status in Status if mask >> status & 1]


def tally(
    guards: Sequence[str], masks: Int[np.ndarray, "... guards"]
) -> Iterator[tuple[str, Status, int]]:
    """What failed, in words; why; and how often."""
    for guard, own in zip(guards, np.moveaxis(masks, -1, 0), strict=True):
        for status in causes(own):
            what = f"Site '{guarded_name(guard)}' failed with {status.name}"
            yield what, status, int(np.sum(own >> status & 1))


def warn_of_failures(guards: Sequence[str], masks: np.ndarray, tries: str) -> None:
    for what, status, count in tally(guards, masks):
        warn(
            f"{what} in {count} of {masks.size // len(guards)} {tries}. The posterior is cut off "
            f"wherever it fails. {status.advice}"
        )


def failure_stats(masks: Int[np.ndarray, "chains draws guards"]) -> dict[str, tuple]:
    """The variables that say which causes occurred in each draw."""
    masks = np.bitwise_or.reduce(masks, axis=-1)
    statuses = [status for status in Status if status]
    counts = np.stack([masks >> status & 1 for status in statuses], axis=-1).astype(np.int8)
    names = [status.name for status in statuses]
    return {"failures": ([*SAMPLE_DIMS, "cause"], counts), "cause": ("cause", names)}

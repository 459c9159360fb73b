"""The draws that a run keeps. Each is recorded as it comes, so nothing but the result grows."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from numpyro_ode.infer.density import random_keys
from numpyro_ode.infer.mcmc.nuts import Chain, Draws, Sampler, Settings
from numpyro_ode.infer.mcmc.warmup import shorten_steps
from numpyro_ode.infer.progress import Progress
from numpyro_ode.infer.record import Recorder, Records
from numpyro_ode.infer.rows import Table
from numpyro_ode.infer.warn import warn

# After these many draws of each chain, a rough run starts again with shorter steps.
_REVIEWS = (100, 300, 1000)


class Sampled(NamedTuple):
    """`warmup` counts all the draws of a chain that came before these."""

    records: Records
    draws: Draws
    warmup: int
    target_accept: float


class _Attempt:
    """One go at the draws, with one step size."""

    def __init__(
        self, chains: list[Chain], target_accept: float, count: int, recorder: Recorder
    ) -> None:
        self._recorder, self._target_accept = recorder, target_accept
        self._records, self._draws = Table(len(chains), count), Table(len(chains), count)
        self._rngs = [np.random.default_rng(chain.key) for chain in chains]
        self._warmup = int(chains[0].iteration)
        self.done = np.zeros(len(chains), int)

    def keep(self, chain: int, _: int, draws: Draws) -> None:
        start, size = self.done[chain], len(draws.lp)
        keys = random_keys(self._rngs[chain], size)
        for offset, rows in self._recorder.chunks(draws.position, keys):
            self._records.write(chain, start + offset, rows)
        self._draws.write(chain, start, draws._replace(position=None, whitened=None, gradient=None))
        self.done[chain] += size

    def result(self) -> Sampled:
        columns = self._records.columns, self._draws.columns
        records, draws = jax.tree.map(lambda a: a[:, : self.done.min()], columns)
        draws = draws._replace(lp=records.log_density)
        return Sampled(records, draws, self._warmup, self._target_accept)


def sample(
    sampler: Sampler,
    chains: list[Chain],
    settings: Settings,
    count: int,
    higher_targets: Sequence[float],
    recorder: Recorder,
    bar: Progress,
) -> Sampled:
    """`count` draws of each chain, or after Ctrl-C as many as they all have."""
    attempt = latest = _Attempt(chains, settings.target_accept, count, recorder)
    try:
        for higher in (*higher_targets, None):
            bar.stage("sampling", len(chains) * count)
            for end in sorted({min(review, count) for review in _REVIEWS} | {count}):
                fixed = settings._replace(target_accept=0.0)
                chains = sampler.run(chains, fixed, end - int(attempt.done[0]), attempt.keep)
                latest = attempt
                if higher and end <= _REVIEWS[-1] and _is_rough(attempt.result().draws):
                    bar.stage("warm-up")
                    chains, settings = shorten_steps(sampler, chains, settings, higher)
                    attempt = _Attempt(chains, higher, count, recorder)
                    break
            else:
                break
    except KeyboardInterrupt:
        latest = attempt if attempt.done.all() else latest
        if not (kept := latest.done.min()):
            raise
        warn(f"Interrupted: the result has the first {kept} of {count} draws of each chain.")
    return latest.result()


def _is_rough(draws: Draws) -> bool:
    """Whether the steps are too long somewhere: they diverge, or the chain often cannot leave."""
    stuck = (draws.acceptance_rate < 0.05) & ~draws.failures.any(axis=-1)
    return bool(draws.diverging.any() or stuck.sum() > max(2, 0.005 * stuck.size))

"""BlackJAX's NUTS as one compiled program, which advances a chain by a chunk of draws."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from blackjax.adaptation.step_size import DualAveragingAdaptationState, dual_averaging_adaptation
from blackjax.mcmc import nuts
from blackjax.mcmc.hmc import HMCState
from blackjax.mcmc.integrators import IntegratorState
from jaxtyping import Array

from numpyro_ode.infer.density import KEY, Density, Point
from numpyro_ode.infer.metric import Metric
from numpyro_ode.infer.programs import CORES, fill_rows, in_threads

# A chunk should take about this long, so that the progress bar moves and Ctrl-C is heard.
_CHUNK_SECONDS = 0.2
GAMMA = 0.05


class Chain(NamedTuple):
    """All that a chain's future depends on. How it is cut into chunks makes no difference."""

    point: Point
    key: Any
    iteration: Any
    tuning: DualAveragingAdaptationState

    @classmethod
    def start(cls, point: Point, key: np.ndarray, step_size: float) -> "Chain":
        point = point._replace(failures=point.failures.astype(np.int32))
        return cls(point, key, np.int64(0), None).with_step(step_size)

    def with_step(self, step_size: float) -> "Chain":
        """The chain with its adaptation begun afresh from `step_size`."""
        log_step = np.log(np.float64(step_size))
        tuning = DualAveragingAdaptationState(
            log_step, log_step, np.int64(1), np.float64(0), log_step
        )
        return self._replace(tuning=tuning)

    @property
    def step_size(self) -> float:
        return float(np.exp(self.tuning.log_step_size_avg))


class Draws(NamedTuple):
    """One row for each transition. `failures` covers every leapfrog step, as in `Point`."""

    position: Any
    gradient: Any
    lp: Any
    energy: Any
    acceptance_rate: Any
    step_size: Any
    n_steps: Any
    tree_depth: Any
    diverging: Any
    failures: Any


class Sampler:
    """Runs chains on a density, each in its own thread, so that none waits for another."""

    def __init__(self, density: Density, rank: int, max_tree_depth: int) -> None:
        size = density.layout.size
        self.rank = rank
        self._capacity = int(np.clip(2**19 // size, 1, 250))
        self._chunk = min(8, self._capacity)

        def trace() -> jax.stages.Traced:
            zeros = np.zeros(size)
            point = Point(zeros, np.float64(0), zeros, np.zeros(len(density.guards)))
            chain = Chain.start(point, np.zeros(KEY.shape, KEY.dtype), 1.0)
            advance = functools.partial(_advance, density.point, self._capacity, max_tree_depth)
            metric = Metric.diagonal(zeros, rank)
            return jax.jit(advance).trace(chain, metric, 0.0, 0, density.data.floats)

        self._advance = density.program(("nuts", rank, max_tree_depth), trace)

    def run(
        self,
        chains: list[Chain],
        metric: Metric,
        count: int,
        tick: Callable[[int], Any],
        target_accept: float | None = None,
    ) -> tuple[list[Chain], Draws]:
        """Advance every chain by `count` draws, adapting its step if there is a target."""
        metric = jax.device_put(metric)

        def run_chain(chain: Chain) -> tuple[Chain, Draws]:
            chunks, left = [], count
            while left:
                size, began = min(self._chunk, left), time.perf_counter()
                chain, rows = self._advance(chain, metric, float(target_accept or 0), size)
                chunks.append([np.asarray(column)[:size].copy() for column in rows])
                in_time = size * _CHUNK_SECONDS / (time.perf_counter() - began)
                self._chunk = int(np.clip(in_time, 1, self._capacity))
                left -= size
                tick(size)
            return jax.device_get(chain), Draws(*map(np.concatenate, zip(*chunks, strict=True)))

        chains, draws = zip(
            *in_threads(run_chain, chains, min(len(chains), 4 * CORES)), strict=True
        )
        return list(chains), Draws(*map(np.stack, zip(*draws, strict=True)))


def _advance(
    evaluate: Callable[[Array, list], Point],
    capacity: int,
    max_tree_depth: int,
    chain: Chain,
    metric: Metric,
    target_accept: Array,
    count: Array,
    floats: list,
) -> tuple[Chain, Draws]:
    # The momentum lives in whitened coordinates, so BlackJAX sees a unit metric. It never looks
    # inside a state's gradient, which therefore also carries that evaluation's failures.
    def leapfrog(state: IntegratorState, step: Array) -> IntegratorState:
        momentum = state.momentum + step / 2 * state.logdensity_grad[0]
        return arrive(
            evaluate(state.position + step * metric.times(momentum), floats), momentum, step
        )

    def arrive(point: Point, momentum: Array, step: Array) -> IntegratorState:
        force = metric.transpose_times(point.gradient)
        carried = (force, point.gradient, point.failures)
        return IntegratorState(
            point.position, momentum + step / 2 * force, point.log_density, carried
        )

    kernel = nuts.build_kernel(integrator=lambda *_: leapfrog)
    _, adapt, _ = dual_averaging_adaptation(target_accept, gamma=GAMMA)

    def transition(chain: Chain, _: Array) -> tuple[Chain, Draws]:
        key = jax.random.wrap_key_data(chain.key, impl="threefry2x32")
        key = jax.random.fold_in(key, chain.iteration)
        step = jnp.exp(chain.tuning.log_step_size)
        position, log_density, gradient, failures = chain.point
        state = HMCState(
            position, log_density, (metric.transpose_times(gradient), gradient, failures)
        )
        state, info = kernel(key, state, None, step, np.ones(len(position)), max_tree_depth)
        point = Point(state.position, state.logdensity, *state.logdensity_grad[1:])
        # A failure ends its trajectory at once, so it can only lie at one of the two ends.
        ends = (info.trajectory_leftmost_state, info.trajectory_rightmost_state)
        failures = ends[0].logdensity_grad[2] | ends[1].logdensity_grad[2]
        tuning = jax.tree.map(
            functools.partial(jnp.where, target_accept > 0),
            adapt(chain.tuning, info.acceptance_rate),
            chain.tuning,
        )
        draw = Draws(
            position=point.position,
            gradient=point.gradient,
            lp=point.log_density,
            energy=info.energy,
            acceptance_rate=info.acceptance_rate,
            step_size=step,
            n_steps=info.num_integration_steps,
            tree_depth=info.num_trajectory_expansions,
            diverging=info.is_divergent & jnp.all(failures == 0),
            failures=failures,
        )
        return Chain(point, chain.key, chain.iteration + 1, tuning), draw

    return fill_rows(transition, chain, count, capacity)

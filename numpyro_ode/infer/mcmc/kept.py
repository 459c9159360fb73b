"""Searching only the kept sites of a marginal model that is sampled exactly."""

import numpy as np

from numpyro_ode.infer.density import Evaluate, Point
from numpyro_ode.infer.latents import NOISE
from numpyro_ode.infer.starts import Space


class Kept(Space):
    """The positions at which the latents are at their mode. There the density is the marginal's."""

    @property
    def _latents(self) -> int:
        return self.density.layout.shapes[NOISE][0]

    def whiten(self, position: np.ndarray) -> np.ndarray:
        return position[: -self._latents]

    def place(self, whitened: np.ndarray) -> np.ndarray:
        return np.append(whitened, np.zeros(self._latents))

    def evaluator(self) -> Evaluate:
        evaluate = self.density.evaluator()

        def evaluate_kept(kept: np.ndarray, near: Point | None = None) -> Point:
            point = evaluate(self.place(kept), near)
            return point._replace(position=kept, gradient=point.gradient[: len(kept)])

        return evaluate_kept

    def completed(self, kept: Point, rng: np.random.Generator) -> Point:
        """The whole position, with the latents drawn from their Gaussian if the model allows."""
        evaluate = self.density.evaluator()
        point = evaluate(np.append(kept.position, rng.standard_normal(self._latents)))
        return point if np.isfinite(point.log_density) else evaluate(self.place(kept.position))

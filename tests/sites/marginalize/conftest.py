import jax
import numpy as np
import pytest
from numpyro.infer.util import log_density
from scipy import optimize


@pytest.fixture
def density():
    """`density(model, *args)(**params)`: the log density, compiled once."""

    def compiled(model, *args, gradient=False):
        def function(params):
            return log_density(model, args, {}, params)[0]

        function = jax.jit(jax.value_and_grad(function) if gradient else function)
        return lambda **params: function(params)

    return compiled


@pytest.fixture(scope="session")
def dense_laplace():
    """Laplace's approximation to the log integral of exp(log_joint), by SciPy."""

    def approximate(log_joint, start):
        @jax.jit
        def expansion(x):
            return -log_joint(x), -jax.grad(log_joint)(x), -jax.hessian(log_joint)(x)

        x = optimize.minimize(lambda x: expansion(x)[:2], start, jac=True).x
        for _ in range(3):
            value, gradient, hessian = expansion(x)
            x = x - np.linalg.solve(hessian, gradient)
        return -value - np.linalg.slogdet(hessian / (2 * np.pi))[1] / 2

    return approximate

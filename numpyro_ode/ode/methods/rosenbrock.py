"""The Rosenbrock method Rodas5P.

The coefficients are those of G. Steinebach, "Construction of Rosenbrock-Wanner method Rodas5P and
numerical benchmarks within the Julia Differential Equations package", BIT 63 (2023).
"""

from functools import partial
from typing import Any, ClassVar

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array
from numpy.polynomial import polynomial

from numpyro_ode.indexing import put, take
from numpyro_ode.ode.arrays import combine
from numpyro_ode.ode.methods.inverse import multiply, shifted_inverse
from numpyro_ode.ode.methods.stepper import Polynomial, Stepper
from numpyro_ode.ode.methods.term import as_equations

# Stage i solves (1 / (h gamma) - J) k_i = f(t + c_i h, y + A_i k) + C_i k / h + h d_i df/dt.
# fmt: off
_GAMMA = 0.21193756319429014
_SIXTH = [-7.502846399306121, 2.561846144803919, -11.627539656261098, -0.18268767659942256,
          0.030198172008377946]
_A = [
    [],
    [3.0],
    [2.849394379747939, 0.45842242204463923],
    [-6.954028509809101, 2.489845061869568, -10.358996098473584],
    [2.8029986275628964, 0.5072464736228206, -0.3988312541770524, -0.04721187230404641],
    _SIXTH,
    [*_SIXTH, 1.0],
    [*_SIXTH, 1.0, 1.0],
]
_C = [
    [],
    [-14.155112264123755],
    [-17.97296035885952, -2.859693295451294],
    [147.12150275711716, -1.41221402718213, 71.68940251302358],
    [165.43517024871676, -0.4592823456491126, 42.90938336958603, -5.961986721573306],
    [24.854864614690072, -3.0009227002832186, 47.4931110020768, 5.5814197821558125,
     -0.6610691825249471],
    [30.91273214028599, -3.1208243349937974, 77.79954646070892, 34.28646028294783,
     -19.097331116725623, -28.087943162872662],
    [37.80277123390563, -3.2571969029072276, 112.26918849496327, 66.9347231244047,
     -40.06618937091002, -54.66780262877968, -9.48861652309627],
]
_NODES = [0.0, 0.6358126895828704, 0.4095798393397535, 0.9769306725060716, 0.4288403609558664,
          1.0, 1.0, 1.0]
_D = [_GAMMA, -0.42387512638858027, -0.3384627126235924, 1.8046452872882734, 2.325825639765069,
      0.0, 0.0, 0.0]
# y(x) = y0 + x (B k + (1 - x) (H_0 k + x H_1 k + x^2 H_2 k)), for x from 0 to 1.
_B = np.array([*_SIXTH, 1.0, 1.0, 1.0])
_H = np.array([
    [25.948786856663858, -2.5579724845846235, 10.433815404888879, -2.3679251022685204,
     0.524948541321073, 1.1241088310450404, 0.4272876194431874, -0.17202221070155493],
    [-9.91568850695171, -0.9689944594115154, 3.0438037242978453, -24.495224566215796,
     20.176138334709044, 15.98066361424651, -6.789040303419874, -6.710236069923372],
    [11.419903575922262, 2.8879645146136994, 72.92137995996029, 80.12511834622643,
     -52.072871366152654, -59.78993625266729, -0.15582684282751913, 4.883087185713722],
])
# fmt: on
_STAGES = len(_B)
_DENSE = np.array([0 * _B, _B + _H[0], _H[1] - _H[0], _H[2] - _H[1], -_H[2]])

# On a very stiff problem a long step can end exactly right and yet be far off in between. A ninth
# stage turns the defect of the interpolant, at this point of the step, into its error.
_INSIDE = 0.6


def _table(rows: list[list[float]], last: np.ndarray) -> np.ndarray:
    return np.array([*(np.pad(row, (0, _STAGES - len(row))) for row in rows), last])


_STAGE_A = _table(_A, polynomial.polyval(_INSIDE, _DENSE))
_STAGE_C = _table(_C, -polynomial.polyval(_INSIDE, polynomial.polyder(_DENSE)))
_STAGE_TIMES = np.array([[*_NODES, _INSIDE], [*_D, 0.0]]).T


class Rosenbrock(Stepper):
    """Rodas5P: L-stable, stiffly accurate and of order 5. The method for small stiff systems.

    Under `diffrax.diffeqsolve`, the state must be a vector.
    """

    interpolation_cls: ClassVar = Polynomial

    def order(self, terms: Any) -> int:
        return 5

    def init(self, terms: Any, t0: Any, t1: Any, y0: Array, args: Any) -> None:
        return None

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Array, args: Any, state: None, made_jump: Any
    ) -> tuple:
        equations, h = as_equations(terms, args), t1 - t0
        shift = 1 / (_GAMMA * h)
        inverse = shifted_inverse(equations.jacobian(t0, y0), shift)
        solve = equations.resolve(t0, y0, partial(multiply, inverse), shift)
        _, drift = jax.jvp(lambda t: equations.rate(t, y0), (t0,), (h,))

        def stage(i: Array, k: Array) -> Array:
            a, c, (node, d) = (
                take(table.astype(y0.dtype), i) for table in (_STAGE_A, _STAGE_C, _STAGE_TIMES)
            )
            rate = equations.rate(t0 + node * h, y0 + combine(a, k[:_STAGES]))
            return put(k, i, solve(rate + combine(c / h, k[:_STAGES]) + d * drift))

        k = jnp.zeros((_STAGES + 1, *y0.shape), y0.dtype)
        *k, defect = lax.fori_loop(0, _STAGES + equations.is_read, stage, k)
        coefficients = jnp.stack([y0, *(combine(row.tolist(), k) for row in _DENSE[1:])])
        dense = {"origin": t0, "coefficients": coefficients}
        error = jnp.maximum(abs(k[-1]), abs(defect))
        return y0 + combine(_B.tolist(), k), error, dense, None, diffrax.RESULTS.successful

import numpy as np
import pytest

from numpyro_ode.infer.importance import smoothed_weights


@pytest.mark.parametrize(("shape", "reliable"), [(0.3, True), (1.0, False)])
def test_pareto_k_is_the_shape_of_the_ratios_tail(shape, reliable):
    log_ratios = -shape * np.log((np.arange(4000) + 0.5) / 4000)  # Quantiles of a Pareto variable.
    weights = smoothed_weights(log_ratios)
    assert weights.pareto_k == pytest.approx(shape, abs=0.05)
    assert weights.are_reliable == reliable
    assert weights.log_weights.argmax() == log_ratios.argmax()
    assert np.exp(weights.log_weights).sum() == pytest.approx(1)


def test_an_exact_proposal_has_equal_weights():
    weights = smoothed_weights(np.full(100, -3.0))
    np.testing.assert_allclose(np.exp(weights.log_weights), 0.01)
    assert weights.are_reliable

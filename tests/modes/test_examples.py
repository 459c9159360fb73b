import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"

pytestmark = pytest.mark.slow


def test_primal_and_dual_4dvar_agree(tmp_path):
    example = runpy.run_path(str(EXAMPLES / "lorenz96_4dvar.py"))
    assert example["main"](tmp_path / "figure.png") < 1e-5


def test_the_chains_posterior_covers_the_truth(tmp_path):
    example = runpy.run_path(str(EXAMPLES / "hanging_chain.py"))
    posterior = example["main"](tmp_path / "figure.png").posterior
    for name, truth in example["TRUTH"].items():
        assert abs(posterior[name].mean() - truth) < 3 * posterior[name].std()

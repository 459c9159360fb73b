import io

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import numpyro_ode as npo


def read(text, **options):
    return npo.read_events(io.StringIO(text.replace("/", "\n")), **options)


def drug(events):
    return npo.ode.solve(lambda t, y, _: -0.1 * y, 0.0, events, method="tsit5").ys


STUDY = read(
    "ID,TIME,AMT,DV,DVID,CENS,WT,K,SEX,AGE,SITE/"
    "a,0,10,.,.,.,.,1,f,.,1/b,0,20,.,.,.,80,5,m,40,1/a,1,.,3,cp,0,60,1,f,.,1/"
    "a,2,.,4,pca,0,60,.,f,.,l/a,4,10,.,.,.,60,3,f,.,1/a,5,.,0.5,cp,1,60,2,f,.,1/b,3,.,6,cp,.,.,5,m,.,1"
)


def test_covariates_come_by_subject_observation_or_dose():
    assert_array_equal(STUDY.covariate("wt"), [60, 80])
    assert_array_equal(STUDY.covariate("sex") == "m", [False, True])
    assert_array_equal(STUDY.covariate("k", at="observation"), [1, 1, 2, 5])
    assert_array_equal(STUDY.covariate("k", at="dose"), [1, 5, 3])
    assert_array_equal(STUDY.dose_subject, [0, 1, 0])
    assert_array_equal(STUDY.covariate("age", missing=30), [30, 40])
    assert_array_equal(STUDY.endpoint("cp"), [True, False, True, True])
    assert_array_equal(STUDY.cens, [0, 0, 1, 0])


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: STUDY.covariate("k"), "varies within subject 'a'"),
        (lambda: STUDY.covariate("age"), "Subject 'a' has no value"),
        (lambda: STUDY.covariate("site"), "row 5, column SITE, 'l' is not a number"),
        (lambda: STUDY.covariate("height"), "no covariate height"),
        (lambda: STUDY.endpoint("PCA"), "no endpoint 'PCA'"),
        (lambda: STUDY.with_parameters(lag={1: 0.5}), "CMT 1 is index 0"),
        (lambda: STUDY.with_dose_parameters(lag=[1, 2]), "each of the 3 dose rows"),
        (lambda: STUDY.at(np.zeros(3_000_000)), "limit"),
    ],
)
def test_a_misuse_is_named(use, message):
    with pytest.raises(ValueError, match=message):
        use()


@pytest.mark.parametrize(
    ("between", "areas"),
    [("next", [1, 2, 10, 15]), ("previous", [1, 2, 7, 15]), ("linear", [1, 7 / 3, 9.5, 15])],
)
def test_a_covariate_varies_between_rows_by_the_chosen_rule(between, areas):
    ts, subject, k = STUDY.ts, STUDY.subject, STUDY.piecewise("k", between)
    solution = npo.ode.solve(lambda t, y, k: k(t), 0.0, ts, k, subject=subject, method="tsit5")
    assert_allclose(solution.ys, areas, rtol=1e-6)


def test_the_model_gives_lag_bioavailability_and_duration_with_the_floats_traced():
    events = read("ID,TIME,AMT,RATE/1,0,100,0/1,5,0,0/2,0,100,-2/2,5,0,0")
    leaves, tree = jax.tree.flatten(events)

    @jax.jit
    def both(floats, lag):
        events = tree.unflatten(floats.get(i, leaf) for i, leaf in enumerate(leaves))
        shared = events.with_parameters(lag={0: lag}, bioavailability={0: 0.5}, duration={0: 2.0})
        each = events.with_dose_parameters(lag=lag, bioavailability=0.5, duration=[9.0, 2.0])
        return drug(shared), drug(each)

    floats = {i: leaf for i, leaf in enumerate(leaves) if leaf.dtype.kind == "f"}
    expected = [50 * np.exp(-0.4), 250 * (1 - np.exp(-0.2)) * np.exp(-0.3)]
    assert_allclose(both(floats, np.array([1.0, 0.0])), [expected, expected], rtol=1e-5)


def test_new_times_keep_the_doses_and_covariates_and_read_every_endpoint():
    grid = STUDY.at([6.0, -1.0, 4.0])
    rows = grid.endpoint("pca")
    assert_array_equal([grid.subject[rows], grid.ts[rows]], [[0, 0, 1, 1], [4, 6, 4, 6]])
    assert_array_equal(grid.covariate("k", at="observation")[rows], [3, 2, 5, 5])
    expected = np.exp([-0.4, -0.6, -0.4, -0.6]) * [10, 10, 20, 20] + [0, 10 * np.exp(-0.2), 0, 0]
    assert_allclose(drug(grid)[rows], expected, rtol=1e-5)
    fine = STUDY.at()
    assert [fine.ts[fine.subject == i].max() for i in (0, 1)] == [5, 3]


def test_a_new_regimen_goes_to_every_subject():
    grid = STUDY.at([0.0], doses=npo.Doses(-10.0, 7.0))
    assert_allclose(drug(grid), np.full(4, 7 / np.e), rtol=1e-5)

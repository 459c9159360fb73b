import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

from numpyro_ode import Doses, Status, ode

QUICK = {("tsit5", "forward"), ("tsit5", "adjoint"), ("bdf", "discrete")}
SETTINGS = [
    pytest.param(method, mode, marks=[] if (method, mode) in QUICK else pytest.mark.slow)
    for method in ("auto", "tsit5", "rk45", "dopri8", "adams", "rosenbrock", "bdf")
    for mode in ("forward", "adjoint", "discrete")
]


def drug(t, y, k):
    return -k * y


def amounts(ts, doses, **options):
    return ode.solve(drug, 0.0, ts, 0.1, doses=doses, **{"method": "tsit5"} | options).ys


@pytest.mark.parametrize(("method", "mode"), SETTINGS)
def test_boluses_infusions_and_lags_are_right_and_differentiable(method, mode):
    # A bolus into a decaying state; a brief infusion; a lag; no lag; a longer infusion, under way.
    ts, k, y0 = np.array([2.0, 60, 5, 5, 3]), np.array([1.0, 0.1, 0.1, 0.1, 0.1]), np.eye(5)[0]
    given = {
        "time": np.array([1.0, 50, 0, 0, 1]),
        "amount": np.array([10.0, 1, 100, 100, 8]),
        "duration": np.array([0, 0.01, 0, 0, 4]),
        "lag": np.array([0.0, 0, 1, 0, 0.5]),
    }

    def solved(given):
        doses, options = (
            Doses(subject=np.arange(5), **given),
            {"method": method, "sensitivity": mode},
        )
        ys = ode.solve(drug, y0, ts, k, subject=np.arange(5), doses=doses, **options).ys
        return ys.sum(), ys

    def exact(given):
        since, infused = ts - given["time"] - given["lag"], given["duration"] > 0
        duration = jnp.where(infused, given["duration"], 1)
        running = jnp.minimum(since, duration)
        share = -jnp.expm1(-k * running) * jnp.exp(-k * (since - running)) / (k * duration)
        ys = y0 * np.exp(-k * ts) + given["amount"] * jnp.where(infused, share, jnp.exp(-k * since))
        return ys.sum(), ys

    (ours, ys), (expected, values) = (
        jax.jit(jax.grad(f, has_aux=True))(given) for f in (solved, exact)
    )
    assert_allclose(values[:4], [3.814130, 0.368063, 67.0320, 60.6531], rtol=2e-6)
    assert_allclose(ys, values, rtol=2e-5)
    for name in given:
        assert_allclose(ours[name], expected[name], rtol=1e-4, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "adams", "bdf"])
@pytest.mark.parametrize("mode", ["forward", "adjoint"])
def test_the_duration_of_an_infusion_has_its_derivative_however_brief(method, mode):
    def solved(duration):
        doses, options = Doses(50, 1, duration=duration), {"method": method, "sensitivity": mode}
        return ode.solve(drug, 300.0, [60.0], 0.1, doses=doses, **options).ys[0]

    slope = jax.jit(jax.grad(solved))
    for x in 0.1 ** np.arange(1, 6):  # The duration times the rate of elimination.
        expected = 0.1 * np.exp(-1) * (1 / 2 + x / 3 + x**2 / 8 + x**3 / 30)
        assert_allclose(slope(10 * x), expected, rtol=1e-3)


def test_a_row_at_a_dose_comes_before_it_unless_the_order_says_otherwise():
    before, after = 100 * np.exp(-1.2), 100 + 100 * np.exp(-1.2)
    assert_allclose(amounts([12.0, 0.0], Doses([0, 12], 100)), [before, 0], rtol=1e-5)
    assert_allclose(
        amounts([12.0, 12.0], Doses([0, 12], 100, first_row=[0, 1])), [before, after], rtol=1e-5
    )


def test_doses_find_the_keys_of_a_dict_state_and_take_parameters_by_subject():
    def rhs(t, y, _):
        return {"gut": -y["gut"], "blood": y["gut"]}

    def blood(lag):
        doses = Doses([0.0, 1.0], [2.0, 5.0], ["gut", "blood"])
        doses = doses.with_parameters(lag={"gut": lag}, bioavailability={"gut": 0.5})
        y0 = {"gut": 0.0, "blood": 0.0}
        return ode.solve(rhs, y0, [3.0, 3.0], subject=[0, 1], doses=doses, method="tsit5").ys[
            "blood"
        ]

    lag = np.array([0.5, 2.0])
    value, slope = jax.jvp(blood, (lag,), (np.ones(2),))
    assert_allclose(value, 6 - np.exp(lag - 3), rtol=1e-5)
    assert_allclose(slope, -np.exp(lag - 3), rtol=1e-5)


def test_a_traced_subject_gives_the_same_doses_and_loses_none():
    @jax.jit
    def fn(subject):
        doses = Doses([0.0, 1.0, 0.0], [1.0, 2.0, 4.0], subject=subject)
        return ode.solve(
            drug, 0.0, [2.0, 2.0], 0.1, subject=np.arange(2), doses=doses, method="tsit5"
        )

    assert_allclose(fn(np.array([1, 0, 1])).ys, [2 * np.exp(-0.1), 5 * np.exp(-0.2)], rtol=1e-5)
    assert Status.BAD_DOSE in fn(np.array([1, 0, 2])).status


def test_the_program_does_not_grow_with_the_number_of_doses():
    def size(count):
        doses = Doses(
            np.arange(count) * 1.0, np.arange(count) + 1.0, duration=0.5, additional=2, interval=0.1
        )
        return len(jax.jit(lambda: amounts([3.0], doses)).lower().as_text().splitlines())

    assert size(5000) < 1.05 * size(50)


@pytest.mark.parametrize("mode", ["forward", pytest.param("adjoint", marks=pytest.mark.slow)])
def test_a_nonlinear_steady_state_is_that_of_many_doses(mode):
    def rhs(t, y, v):
        return -v * y / (3 + y)

    def long_run(v):
        y = 0.0
        for length in [4.0] * 150 + [1.0]:
            y = solve_ivp(rhs, (0, length), [y + 5], args=(v,), rtol=1e-11, atol=1e-12).y[0, -1]
        return y

    @jax.jit
    @jax.value_and_grad
    def steady(v):
        doses = Doses(0.0, 5.0, interval=4.0, steady_state=1)
        return ode.solve(rhs, 0.0, [1.0], v, doses=doses, method="tsit5", sensitivity=mode).ys[0]

    assert_allclose(
        steady(2.0), [long_run(2.0), (long_run(2.001) - long_run(1.999)) / 0.002], rtol=3e-5
    )
    # The doses outrun the greatest rate of elimination; or the state grows by itself.
    assert np.isnan(steady(1.0)).all()
    assert np.isnan(steady(-1.0)).all()


def superpose(doses, rows):
    """The central amount under one scenario's doses, each in closed form."""
    ka, k, t, total = 1.5, 1.1 / 20, rows["time"].to_numpy(), 0.0
    resets = doses.index[doses["ss"] == 1]

    def response(cmt, s, integrated):
        def term(rate):
            return np.where(
                s > 0, -np.expm1(-rate * abs(s)) / rate if integrated else np.exp(-rate * abs(s)), 0
            )

        return term(k) if cmt == 2 else ka / (ka - k) * (term(k) - term(ka))

    for dose in doses.itertuples():
        amount, lag = (dose.amt * dose.bioav, dose.lagt) if dose.cmt == 2 else (dose.amt, 0)
        since = (
            t[:, None] - dose.time - lag - dose.ii * np.arange(-400 * (dose.ss > 0), dose.addl + 1)
        )
        until = min(resets[resets > dose.Index], default=np.inf)
        amount_now = amount * ((rows.index > dose.Index) & (rows.index < until))
        duration = dose.dur2 if dose.rate == -2 else amount / dose.rate if dose.rate > 0 else 0
        if duration == 0:
            # A lagged bolus comes before a row at its time.
            total += amount_now * response(dose.cmt, since + 1e-12, False).sum(axis=1)
        else:
            shape = response(dose.cmt, since, True) - response(dose.cmt, since - duration, True)
            total += amount_now / duration * shape.sum(axis=1)
    return total


def test_every_dosing_rule_matches_nonmem(reference):
    table = pd.read_csv(reference / "nonmem_dosing" / "data.csv")
    verified = pd.read_json(reference / "nonmem_dosing" / "reference.json", typ="series")[
        "verified_ids"
    ]
    table["subject"], observed = pd.factorize(table["id"])[0], table["evid"] == 0
    rows, given = table[observed], table[~observed & (table["evid"] != 2)]
    central = given["cmt"] == 2
    doses = Doses(
        given["time"],
        given["amt"],
        given["cmt"].clip(1) - 1,
        given["dur2"] * (given["rate"] == -2),
        given["subject"],
        rate=given["rate"].clip(0),
        additional=given["addl"],
        interval=given["ii"],
        steady_state=given["ss"],
        reset=given["evid"] >= 3,
        lag=given["lagt"] * central,
        bioavailability=given["bioav"].where(central, 1),
        first_row=observed.cumsum()[given.index],
    )

    def rhs(t, y, _):
        return {0: -1.5 * y[0], 1: 1.5 * y[0] - 1.1 / 20 * y[1]}

    solution = ode.solve(rhs, {0: 0.0, 1: 0.0}, rows["time"], subject=rows["subject"], doses=doses)
    assert solution.ok.all()
    rows = rows.assign(ours=50 * np.asarray(solution.ys[1]))
    assert len(verified) == 42
    for number, own in rows.groupby("id"):
        expected = own["cp"]
        if number not in verified:
            expected = 50 * superpose(given[given["id"] == number], own)
        assert_allclose(own["ours"], expected, rtol=1e-4, err_msg=f"scenario {number}")


def test_a_parameter_that_makes_a_dose_impossible_is_a_failure():
    solution = ode.solve(
        drug, 0.0, [1.0], 0.1, doses=Doses(0.5, 1.0, lag=jnp.array(-0.1)), method="tsit5"
    )
    assert solution.status == Status.BAD_DOSE


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Doses([0, np.nan], 1), "entry 1, `time` is NaN"),
        (lambda: Doses([0, 1], [1, 2, 3]), "differ in length"),
        (lambda: Doses(0, 1, duration=-1), "`duration` is negative"),
        (lambda: Doses(0, 1, duration=1, rate=1), "both a `rate` and a `duration`"),
        (lambda: Doses(0, 1, additional=3), "no `interval`"),
        (lambda: Doses(0, 1, steady_state=1), "no `interval`"),
        (lambda: Doses(0, 1, compartment=0.5), "whole number"),
        (lambda: Doses(0, 1, compartment=1), "index from 0 to 0"),
        (lambda: Doses(0, 1, compartment="gut"), "no names"),
        (lambda: Doses(-1, 1), "before `t0`"),
        (lambda: Doses(0, 1, subject=[0]), "no `subject=`"),
        (lambda: Doses(0, 1, rate=-2), "leaves its duration to the model"),
        (lambda: Doses(0, 1, additional=2 * 10**9, interval=1), "past the limit"),
        (lambda: Doses(0, 1).with_parameters(lag={0: [1.0, 2.0]}), "has shape"),
    ],
)
def test_a_mistake_in_the_doses_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        amounts([1.0], make())

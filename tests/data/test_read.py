import io
import runpy
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import numpyro_ode as npo


def read(text, **options):
    return npo.read_events(io.StringIO(text.replace("/", "\n")), **options)


def drug(events):
    """A' = -0.1 A."""
    return npo.ode.solve(lambda t, y, _: -0.1 * y, 0.0, events, method="tsit5").ys


def test_a_row_at_the_time_of_a_dose_follows_the_order_of_the_table():
    events = read("ID,TIME,AMT/1,0,100/1,12,./1,12,100/1,12,.")
    assert_allclose(drug(events), [30.1194, 130.1194], rtol=1e-5)


def test_subjects_are_numbered_as_they_appear_and_start_at_their_first_row():
    events = read("ID,TIME,AMT,DV/b,-2,100,./a,5,50,./a,6,.,1.5/b,8,.,2.5/c,0,10,.")
    assert events.ids == ("b", "a", "c")
    assert_array_equal(events.subject, [1, 0])
    assert_array_equal(events.dv, [1.5, 2.5])
    assert_array_equal(events.row, [4, 5])
    assert_array_equal(events.t0, [-2, 5, 0])
    assert_allclose(drug(events), [50 * np.exp(-0.1), 100 * np.exp(-1)], rtol=1e-5)


def test_a_start_of_zero_overrides_the_first_row_if_it_is_written():
    def growth(**start):
        return npo.ode.solve(
            lambda t, y, _: y, 1.0, read("ID,TIME/1,2"), method="tsit5", **start
        ).ys

    assert_allclose([growth()[0], growth(t0=0.0)[0]], [1, np.exp(2)], rtol=1e-5)


def test_time_starts_again_after_a_reset_and_ties_survive_it():
    events = read(
        "ID,TIME,AMT,EVID,ADDL,II/1,0,100,1,9,12/1,24.37,0,0,0,0/1,1,50,4,1,12/1,13,0,0,0,0/"
        "1,0,0,3,0,0/1,2,0,0,0,0/2,0,10,1,0,0/2,1,0,0,0,0"
    )
    first = 100 * np.exp(-0.1 * (24.37 - np.array([0, 12, 24]))).sum()
    assert_allclose(drug(events), [first, 50 * np.exp(-1.2), 0, 10 * np.exp(-0.1)], rtol=1e-5)
    assert_array_equal(events.time, [24.37, 13, 2, 1])
    shift = jax.tree.map(lambda leaf: leaf[0], events.shift())
    assert_allclose([t - shift(t) for t in events.ts[:3]], [24.37, 13, 2])


def test_every_scenario_of_nonmem_is_matched_from_the_file(reference):
    folder = reference / "nonmem_dosing"
    with pytest.warns(UserWarning, match="column DV, .* is unused"):  # It predicts at doses too.
        events = npo.read_events(
            folder / "data.csv", columns={"DV": "cp"}, compartments=["gut", "body"]
        )
    central = events.covariate("cmt", at="dose") == 2
    dosed = events.with_dose_parameters(
        lag=events.covariate("lagt", at="dose") * central,
        bioavailability=np.where(central, events.covariate("bioav", at="dose"), 1),
        duration=events.covariate("dur2", at="dose"),
    )

    def rhs(t, y, _):
        return {"gut": -1.5 * y["gut"], "body": 1.5 * y["gut"] - 1.1 / 20 * y["body"]}

    ours = 50 * np.asarray(npo.ode.solve(rhs, {"gut": 0.0, "body": 0.0}, dosed).ys["body"])
    superpose = runpy.run_path(Path(__file__).parents[1] / "ode" / "test_doses.py")["superpose"]
    table = pd.read_csv(folder / "data.csv")
    verified = pd.read_json(folder / "reference.json", typ="series")["verified_ids"]
    assert (events.n_subjects, len(verified)) == (54, 42)
    for subject, name in enumerate(events.ids):
        own, rows = table[table["id"] == name], events.subject == subject
        expected = events.dv[rows]
        if name not in verified:
            expected = 50 * superpose(own[own["evid"] > 0], own[own["evid"] == 0])
        assert_allclose(ours[rows], expected, rtol=1e-4, err_msg=f"scenario {name}")


def test_the_published_tables_load_as_they_are(reference):
    warfarin = npo.read_events(reference / "event_tables" / "warfarin.csv")
    assert (warfarin.n_subjects, warfarin.doses.shape) == (32, (32,))
    assert [warfarin.endpoint(name).sum() for name in ("cp", "pca")] == [251, 232]
    assert (warfarin.covariate("wt")[0], warfarin.covariate("SEX")[0]) == (66.7, "male")
    theophylline = npo.read_events(reference / "event_tables" / "theo_md.csv")
    assert (theophylline.n_subjects, theophylline.doses.shape) == (12, (84,))
    assert len(theophylline.dv) == 348 - 84
    assert theophylline.doses.columns["compartment"] == 0


@pytest.mark.parametrize(
    ("cells", "compartments", "names", "codes"),
    [
        (["1,2", "1,.", "1,0"], None, (), [1, 0, 0]),
        (["201,.", "101,1", "301,0"], None, (), [1, 0, 2]),
        (["1,gut", "1,body", "3,."], None, ("body", "gut"), [1, 0, 1]),
        (["1,1", "1,body", "1,."], ["gut", "body"], ("body", "gut"), [1, 0, 1]),
        (["1,gut", "1,5", "1,5"], {"gut": 2, 5: 0}, (), [2, 0, 0]),
    ],
)
def test_compartments_are_one_based_or_named(cells, compartments, names, codes):
    text = "ID,TIME,AMT,EVID,CMT/" + "/".join(f"1,0,0,{cell}" for cell in cells)
    doses = read(text, compartments=compartments).doses
    assert doses.names == names
    assert_array_equal(doses.columns["compartment"], codes)


def test_every_row_is_accounted_for():
    text = "C,ID,TIME,DV,MDV,EVID/.,1,0,2,0,0/C,1,1,9,0,0/#,1,1,9,0,0/.,1,2,lost,1,0/.,1,3,.,1,2"
    assert (
        repr(read(text))
        == "Events(subjects: 1, observations: 1, dose and reset rows: 0, other rows: 2, "
        "comments: 2)"
    )
    with pytest.warns(UserWarning, match="row 3, column DV, a missing value makes the row no obs"):
        assert_array_equal(read("ID,TIME,DV/1,0,2/1,1,./1,2,0").dv, [2, 0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ID,TIME/1,0/.,1", "row 3, column ID, a missing value"),
        ("ID,TIME/7,0/007,1/x,0", "row 3, column ID, '007' may or may not be subject 7"),
        ("ID,TIME/1,0/1,.", "row 3, column TIME, a missing value"),
        ("ID,TIME/1,08:30", "row 2, column TIME, '08:30' is not a number.*elapsed"),
        ("ID,TIME/1,inf", "row 2, column TIME, inf is not a number"),
        ("ID,TIME,DATE/1,8,1-Jan/1,9,2-Jan", "row 3, column DATE.*time of day"),
        ("ID,TIME/1,5/2,0/1,4", "row 4, column TIME, 4 is before"),
        ("ID,TIME,DV/1,0,<0.1", "row 2, column DV, '<0.1'.*CENS"),
        ("ID,TIME,DV,MDV/1,0,1,0/1,1,.,0", "row 3, column DV.*contradicts MDV"),
        ("ID,TIME,DV,AMT/1,0,1.5,100", "row 2, column DV, 1.5 may or may not"),
        ("ID,TIME,DV,AMT,MDV/1,0,1.5,100,0", "row 2, column MDV"),
        ("ID,TIME,AMT,EVID/1,0,100,0", "row 2, column AMT, 100 belongs to a dose"),
        ("ID,TIME,DOSE,EVID/1,0,100,1", "row 2, column AMT, a missing value is no dose"),
        ("ID,TIME,AMT,EVID/1,0,100,10101", "row 2, column EVID, 10101"),
        ("ID,TIME,AMT,EVID,CMT/1,0,100,101,2", "column CMT, 2 contradicts EVID"),
        ("ID,TIME,AMT/1,0,-5", "row 2, column AMT, -5 is negative"),
        ("ID,TIME,AMT,RATE/1,0,5,-3", "column RATE, -3"),
        ("ID,TIME,AMT,RATE/1,0,0,3", "column RATE, 3 needs an amount"),
        ("ID,TIME,AMT,RATE,DUR/1,0,6,3,1", "column DUR, 1 is not AMT"),
        ("ID,TIME,AMT,ADDL/1,0,6,3", "row 2, column II"),
        ("ID,TIME,AMT,ADDL,II/1,0,6,0.5,1", "column ADDL, 0.5"),
        ("ID,TIME,AMT,SS/1,0,6,1", "column II.*steady state"),
        ("ID,TIME,AMT,SS,II/1,0,6,7,1", "column SS, 7"),
        ("ID,TIME,AMT,ADDL,II/1,0,6,1,1/1,0,6,1e15,1", "row 3, column ADDL.*10,000,000"),
        ("ID,TIME,EVID,CMT/1,0,2,-1", "column CMT, -1 turns a compartment off"),
        ("ID,TIME,AMT,CMT/1,0,2,1.5", "column CMT, 1.5 is not the number"),
        ("ID,TIME,AMT,CMT/1,0,2,1/1,0,2,gut", "row 3, column CMT, 'gut' mixes"),
        ("ID,TIME,DVID/1,0,a/1,0,b/1,0,.", "row 4, column DVID"),
        ("ID,TIME,DVID/1,0,cp/1,0,CP", "row 3, column DVID, 'CP'"),
        ("ID,TIME,CENS/1,0,2", "column CENS, 2"),
        ("ID,TIME,dv,DV/1,0,2,3", "several columns named DV"),
        ("ID,TIME/,", "no rows"),
    ],
)
def test_a_contradiction_is_named_by_row_and_column(text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_a_frame_keeps_its_named_index_and_is_left_unchanged():
    frame = pd.DataFrame({"who": [2.0, 2.0], "Time": [0, 1], "evid": [101.0, 0], "amt": [5, None]})
    frame = frame.convert_dtypes().set_index("who")
    before = frame.copy()
    events = npo.read_events(frame, columns={"ID": "who"})
    assert (events.ids, events.row.tolist()) == ((2,), [1])
    pd.testing.assert_frame_equal(frame, before)
    with pytest.raises(ValueError, match=r"position 0, column TIME.*elapsed"):
        npo.read_events({"ID": [1], "TIME": pd.to_datetime(["2020-01-01"])})


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2), st.booleans()), min_size=1))
def test_each_observation_sees_the_doses_above_it_and_no_others(rows):
    frame = pd.DataFrame(rows, columns=["ID", "TIME", "AMT"])
    frame["TIME"] = frame.groupby("ID")["TIME"].cumsum()
    events, looks = npo.read_events(frame), frame[~frame["AMT"]]
    assert_array_equal(np.array(events.ids)[events.subject], looks["ID"])
    assert_array_equal(events.ts, looks["TIME"])
    if events.doses is not None:
        seen = np.arange(len(looks))[:, None] >= events.doses.columns["first_row"]
        assert_array_equal(seen, looks.index.to_numpy()[:, None] > np.flatnonzero(frame["AMT"]))

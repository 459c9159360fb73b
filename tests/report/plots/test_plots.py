import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import numpyro_ode as npo

plt.switch_backend("agg")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def drawn(plots, visual, panel=0):
    """The points of a line, of a scatter or around a band."""
    artist = plots.viz[visual].dataset.to_dataarray().isel(variable=0, panel=panel).item()
    if hasattr(artist, "get_xydata"):
        points = artist.get_xydata()
    else:
        is_band = len(artist.get_offsets()) == 1 and not artist.get_offsets().any()
        points = artist.get_paths()[0].vertices if is_band else artist.get_offsets().filled(np.nan)
    return points[~np.isnan(points).any(axis=1)]


def test_each_subject_has_its_own_bands_and_data():
    ids = ["$a^$", "$a^$", "b", "b", "b"]
    table = {"ID": ids, "TIME": [1, 2, 1, 2, 3], "DV": [5, 6, 7, 8, 9], "CENS": [0, 0, 0, 0, 1]}
    events = npo.read_events(table | {"DVID": ["x", "x", "y", "x", "x"]})
    draws = np.linspace(0, 1, 101)[:, None] + [10, 20, 30, 40]
    plots = npo.plot_trajectories(az.from_dict({"posterior": {"x": draws[None]}}), events, "x")
    assert_allclose(drawn(plots, "median", 1), [[2, 30.5], [3, 40.5]])
    assert_allclose(np.unique(drawn(plots, "band_0.9")[:, 1]), [10.05, 10.95, 20.05, 20.95])
    assert_array_equal(
        [drawn(plots, kind, 1)[0] for kind in ("observed", "below")], [[2, 8], [3, 9]]
    )
    figure = plots.viz["figure"].item()
    figure.draw_without_rendering()
    assert [panel.get_title() for panel in figure.axes] == ["ID $a^$", "ID b"]
    with pytest.raises(ValueError, match="table that the result was made with"):
        npo.plot_trajectories(az.from_dict({"posterior": {"x": draws[None]}}), events.at(), "x")


def study(dose):
    """101 subjects at two times, and studies that are those data plus a number from -1 to 1."""
    dv = np.column_stack([np.arange(101.0) + 100, np.arange(101.0)]).ravel() * dose
    rows = {"ID": np.repeat(range(101), 2), "TIME": [1, 2] * 101, "DOSE": dose, "DV": dv}
    studies = dv + np.linspace(-1, 1, 201)[None, :, None]
    return rows, az.from_dict({"posterior_predictive": {"y": studies}})


def test_the_predictive_check_compares_percentiles_cut_off_at_the_limit():
    rows, result = study(1)
    censored = {"CENS": rows["DV"] < 10, "DV": np.maximum(rows["DV"], 10)}
    plots = npo.plot_vpc(result, npo.read_events(rows | censored), "y", prob=0.9)
    assert_allclose(drawn(plots, "observed_95"), [[1, 195], [2, 95]])
    assert_allclose(np.unique(drawn(plots, "simulated_50")[:, 1]), [49.1, 50.9, 149.1, 150.9])
    assert_allclose(np.unique(drawn(plots, "simulated_5")[:, 1]), [10, 104.1, 105.9])


def test_correction_removes_what_the_model_predicts_and_strata_get_panels():
    rows, result = study(np.repeat(np.arange(101) % 2 + 1, 2))
    events = npo.read_events(rows)
    by_dose = npo.plot_vpc(result, events, "y", by="dose")
    assert_allclose(drawn(by_dose, "observed_50", 1), [[1, 300], [2, 100]])
    with pytest.raises(ValueError, match="not positive"):
        npo.plot_vpc(result, events, "y", corrected=True)
    result["posterior_predictive"]["y"] = result["posterior_predictive"]["y"] + 1
    events = npo.read_events(rows | {"DV": rows["DV"] + 1})
    plots = npo.plot_vpc(result, events, "y", corrected=True)
    assert_allclose(drawn(plots, "observed_5"), drawn(plots, "observed_95"))


def test_failures_are_shown_against_the_parameter_that_causes_them():
    x = np.random.default_rng(0).standard_normal((1, 200, 9))
    failures = np.stack([x[..., 7] > 1, np.zeros((1, 200))], axis=-1).astype(int)
    result = az.from_dict(
        {"posterior": {"x": x}, "sample_stats": {"failures": failures}},
        dims={"failures": ["cause"]},
        coords={"cause": ["MAX_STEPS", "BAD_DOSE"]},
    )
    plots = npo.plot_failures(result)
    assert plots.viz["figure"].item().axes[0].get_xlabel() == "x[7]"
    marks = plots.viz["draws"]["draws"].sel(panel=0, outcome="MAX_STEPS").item().get_offsets()
    assert_array_equal(marks[:, 0].compressed(), x[..., 7][x[..., 7] > 1])

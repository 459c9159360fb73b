import pytest

from numpyro_ode.report.labels import label_axes

SHAPES = {"eta": (4, 3), "subject": (2,)}
PLATES = {"eta": ("person", None), "subject": ("subject",)}


def test_dims_may_name_just_the_axes_that_lie_in_no_plate():
    assert label_axes(SHAPES, PLATES, {"eta": ["kind"]}, None).dims["eta"] == ["person", "kind"]


def test_a_plate_that_shares_a_sites_name_gives_way():
    assert label_axes(SHAPES, PLATES, None, None).dims["subject"] == ["subject_dim_0"]


@pytest.mark.parametrize(
    ("dims", "coords", "message"),
    [
        ({"eta": ["a", "b", "c"]}, None, r"its shape is \(4, 3\)"),
        ({"eta": ["a", "b"], "subject": ["b"]}, None, "another length"),
        (None, {"people": range(4)}, "`coords` names 'people'"),
        (None, {"person": range(5)}, "has length 4"),
    ],
)
def test_labels_that_do_not_fit_are_refused(dims, coords, message):
    with pytest.raises(ValueError, match=message):
        label_axes(SHAPES, PLATES, dims, coords)


def test_a_site_cannot_be_called_chain():
    with pytest.raises(ValueError, match="'chain' is taken"):
        label_axes({"chain": ()}, {"chain": ()}, None, None)

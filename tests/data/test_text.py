import numpy as np
import pytest
from numpy.testing import assert_array_equal

import numpyro_ode as npo

CLEAN = "ID,TIME,AMT,DV,WT\n1,0,1500,.,70.5\n1,0.5,.,2.25,70.5\n2,0,80,.,61\n2,1,.,1.125,61\n"
SAVED = {
    "clean": CLEAN,
    "lower case": CLEAN.lower(),
    "NA": CLEAN.replace(",.", ",NA"),
    "blank": CLEAN.replace(",.", ","),
    "padded": CLEAN.replace(",", " , "),
    "quoted": "\n".join('"' + line.replace(",", '","') + '"' for line in CLEAN.split()),
    "title": 'A "study, of 2020\n\n# ID, TIME in hours\n' + CLEAN,
    "commented header": "# Study 1\n#" + CLEAN,
    "comments": CLEAN.replace("\n2,0", "\n# it's, the, second, of, two, or, more\n2,0"),
    "empty rows": CLEAN.replace("\n2,0", "\n\n,,,,\n  \n2,0") + "\n\n",
    "decimal commas": CLEAN.replace(",.", ",").replace(",", ";").replace(".", ","),
    "decimal commas and dots": "sep=;\n"
    + CLEAN.replace(",", ";").replace(".", ",").replace(";,", ";."),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",.", ",").replace(",", "\t"),
    "aligning tabs": CLEAN.replace(",", "\t\t"),
    "spaces": " " + CLEAN.replace(",", "   ").replace("\n", " \n "),
    "byte-order mark": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "float IDs": CLEAN.replace("\n1,", "\n1.0000E+00,").replace("\n2,0", "\n2.0,0"),
}


@pytest.fixture
def read(tmp_path):
    def read(text, saved_as="utf-8", **options):
        (tmp_path / "study.csv").write_bytes(text.encode(saved_as))
        return npo.read_events(tmp_path / "study.csv", **options)

    return read


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_as_a_clean_one(read, form):
    events = read(SAVED[form])
    assert events.ids == (1, 2)
    assert_array_equal([events.ts, events.dv], [[0.5, 1], [2.25, 1.125]])
    assert_array_equal(events.doses.columns["amount"], [1500, 80])
    assert_array_equal(events.covariate("wt"), [70.5, 61])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\nID,TIME\n\n# note\n1,0\n1,x\n", "row 7, column TIME, 'x'"),
        ("ID,TIME,DV\n1,0,2,5\n", "row 2 there are more cells"),
        ("ID,TIME,DV\n1,0,5,2,5\n", "line 2, saw 5"),
        ("ID TIME AMT DV\n1 0 100 .\n1 1     2.5\n", "row 3 there are fewer cells"),
        ("ID\tTIME\tAMT\n1\t0\t1,000\n", "row 2, column AMT, 1,000 may have a decimal mark"),
        ("ID;TIME;AMT\n1;0;1.000\n", "row 2, column AMT, 1.000 may have a decimal mark"),
        ("ID;TIME;AMT\n1;0,5;1.000\n", "row 2, column AMT, '1.000' is not a number"),
        ('ID,TIME,AMT\n1,0.5,"1,000"\n', "row 2, column AMT"),
        ("Subject,Hours\n1,0\n", "No row names the columns ID and TIME"),
        ("", "No row names"),
        ("ID,TIME", "no rows"),
    ],
)
def test_an_ambiguous_file_is_refused_with_its_row(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_options_settle_what_a_file_leaves_open(read):
    assert read("ID;TIME\n1;1,250\n", decimal=",").ts == 1.25
    assert read("Who,TIME,Hours\n1,9,2\n", columns={"ID": "who", "TIME": "Hours"}).ts == 2
    assert read("ID,TIME\nRené,0\n", "utf-16", encoding="utf-16").ids == ("René",)
    with pytest.raises(ValueError, match="encoding='cp1252'"):
        read("ID,TIME\nRené,0\n", "cp1252")


def test_a_long_file_is_read_alike_from_end_to_end(read):
    events = read("ID;TIME;DV;MDV\n" + "007;0;1,5;FALSE\n" * 300_000 + "x;0;lost;TRUE\n")
    assert events.ids == ("007", "x")
    assert_array_equal(events.dv, np.full(300_000, 1.5))


def test_text_stays_text(read):
    events = read("ID,TIME,OTHER\n007,0,None\n1.10,0,None\n1.1,0,x\n1E5,0,x\n")
    assert events.ids == ("007", "1.10", "1.1", "1E5")
    assert read("ID,TIME\n007,0\n7,0\n").ids == (7,)
    assert read("ID,TIME\nRené,0\nRene\u0301,1\n").ids == ("René",)
    assert_array_equal(events.covariate("other"), np.array(["None", "None", "x", "x"]))

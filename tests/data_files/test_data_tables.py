import gzip
import json
import unicodedata
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

import feint
from feint import InputError
from feint.files.data import limits, open_data, read_columns

CLEAN = """age,income,city,member,verdict
34,52000.5,New York,true,yes
51,1200.25,Köln,false,no
27,-300.75,Paris,true,no
38,,Paris,false,yes
"""
EXPECTED = pd.DataFrame(
    {
        "age": [34, 51, 27, 38],
        "income": [52000.5, 1200.25, -300.75, np.nan],
        "city": ["New York", "Köln", "Paris", "Paris"],
        "member": [True, False, True, False],
    }
)
MODEL = {"columns": list(EXPECTED), "classes": ["no", "yes"]}
HEADER, BODY = CLEAN.split("\n", 1)
SEMICOLONS = CLEAN.replace(",", ";")


def each_row(change):
    return "".join(",".join(change(line.split(","))) + "\n" for line in CLEAN.splitlines())


SAVED = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal comma": SEMICOLONS.replace(".", ","),
    "thousands points": SEMICOLONS.replace(".", ",").replace("52000", "52.000"),
    "thousands spaces": SEMICOLONS.replace(".", ",").replace("52000", "52\u202f000"),
    "thousands commas": CLEAN.replace("52000.5", '"52,000.5"'),
    "brackets": CLEAN.replace("-300.75", "(300.75)"),
    "minus sign": CLEAN.replace("-300", "\u2212300"),
    "question mark": CLEAN.replace(",,", ",?,"),
    "spaces": CLEAN.replace(",", " , "),
    "spaces and quotes": each_row(lambda cells: [f' "{cell}"' for cell in cells]),
    "split accents": unicodedata.normalize("NFD", CLEAN),
    "blank rows": CLEAN.replace("no\n", "no\n\n  \n,,,,\n") + "\n\n",
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "separator after data only": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "title": "Report,,,,\n,,,,\n" + CLEAN,
    "comments": "# From: the shop, today\n" + CLEAN + "# end\n",
    "sep line": "sep=;\n" + SEMICOLONS,
    "groups": "Person,,Place,,Outcome\n" + CLEAN,
    "units": f"{HEADER}\nyears,EUR,,,\n{BODY}",
    "upper case": f"{HEADER.upper()}\n{BODY.replace('true', 'TRUE').replace('yes', 'Yes')}",
    "reversed": each_row(reversed),
    "index": ",".join(["", HEADER]) + "".join(f"\n7,{line}" for line in BODY.splitlines()),
    "row names": HEADER + "".join(f"\nr,{line}" for line in BODY.splitlines()),
    "no header": BODY,
}


@pytest.fixture
def read(tmp_path):
    def read(text, name="data.csv", **options):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return open_data(tmp_path / name, **options)

    return read


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_a_table_reads_the_same_however_it_was_saved(read, text):
    data = read(text, **MODEL)
    pd.testing.assert_frame_equal(data.x, EXPECTED, check_exact=True)
    assert data.y.tolist() == ["yes", "no", "no", "yes"]


def test_other_containers_and_encodings(read, tmp_path):
    assert read(gzip.compress(CLEAN.encode()), "data.CSV.gz").x.equals(EXPECTED)
    assert read(CLEAN.encode("utf-16"), encoding="utf-16").x.equals(EXPECTED)
    with pytest.raises(InputError, match='encoding="cp1252"'):
        read(CLEAN.encode("cp1252"))
    aligned = read("  1   2.5  a\n 10  -3.5  b\n", "german.data", header=False)
    assert aligned.x.to_numpy().tolist() == [[1, 2.5], [10, -3.5]]

    typed = EXPECTED.astype({"income": "float32", "city": "category"}).assign(name="a")
    typed.assign(label=[1, 0, 0, 1]).set_axis([9, 8, 7, 6]).to_parquet(tmp_path / "a.parquet")
    pd.testing.assert_frame_equal(open_data(tmp_path / "a.parquet").x, typed)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("1200.25", "#DIV/0!"), r"Row 3 .* 'income', holds '#DIV/0!'"),
        (CLEAN.replace("\n51", "\n\n \n51").replace(",no\n27", "\n27"), "Row 5 .* has 4 fields"),
        (CLEAN.replace("false,no", "false,"), "Row 3 .* has no label"),
        (CLEAN.replace("false,no", 'false,"no'), "Row 3 .* never closed"),
        (CLEAN.replace("city", "town"), "lacks the columns 'city'"),
        (CLEAN.replace("verdict", "age"), "more than one column named 'age'"),
        (CLEAN.replace("false,no", "false,maybe"), "'maybe', which the model cannot give"),
        (each_row(lambda cells: cells[:-1]), "labelled=False"),
        (HEADER + "\n", "no rows"),
        ("", "no rows"),
        (CLEAN.encode("utf-16-le").replace(b"\xf6", b"o"), 'encoding="utf-16"'),
        pytest.param("x" * 200_000, "begins with a field", id="endless field"),
        ("1;1.234;a;true;yes\n2;5;a;true;no\n", "'1.234'.*decimal="),
        ('1,"1,234",a,true,yes\n2,5,a,true,no\n', "'1,234'.*decimal="),
        ("1,abc,a,true,yes\n2,5,a,true,no\n3,6,a,true,no\n", "header=True or header=False"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text, **MODEL)


def test_options_settle_what_is_ambiguous(read):
    text = "1;1.234;0\n2;5;1\n"
    assert read(text, decimal=",").x[1].tolist() == [1234, 5]
    assert read(text, decimal=".").x[1].tolist() == [1.234, 5]
    assert read(text, decimal=".", header=True).x.to_dict("list") == {"1": [2], "1.234": [5]}


def test_a_decimal_comma_far_down_is_not_taken_for_thousands(read):
    with pytest.raises(InputError, match=r"Row 3002 .*decimal="):
        read("a;label\n" + "1;0\n" * 3000 + "1,234;1\n")


def test_a_table_of_text_shows_whether_it_has_a_header(read):
    rows = "p,x,y\ne,x,n\ne,b,y\np,b,n\n"
    assert read(rows, classes=["e", "p"]).y.tolist() == ["p", "e", "e", "p"]
    assert list(read("kind,cap,smell\n" + rows, classes=["e", "p"]).x) == ["cap", "smell"]
    assert read("3+,a\n1,b\n2,a\n3+,b\n0,a\n").total == 5


def test_numbered_names_are_a_header_and_numbers_below_them_are_data(read):
    data = read("0,1,2,3\n0,1,2,1\n5,6,7,0\n", columns=["0", "1", "2"])
    assert data.x.to_numpy().tolist() == [[0, 1, 2], [5, 6, 7]]
    assert read("a,b,c\n1,2,0\n", columns=["Column_0", "Column_1"]).x.shape == (1, 2)


def test_words_among_a_few_codes_are_categories(read):
    data = read("doors,country,label\n2,NA,0\n4,,1\n5more,US,1\n")
    assert data.x.doors.tolist() == ["2", "4", "5more"]
    assert data.x.country.fillna("gap").tolist() == ["NA", "gap", "US"]
    assert "'5more'" in data.findings[0] and "'NA' is a category" in data.findings[1]


def test_text_takes_the_spelling_of_the_models_categories(read):
    known = {0: [" Private", " State"], 1: ["007", "010"], 2: ["US", np.nan]}
    text = "job,zip,land,label\nprivate,007,NA,0\n State,010,US,1\n"
    x = read(text, categories=lambda names: known).x.fillna("gap")
    assert x.to_numpy().tolist() == [[" Private", "007", "gap"], [" State", "010", "US"]]


def test_a_column_after_the_label_is_left_out(read):
    text = "0,tcp,normal,20\n3,udp,neptune,15\n1,tcp,normal,21\n"
    for options in ({"classes": ["neptune", "normal"]}, {"classes": [0, 1]}, {"label": -2}):
        data = read(text, shape=(2,), **options)
        assert data.x.to_dict("list") == {0: [0, 3, 1], 1: ["tcp", "udp", "tcp"]}
        assert data.y[0] == data.y[2] != data.y[1]
        assert any(finding.code == "columns_left_out" for finding in data.findings)
    assert list(read(text, label="2", drop=["-1", 0]).x) == [0]
    with pytest.raises(InputError, match=r"takes 2 features.*has 3.*drop="):
        read(text, shape=(2,))
    with pytest.raises(InputError, match="no header"):
        read(text, label="class")


def test_the_default_label(read):
    assert read("Class,a,b\n1,2,3\n").y.tolist() == [1]
    last = read("x,y,kind\n1,2,3\n")
    assert last.y.tolist() == [3] and last.findings[0].code == "label_guessed"
    unlabelled = read("a,label\n1,0\n", labelled=False)
    assert unlabelled.y is None and list(unlabelled.x) == ["a"]


@pytest.mark.parametrize(
    ("written", "classes", "expected"),
    [
        ("1.0 0.0", [0, 1], [1, 0]),
        ("1 0", ["0", "1"], ["1", "0"]),
        ("TRUE false", [0, 1], [1, 0]),
        ("1 0", [False, True], [True, False]),
        ("1.10 1.1", ["1.1", "1.10"], ["1.10", "1.1"]),
        ("spam ham", None, [1, 0]),
        ("+1 -1", [0, 1], [1, 0]),
        ("None some", ["some", "None"], ["None", "some"]),
    ],
)
def test_labels_become_the_models_own(read, written, classes, expected):
    y = read("a,label\n" + "".join(f"1,{label}\n" for label in written.split()), classes=classes).y
    assert y.tolist() == expected and y.dtype.kind == np.array(expected).dtype.kind


def test_a_limit_samples_rows_and_keeps_the_whole_table_for_reference(read):
    text = "a,label\n" + "".join(f"{row},{row // 100}\n" for row in range(200))
    data, other = read(text, limit=20), read(text, limit=20, seed=1)
    assert data.x.a.tolist() == data.rows.tolist() == sorted(set(data.rows)) != other.rows.tolist()
    assert (data.y == data.rows // 100).all() and set(data.y) == {0, 1}
    assert data.total == len(data.reference) == 200 and len(data) == 20


def test_rows_of_pixels_become_images(read):
    data = read("label,a,b,c,d\n1,0,255,7,9\n", shape=(1, 2, 2))
    assert data.x.dtype == np.uint8 and data.x.tolist() == [[[[0, 255], [7, 9]]]]


def test_tables_past_the_limits_are_refused(read, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "TABLE_BYTES", 10_000)
    text = b"1,0\n" * 5000
    for content, name in ((text, "a.csv"), (gzip.compress(text), "a.csv.gz")):
        with pytest.raises(InputError, match="limit"):
            read(content, name)
    pd.DataFrame({"a": ["long" * 100] * 100, "label": 0}).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(InputError, match="bytes unpacked"):
        open_data(tmp_path / "a.parquet")


def test_a_file_of_rules_equals_the_call(tmp_path):
    toml, other = tmp_path / "rules.toml", tmp_path / "rules.json"
    toml.write_text('frozen = ["City"]\nrise = "age"\n[bounds]\nincome = {high = 1e6}\n')
    assert read_columns(toml, EXPECTED) == feint.Columns.of(
        EXPECTED, frozen=["city"], rise="age", bounds={"income": (None, 1e6)}
    )
    matrix = np.arange(12.0).reshape(4, 3)
    other.write_text(json.dumps({"scale": {"1": 2}, "frozen": [0]}))
    assert read_columns(other, matrix) == feint.Columns.of(matrix, scale={1: 2}, frozen=[0])
    assert read_columns(None, matrix) == feint.Columns.of(matrix)
    for text, message in (("froze = []", "'froze'"), ("frozen = [", "TOML"), ("rise=9", "rise")):
        toml.write_text(text)
        with pytest.raises(InputError, match=message):
            read_columns(toml, EXPECTED)


def test_dates_and_amounts_stay_as_they_are_spelled(tmp_path):
    (tmp_path / "a.csv").write_text("day,fee,n,label\n2020-01-02,$5,1,0\n2021-03-04,12%,2,1\n")
    data = open_data(tmp_path / "a.csv")
    assert data.x.to_numpy().tolist() == [["2020-01-02", "$5", 1], ["2021-03-04", "12%", 2]]
    assert [finding.code for finding in data.findings] == ["dates_as_text", "column_is_text"]


def test_parquets_decimals_are_numbers(tmp_path):
    pd.DataFrame({"fee": [Decimal("1.25")], "label": [0]}).to_parquet(tmp_path / "a.parquet")
    assert open_data(tmp_path / "a.parquet").x.fee.dtype == float


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "more than one column named 'a', at positions 0, 1"),
        ({"encoding": "runes"}, "no text encoding"),
        ({"label": "label", "shape": (3,)}, "or give labelled=False"),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, options, cause):
    (tmp_path / "a.csv").write_text("a,a,label\n1,2,0\n3,4,1\n")
    with pytest.raises(InputError, match=cause):
        open_data(tmp_path / "a.csv", **options)

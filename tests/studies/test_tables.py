"""Tables are read as they are meant, or refused with the cause."""

import duckdb
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nonlin
from nonlin.studies.columns import read_column
from nonlin.studies.dataset import make_dataset
from nonlin.studies.reading import read_table
from nonlin.studies.splits import make_splits, split_rows
from support.studies import blobs

pytestmark = pytest.mark.cpu_only

SIZES = [row * 37 % 101 / 4 for row in range(60)]
COLOURS, LABELS = ["red", "grün", "dark blue"] * 20, ["yes", "no"] * 30
COLUMNS = {"size": SIZES, "colour": COLOURS, "label": LABELS}
CLEAN = "size,colour,label\n" + "".join(map("{},{},{}\n".format, SIZES, COLOURS, LABELS))


def dataset(tmp_path, content, name="data.csv", encoding="utf-8", **options):
    file = tmp_path / name
    file.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return make_dataset(read_table(file, encoding), **{"target": "label", **options})


def is_clean(found):
    return found.digest() == make_dataset(COLUMNS, target="label").digest()


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", " | "),
        CLEAN.upper(),
        CLEAN.replace("ü", "u\u0308", 5),
        CLEAN.replace("red", "Red", 5),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n,,\n", 9),
        "Flowers of 2026\n\n" + CLEAN,
        "Flowers of 2026,,\n,,\n" + CLEAN,
        CLEAN.replace("\n", ",,\n"),
        "".join(f"{row or ''},{line}" for row, line in enumerate(CLEAN.splitlines(True))),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Exported:,today,\n" + CLEAN,
        CLEAN + "\nSource: a survey, 2026\nAll rights reserved,,\n",
        CLEAN + "Total,,60\n",
        CLEAN.replace("9.25", "size,colour,label\n9.25", 1),
    ],
    ids=range(18),
)
def test_other_spellings_of_a_file_give_the_same_data(text, tmp_path):
    assert is_clean(dataset(tmp_path, text))


def test_names_are_neither_patterns_nor_sql(tmp_path):
    (tmp_path / "a');--.csv").write_text("other,file\n1,2\n")
    column = "x'); DROP TABLE t;--"
    assert is_clean(
        dataset(tmp_path, CLEAN.replace("label", column), "[a]');--.csv", target=column)
    )


def test_parquet_and_other_encodings(tmp_path):
    assert is_clean(dataset(tmp_path, CLEAN))
    duckdb.read_csv(str(tmp_path / "data.csv"), dtype={"label": "VARCHAR"}).write_parquet(
        str(tmp_path / "p")
    )
    assert is_clean(dataset(tmp_path, (tmp_path / "p").read_bytes(), "data.parquet"))
    assert is_clean(dataset(tmp_path, CLEAN, encoding="utf-16"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("label", "class"), "No column is called 'label'.*'size', 'colour', 'class'"),
        (CLEAN[:200].rpartition("\n")[0], "Too few rows: 12"),
        (CLEAN.replace(",no", ",yes"), "only one class"),
        (CLEAN.replace("9.25", "unknown", 1), "'size' looks like numbers.*row 2 has 'unknown'"),
        (CLEAN.replace("9.25", '"1,250"', 1), "row 2 has '1,250'"),
        (CLEAN.replace("\n", "\n$")[:-1], r"row 1 has '\$0.0'"),
        (CLEAN.replace("9.25", "inf", 1), "has inf in data row 2"),
        (CLEAN.replace("colour", "size"), "'size' 2 times"),
        (CLEAN.replace("9.25,", "9.25,1,", 1), "Line 3 of .* has 4 cells"),
        (CLEAN + "1,red,yes,4\n", "Line 62 of .* has 4 cells"),
        (CLEAN.replace("9.25,", "", 1), "Line 3 of .* has 2 cells"),
        (CLEAN.replace("red", '"red', 1), "Cannot read line 2"),
        (CLEAN.replace("red", '"red', 1).replace("7.5,red", '7.5,red"'), "line 2 .*joins"),
        ("Title\n\n" + CLEAN.replace("9.25", "unknown", 1), "in line 5 data row 2"),
        (CLEAN.encode("cp1252"), "not utf-8 text"),
        (b"PAR1 and no more", "Cannot read"),
        ("1.5,2\n" * 60, "no header"),
        ("", "no row that names"),
    ],
    ids=range(18),
)
def test_what_cannot_be_read_safely_is_refused_with_the_cause(content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        dataset(tmp_path, content)


@pytest.mark.parametrize(
    "columns",
    [{"a": ["8.371", "950"] * 30}, {"a": ["8.371", "1.200"] * 30, "b": ["1,5", "2"] * 30}],
)
def test_a_point_that_may_group_thousands_is_not_guessed(columns):
    with pytest.raises(ValueError, match=r"'8\.371'.*grouped thousands"):
        make_dataset(columns, LABELS)
    assert make_dataset({"a": ["8.371", "0.950"] * 30}, LABELS).features["a"][0] == 8.371


def test_a_doubtful_column_can_be_declared_or_left_out():
    columns = COLUMNS | {"rooms": ["1", "2", "3", "more"] * 15}
    with pytest.raises(ValueError, match="'rooms' looks like numbers"):
        make_dataset(columns, target="label")
    assert is_clean(make_dataset(columns, target="label", ignore="Rooms"))
    declared = make_dataset(columns, target="label", categorical=["rooms"])
    assert make_splits(declared)[0].x.shape[1] == 1 + 3 + 4


def test_what_is_left_out_is_told():
    columns = COLUMNS | {
        "name": [f"p{i}" for i in range(60)],
        "label": ["", "NA", "yse", *LABELS[3:]],
    }
    notes = " ".join(make_dataset(columns, target="label").notes)
    assert "2 rows that have no label" in notes
    assert "column 'name'" in notes
    assert "misspelt: ['yse']" in notes


@given(st.lists(st.floats(-1e100, 1e100), min_size=1, max_size=9))
def test_numbers_survive_being_written(values):
    found = read_column("a", [*map(repr, values), "N/A", None])
    np.testing.assert_array_equal(found, [*values, np.nan, np.nan])


def test_encoding_and_filling_know_only_the_training_rows():
    sizes, colours = np.array(SIZES), np.array(COLOURS, dtype=object)
    training, validation, test = split_rows(make_dataset(COLUMNS, target="label"))
    assert sorted([*training, *validation, *test]) == list(range(60))
    assert [LABELS[row] for row in test].count("yes") == 6
    sizes[training[0]] = np.nan
    before = make_splits(make_dataset({"size": sizes, "colour": colours}, LABELS))
    sizes[validation], sizes[test], colours[test] = 1e6, np.nan, "never seen"
    after = make_splits(make_dataset({"size": sizes, "colour": colours}, LABELS))
    assert torch.equal(after[0].x, before[0].x)
    assert after[0].x[1:, 0].std(correction=0) == pytest.approx(1)
    assert after[2].x.unique(dim=0).tolist() == [[0, 1, 0, 0, 0]]


@pytest.mark.parametrize(
    ("y", "kind", "classes"),
    [
        (np.arange(120) % 3 * 5.0, None, 3),
        (np.arange(120) % 2 == 0, None, 2),
        (np.arange(120) % 3, "regression", None),
        (np.arange(120) % 3 + 0.5, None, None),
        (np.arange(120) % 3 + 0.5, "classification", 3),
        (np.arange(120), None, None),
        (np.arange(10_000) % 100, None, 100),
    ],
)
def test_the_kind_of_task_follows_the_target(y, kind, classes):
    assert make_dataset(blobs(len(y))[0], y, kind=kind).classes == classes


def test_tensors_lists_and_images_are_arrays():
    x, y = blobs()
    forms = [(x, y), (torch.tensor(x)[..., None], torch.tensor(y)[:, None]), (x.tolist(), [*y])]
    assert len({make_dataset(*form).digest() for form in forms}) == 1
    with pytest.raises(ValueError, match="120 rows, but y has 119"):
        make_dataset(x, y[1:])
    with pytest.raises(ValueError, match="one class or number for each row"):
        make_dataset(x, x)


def test_a_missing_package_names_its_install_command(monkeypatch):
    monkeypatch.setattr("nonlin.extras.find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r'pip install "\.\[studies\]"'):
        nonlin.compare()

"""Tables as people save them give the clean file's values, or a message that names the cause."""

import unicodedata

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from genbound._base.errors import InputError
from genbound._data.sample import table_of
from tests.data.helpers import assert_gives, codes, examples

X = np.array([[5.1, 1200, -0.25], [4.9, 35, 1.5], [6.0, 1234567, 2.125], [0.5, 7, 3]])
Y = [1, 0, 1, 0]
NAMES = ("petal width", "mass", "tilt")
CLEAN = (
    "petal width,mass,tilt,kind\n"
    "5.1,1200,-0.25,été\n4.9,35,1.5,NA\n6.0,1234567,2.125,été\n0.5,7,3,NA\n"
)
HEADER, *ROWS = CLEAN.splitlines()
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def lines(*rows):
    return "\n".join(rows) + "\n"


def indexed(title, start=0):
    return lines(title + HEADER, *(f"{at},{row}" for at, row in enumerate(ROWS, start)))


@pytest.fixture
def table(tmp_path):
    def write(text, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return examples(path, **options)

    return write


SAME = {
    "clean": (CLEAN, []),
    "tabs": (CLEAN.replace(",", "\t"), []),
    "semicolons": (CLEAN.replace(",", ";"), []),
    "decimal commas": (EUROPEAN, []),
    "decimal commas and tabs": (EUROPEAN.replace(";", "\t"), []),
    "thousands by points": (EUROPEAN.replace("1200", "1.200").replace("1234567", "1.234.567"), []),
    "thousands by commas": (CLEAN.replace("1200", '"1,200"').replace("1234567", '"1,234,567"'), []),
    "thousands by spaces": (EUROPEAN.replace("1234567", "1\u202f234\u202f567"), []),
    "typeset minus": (CLEAN.replace("-", "−"), []),
    "byte-order mark and CRLF": ("\ufeff" + CLEAN.replace("\n", "\r\n"), []),
    "CR": (CLEAN.replace("\n", "\r"), []),
    "blank rows": ("\n" + CLEAN.replace("\n", "\n,,,\n \n"), []),
    "spaces before quotes": (
        lines(*(", ".join(map('"{}"'.format, r.split(","))) for r in (HEADER, *ROWS))),
        [],
    ),
    "ragged empty cells": (CLEAN.replace("NA\n", "NA,,\n"), []),
    "full-width digits": (CLEAN.replace("35", "３５"), ["numbers-as-text"]),
    "spaces": (CLEAN.replace(",", " , "), []),
    "empty edge columns": (lines(*(f",{row},," for row in (HEADER, *ROWS))), []),
    "names in other case": (lines("Petal_Width, MASS ,Tilt,Kind", *ROWS), []),
    "decomposed accents": (CLEAN.replace("été", unicodedata.normalize("NFD", "été"), 1), []),
    "title": ("Flowers, as measured, 2024\nBy hand,,,\n\n" + CLEAN, ["title-lines"]),
    "separator line": ("sep=;\n" + EUROPEAN, ["title-lines"]),
    "pandas index": (indexed(","), ["index-column"]),
    "pandas index saved twice": (indexed("Unnamed: 0,"), ["index-column"]),
    "named index": (indexed("Id,", 101), ["index-column"]),
    "R's row names": (indexed("", 1), ["index-column"]),
    "no header": (lines(*ROWS), ["no-header"]),
    "no header, decimal commas": (EUROPEAN.partition("\n")[2], ["no-header"]),
    "numbers as header": (lines("0,1,2,label", *ROWS), ["numeric-header"]),
    "numpy's header": ("# " + CLEAN, []),
}


@pytest.mark.parametrize("form", SAME)
def test_an_ordinary_file_equals_the_clean_one(table, form):
    text, notes = SAME[form]
    bound = table(text, model_columns=NAMES, label="4" if "no-header" in notes else None)
    assert_gives(bound, X, Y)
    assert bound.classes == ("NA", "été")
    assert codes(bound) == notes


REFUSED = {
    "empty cell": ("Title\n\n" + CLEAN.replace("35", ""), "line 5, column 'mass': .* missing"),
    "NaN": (CLEAN.replace("1.5", "NaN"), "line 3, column 'tilt'.*missing"),
    "infinity": (CLEAN.replace("4.9", "1e999"), "line 3, column 'petal width'.*is inf"),
    "bad cell among decimal commas": (EUROPEAN.replace(";7;", ";x;"), "line 5, column 'mass'"),
    "a first row of gaps": (lines(HEADER, ",,,NA", *ROWS), "line 2, column 'petal width'"),
    "a gap and no header": (lines("5.1,,3,NA", *ROWS), "line 1, feature 1 .*missing"),
    "a slip and no header": (lines("5.1x,2,3,NA", *ROWS), "line 1, column '1'"),
    "no label": (CLEAN.replace("1.5,NA", "1.5,"), "line 3: the label is missing"),
    "short row": (CLEAN.replace("35,", ""), "line 3: the row has 3 cells"),
    "long row": (CLEAN.replace("35,", "3,5,"), "line 3: the row has 5 cells"),
    "every row long": (lines(HEADER, *(f"9,{row}" for row in ROWS)), "line 2: the row has 5"),
    "footer": (CLEAN + "Source: a survey\n", "line 6.*Source"),
    "duplicate names": (CLEAN.replace("tilt", "mass"), "several columns named 'mass'"),
    "nameless column": (CLEAN.replace("mass", ""), "column 2 has no name"),
    "thousands or decimals": ("a;b;k\n1.234;2;u\n5;3;v\n", "line 2, column 'a'.*1.234 or 1234"),
    "two decimal marks": (EUROPEAN.replace("4,9", "4.9"), "line 3.*another decimal mark"),
    "open quotation": (CLEAN.replace("1.5,NA", '1.5,"NA'), "line 3.*quotation"),
    "Latin-1": (CLEAN.encode("latin-1"), "not UTF-8.*encoding='cp1252'"),
    "UTF-16": (CLEAN.encode("utf-16"), "not UTF-8"),
    "UTF-16 without a mark": ("a,b\n1,2\n".encode("utf-16-le"), "not UTF-8"),
    "nothing": ("\n", "no examples"),
    "header only": (HEADER, "no examples"),
    "one column": (CLEAN.replace(",", " "), "not by spaces"),
    "no label's name": ("a,kind\n1,u\n2,v\n", "label=. It could be 'a', 'kind'"),
    "two label names": ("a,class,y\n1,0,1\n2,1,0\n", "label=. It could be 'class', 'y'"),
    "coordinates": ("x,y,c\n5,6,0\n7,8,1\n", "It could be 'x', 'y', 'c'"),
    "joined files": (CLEAN + "\ufeff" + CLEAN, "line 6 repeats the header"),
    "totals": (CLEAN + "Total,1235809,6.375,\n", "line 6 looks like a row of totals"),
    "totals with no word": (
        lines(HEADER, *ROWS * 3, ",3707427,,NA"),
        "line 14 looks like a row of totals",
    ),
    "totals in the labels": ("kind,a\n" + "u,1\nv,2\n" * 3 + "Total,9\n", "line 8 looks like"),
    "sums alone": ("a,kind\n" + "1,1\n0,0\n" * 9 + "9,9\n", "line 20 looks like"),
    "quotes that swallow rows": ('a\tkind\nx\tu\n"y\tv\nz\tu\nw"\tv\n', "line 3.*stray-quote"),
    "leading zeros": ("a,kind\n1,038\n2,38\n", "leading zeros"),
    "units": (lines(HEADER, "cm,g,°,name", *ROWS * 3), "line 2 has text above each column"),
    "two spellings": (CLEAN.replace("3,NA", "3,Na"), "'NA', 'Na'.*assume='similar-labels'"),
    "truth beside numbers": ("a,kind\n1,0\n2,1\n3,TRUE\n", "'1', 'True'"),
    "a spreadsheet's error": (CLEAN.replace("3,NA", "3,#N/A"), "line 5: the label is missing"),
    "spaces between columns": ("rain N B\n, , O\nfell V O\n" * 3, "not by spaces"),
    "a quotation in the header that swallows lines": (
        'a, "b,label\n1,x,0\n2,"two\nlines",1\n3,y,0\n',
        "line 1.*quotation",
    ),
    "a quotation that swallows lines": (CLEAN.replace(",été", ',"été'), "line 2.*quotation"),
    "a slip among decimal commas": (EUROPEAN.replace("6,0", "x"), "line 4.*'x' is not a number"),
    "header or row": (lines("400,410,420,kind", *ROWS * 3), "line 1.*'kind'.*label="),
    "measurements as labels": ("a,b\n1,0.5\n2,0.7\n", "look like measurements"),
}
LABELS = {
    **dict.fromkeys(["no label's name", "two label names", "coordinates"]),
    **dict.fromkeys(["a gap and no header", "a slip and no header", "header or row"], "4"),
    "thousands or decimals": "k",
    "measurements as labels": "b",
}


@pytest.mark.parametrize("form", REFUSED)
def test_a_faulty_file_is_refused_with_its_cause(table, form):
    text, message = REFUSED[form]
    with pytest.raises(InputError, match=message):
        table(text, label=LABELS.get(form, "kind")).arrays()


@pytest.mark.parametrize(
    ("text", "label", "columns", "notes"),
    [
        ("Label,a,b\n0,5,6\n1,7,8\n", None, ("a", "b"), []),
        ("a,y_true,b\n5,u,6\n7,v,8\n", None, ("a", "b"), []),
        ("y,a,b\n0,5,6\n1,7,8\n", None, ("a", "b"), []),
        ("a,Is Ill,b\n5,0,6\n7,1,8\n", "is_ill", ("a", "b"), []),
        ("0,5,6\n1,7,8\n", "1", None, ["no-header"]),
        ("400,kind,410\n5,u,6\n7,v,8\n", "kind", ("400", "410"), ["numeric-header"]),
    ],
)
def test_the_label_column_follows_the_rule(table, text, label, columns, notes):
    bound = table(text, label=label)
    assert_gives(bound, [[5, 6], [7, 8]], [0, 1])
    assert bound.columns == columns
    assert [note.code for note in bound.sample.notes] == notes


def test_an_unknown_label_column_is_named(table):
    with pytest.raises(InputError, match=r"no column 'sort'.*'kind'"):
        table(CLEAN, label="sort")


def test_columns_are_matched_by_name(table):
    assert_gives(table(CLEAN, model_columns=["tilt", "PetalWidth", "mass"]), X[:, [2, 0, 1]], Y)
    with pytest.raises(InputError, match="lacks 'height', and the model does not take 'mass'"):
        table(CLEAN, label="kind", model_columns=["tilt", "petal width", "height"])


def test_names_that_differ_only_in_case_stay_apart(table):
    bound = table("t,T,label\n1,2,0\n3,4,1\n", model_columns=["T", "t"])
    assert_gives(bound, [[2, 1], [4, 3]], [0, 1])


def test_a_feature_is_not_mistaken_for_an_index(table):
    assert table("index,b,label\n1.33,2,0\n1.52,4,1\n").columns == ("index", "b")
    assert table("id,b,label\n1,2,0\n1,4,1\n").columns == ("id", "b")
    counted = table(lines("visit,b,label", *(f"{at},3,{at % 2}" for at in range(12))))
    assert (counted.columns, codes(counted)) == (("visit", "b"), ["row-numbers"])


def test_what_pandas_and_numpy_write_is_read_exactly(tmp_path):
    x, y, path = (
        np.random.default_rng(0).normal(size=(30, 3)),
        np.arange(30) % 3,
        tmp_path / "t.csv",
    )
    frame = pd.DataFrame(x).assign(flag=x[:, 0] > 0, label=y.astype(float))
    for options in ({}, {"sep": ";", "decimal": ","}, {"index": False, "quoting": 1}):
        frame.to_csv(path, **options)
        assert_gives(examples(path), np.c_[x, x[:, 0] > 0], y)
    np.savetxt(path, np.c_[x, y], delimiter=",")
    assert_gives(examples(path, label="4"), x, y)


CELLS = st.sampled_from(["1", "0", "2.5", "1,5", "", " ", "a", "id", "label", "NA", '"', "1.234"])


@settings(max_examples=60)
@given(st.lists(st.lists(CELLS, min_size=1, max_size=4), max_size=5), st.sampled_from(",;\t"))
def test_any_table_is_refused_or_has_every_row_accounted_for(tmp_path_factory, rows, separator):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text(lines(*map(separator.join, rows)))
    try:
        bound = examples(path, label=table_of(path).columns[-1])
        assert len(bound.arrays()[1]) == bound.n
    except InputError:
        return
    if "title-lines" not in codes(bound) and '"' not in path.read_text():
        filled = sum(any(map(str.strip, row)) for row in rows)
        assert bound.n == filled - ("no-header" not in codes(bound))


def test_iris(shared):
    bound = examples(shared / "data/iris.csv", label="species")
    frame = pd.read_csv(shared / "data/iris.csv")
    assert_gives(bound, frame.iloc[:, :4].to_numpy(), np.repeat([0, 1, 2], 50))

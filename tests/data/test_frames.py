"""A table reaches a model as pandas would have read it."""

import io
import json

import numpy as np
import pandas as pd
import pytest

from benchmarks.fuzz_tables import one_round
from genbound._base.errors import InputError
from genbound._data import rows as limits
from genbound._data.digests import as_float32, of_rows
from genbound._data.sample import open_sample, table_of

TEXT = (
    "id, town,count,big,huge,part,flag,maybe,day,code,kind\n"
    "7, Zürich,+1,9007199254740993,18446744073709551615,1,True,true,2024-01-02,0x1F,NA\n"
    '8,"a, ""b""",-2,1,1,,FALSE,,2024-01-03,10,1.10\n'
    "9,,3,2,2,3,True,False,2024-01-04,11,1.1\n"
)


@pytest.fixture
def write(tmp_path):
    def to_file(text, name="a.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return to_file


def rows(sample):
    return pd.concat([frame for _, frame, _ in sample.chunks()])


def codes(sample):
    return [note.code for note in sample.notes]


@pytest.mark.parametrize("encoding", [None, "cp1252", "utf-16"])
@pytest.mark.parametrize("blank_line", ["", " \n"])
def test_a_text_table_has_the_types_of_read_csv(write, monkeypatch, encoding, blank_line):
    monkeypatch.setattr(limits, "CHUNK_VALUES", 1)
    path = write(TEXT + blank_line, encoding=encoding or "utf-8")
    sample = open_sample(path, {"label": "kind", "encoding": encoding}, aside=["Town"])
    expected = pd.read_csv(io.StringIO(TEXT)).drop(columns="kind")
    pd.testing.assert_frame_equal(rows(sample), expected, check_exact=True)
    assert sample.labels() == ("1.1", "1.10", "NA")
    assert (sample.label, sample.row_numbers, sample.aside) == ("kind", ("id",), ("town",))
    assert (sample.shape, sample.columns[0]) == ((8,), "count")


@pytest.mark.parametrize(
    ("encoding", "message"), [("ascii", "not ascii"), ("hex", "not a text encoding")]
)
def test_a_wrong_encoding_is_named(write, encoding, message):
    with pytest.raises(InputError, match=message):
        table_of(write(TEXT), {"encoding": encoding})


def test_parquet_has_the_types_of_read_parquet_in_every_chunk(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_VALUES", 1)
    frame = pd.DataFrame(
        {
            "sepal.length": np.arange(9, dtype=np.float32),
            "grade": pd.Categorical(list("aaaabbbbb"), ["z", "b", "a"], ordered=True),
            "nullable": pd.array([1] * 8 + [None], "Int64"),
            "flag": [True] * 8 + [None],
            "day": pd.date_range("2024-01-01", periods=9, tz="UTC"),
            "label": list("ababababa"),
        }
    )
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=4)
    expected = pd.read_parquet(tmp_path / "a.parquet").drop(columns="label")
    for data in (tmp_path / "a.parquet", frame):
        for start, chunk, _ in open_sample(data).chunks():
            pd.testing.assert_frame_equal(chunk, expected[start : start + 4])


def test_parts_that_differ_in_their_types_are_read_as_one_table(tmp_path):
    pd.DataFrame({"a": [1.5], "b": [1], "label": 0}).to_parquet(tmp_path / "0.parquet")
    pd.DataFrame({"b": [None], "a": [2], "label": 1}).to_parquet(tmp_path / "1.parquet")
    pd.testing.assert_frame_equal(pd.concat(table_of(tmp_path).frames()), pd.read_parquet(tmp_path))


def test_parts_of_different_tables_are_refused(tmp_path):
    pd.DataFrame({"a": [1], "label": 0}).to_parquet(tmp_path / "0.parquet")
    pd.DataFrame({"a": [1], "b": 2, "label": 0}).to_parquet(tmp_path / "1.parquet")
    with pytest.raises(InputError, match="only one of them has 'b'"):
        open_sample(tmp_path)


def test_a_workbook_reaches_a_model_as_read_excel_gives_it(tmp_path):
    days = pd.to_datetime(["2024-01-02", "2024-01-03 10:30", None], format="ISO8601")
    columns = {"a": [0.1, "#DIV/0!", 0.25], "town": ["u, v", None, "w"], "day": days}
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as book:
        pd.DataFrame({"Exported": ["by hand"]}).to_excel(book, sheet_name="Cover", index=False)
        pd.DataFrame(columns).assign(label=[0, 1, 1]).to_excel(book, sheet_name="Rows", index=False)
    expected = pd.read_excel(path, "Rows").drop(columns="label")
    pd.testing.assert_frame_equal(rows(open_sample(path)), expected)


@pytest.mark.parametrize("state", ["visible", "hidden"])
def test_one_of_several_sheets_must_be_chosen(tmp_path, state):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as book:
        for name, n in [("old", 3), ("new", 5)]:
            pd.DataFrame({"a": [0.5] * n, "label": 1}).to_excel(book, sheet_name=name, index=False)
        book.book["old"].sheet_state, book.book.active = state, 1
    for options in ({}, {"sheet": "newer"}):
        with pytest.raises(InputError, match=r"sheets 'old', 'new'.*sheet="):
            open_sample(path, options)
    assert [open_sample(path, {"sheet": name}).n for name in ("old", "new")] == [3, 5]


def test_json_lines_name_a_faulty_line(write):
    for line in ("[1]", '{"a": 2'):
        with pytest.raises(InputError, match="line 3 is not a JSON object"):
            open_sample(write(f'{{"a": 1, "label": 0}}\n\n{line}\n{{"a": 3}}\n', "a.jsonl"))
    with pytest.raises(InputError, match="line 3: the label is missing"):
        open_sample(write('{"a": 1, "label": 0}\n\n{"a": 2}\n', "a.jsonl")).labels()


@pytest.mark.parametrize(
    ("text", "first", "n"),
    [
        ("text\tmood\nup 1, 2, 3\tgood\ndown\tbad\nso so\tbad\n", "up 1, 2, 3", 3),
        ("p\tmood\n" + "[0.7, 0.1, 0.2]\tgood\n" * 4, "[0.7, 0.1, 0.2]", 4),
        ("text,mood\n" + "fine,good\n" * 6 + "Average,bad\n", "fine", 7),
        ('text,mood\n"one\n\ntwo; 3; 4",good\nx,bad\n', "one\n\ntwo; 3; 4", 2),
        ("Rain,wet,bad\nSun,dry,good\nFog,wet,bad\n", "Rain", 3),
        ("Rain,It rained,1\nSun,It shone,0\nFog,It hid,1\n", "Rain", 3),
    ],
)
def test_sentences_do_not_hide_the_outline(write, text, first, n):
    sample = open_sample(write(text), {"label": "mood" if "mood" in text else "3"})
    assert (rows(sample).iloc[0, 0], sample.n) == (first, n)


def test_one_column_is_a_table_without_labels(write):
    path = write('sentence\n"Good, 1"\nbad; very\nfine\n')
    assert rows(open_sample(path, labelled=False)).sentence.tolist()[:2] == ["Good, 1", "bad; very"]


def test_the_label_is_the_one_column_that_the_model_does_not_name(write):
    path = write("id,sex,Class,ill,site\n1,f,50,0,1\n2,m,61,1,2\n")
    sample = open_sample(path, {"drop": "site"}, aside=["sex"], inputs=["class"])
    assert (sample.label, sample.columns) == ("ill", ("Class",))
    assert list(rows(sample)) == ["id", "sex", "Class"]
    with pytest.raises(InputError, match="It could be 'ill', 'site'"):
        open_sample(path, aside=["sex"], inputs=["class"])


def test_an_option_that_does_not_apply_is_refused_for_the_main_data(write):
    path, pair = write("a,b,label\n1,2,0\n"), (pd.DataFrame({"a": [1], "b": 2}), [0])
    assert open_sample(pair, {"drop": ["A"]}).columns == ("b",)
    for data in (path, pair, (np.ones((1, 2)), [0])):
        for options in ({"drop": "ward"}, {"sheet": "ward"}):
            with pytest.raises(InputError, match=r"ward|drop=|sheet="):
                open_sample(data, options)
            assert open_sample(data, options, main=False).shape == (2,)


def test_text_is_given_as_it_is_written(write):
    table = table_of(write("code,a,label\n01,1,0\nNone,2,1\n,3,1\n"))
    assert open_sample(table).written("code").fillna("-").tolist() == ["01", "None", "-"]
    assert open_sample(table.take(np.array([1, 0]))).written("code").tolist() == ["None", "01"]


def test_a_column_of_outcomes_is_read_as_numbers(write):
    table = table_of(write("a,b,c,d\n37%,C,TRUE,P\n2.5%,P,,N\n1,I,0.5,P\n0,N,false,N\n"))
    expected = [[0.37, 0.025, 1, 0], [1, 0.5, 0, 0], [1, np.nan, 0.5, 0]]
    np.testing.assert_array_equal([table.numbers(name) for name in "abc"], expected)
    with pytest.raises(InputError, match="line 3, column 'd': 'N' is not a number"):
        table.take(np.array([1, 2])).numbers("d")


RECORDS = [
    {"id": at, "scores": {"f1.5": {"value": grade}}, "answers": [str(at)], "label": at}
    for at, grade in enumerate("CPI")
]


@pytest.mark.parametrize(
    ("text", "name", "sheet"),
    [
        ("\n".join(map(json.dumps, RECORDS)), "a.jsonl", None),
        ("\n".join(map(json.dumps, RECORDS)), "a.json", None),
        (json.dumps(RECORDS, indent=1), "a.jsonl", None),
        (json.dumps({"meta": {"n": 3}, "data": {"rows": RECORDS}}), "a.json", None),
        (json.dumps({"eval": {}, "samples": RECORDS, "reductions": [{}]}), "a.json", None),
        (
            json.dumps({"evalId": 1, "results": {"prompts": [{}], "results": RECORDS}}),
            "a.json",
            None,
        ),
        (json.dumps({"train": [{}], "test": RECORDS}), "a.json", "test"),
    ],
    ids=["lines", "lines as .json", "array", "document", "Inspect", "promptfoo", "splits"],
)
def test_json_records_have_nested_values_as_columns(write, text, name, sheet):
    table = table_of(write(text, name), {"sheet": sheet})
    assert table.numbers("scores.f1.5.value").tolist() == [1, 0.5, 0]
    assert table.labels("answers.0").tolist() == ["0", "1", "2"]
    with pytest.raises(InputError, match=r"lists or dictionaries.*'scores\.f1\.5\.value'"):
        table.labels("scores")
    with pytest.raises(InputError, match=r"inside 'answers': 'answers\.0'"):
        table.column("answers.1")


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"train": RECORDS, "test": RECORDS}, "'train', 'test'. Choose with sheet="),
        ({"label": {"0": 1}}, "orient='records'"),
        ([{"label": 1}, 2], "record 2 is not a JSON object"),
        ({"eval": {}, "status": "cancelled", "samples": RECORDS}, "assume='unfinished-log'"),
    ],
)
def test_json_without_clear_records_is_refused(write, document, message):
    with pytest.raises(InputError, match=message):
        table_of(write(json.dumps(document), "a.json"))


def test_float32_saved_as_text_is_restored(write):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"score": rng.random(50, np.float32) ** 9, "price": rng.random(50).round(2)}
    )
    saved = next(table_of(write(frame.to_csv(index=False))).frames())
    assert of_rows([saved]) != of_rows([frame])
    assert of_rows([frame]) in [of_rows([x]) for x in as_float32(saved)]


@pytest.mark.parametrize("cells", [[[1, 2], [1]], [[], []], [[1], None], [["a"], ["b"]]])
def test_a_column_of_lists_must_make_one_array(write, cells):
    records = json.dumps([{"x": cell, "label": at} for at, cell in enumerate(cells)])
    with pytest.raises(InputError, match="equally long lists of numbers"):
        open_sample(write(records, "a.json"))


def test_a_column_of_missing_values_needs_no_decimal_mark(write):
    assert table_of(write("a;b;label\n1;NA;0\n2;;1\n")).column("b").isna().all()


def test_a_reading_that_may_surprise_is_told(write):
    sample = open_sample(write('a,b,label\n1,"1,200.5",0\n#DIV/0!,2,1\n3,4,1\n'))
    assert codes(sample) == ["numbers-as-text", "number-format"]
    assert "line 3, column 'a' is not a number" in sample.notes[0].message


def test_random_tables_read_back_and_damaged_ones_are_read_or_refused(tmp_path):
    assert {one_round(seed, tmp_path) for seed in range(30)} == {"read", "refused"}
    assert one_round(6775, tmp_path) == "refused"  # A column of a Parquet file is cut short.


@pytest.mark.parametrize("name", ["adult_test", "sst2_dev"])
def test_public_tables(shared, name):
    path = shared / f"data/{name}.csv"
    pd.testing.assert_frame_equal(pd.concat(table_of(path).frames()), pd.read_csv(path))


def test_a_frames_columns_are_names_if_they_are_text():
    frame = pd.DataFrame({0: [1, 2], 1: [3, 4], "label": [0, 1]})
    assert open_sample(frame).columns is None
    assert open_sample(frame.rename(columns=str)).columns == ("0", "1")


def test_a_row_may_be_longer_than_a_cell(write):
    row = f"{'x' * 70_000},{'y' * 70_000}"
    assert table_of(write(f"a,b\n{row}\n")).columns == ("a", "b")
    with pytest.raises(InputError, match=r"line 2.*limit"):
        table_of(write(f'a,b\n"{row}",1\n'))


@pytest.mark.parametrize(
    ("more", "code"),
    [("id,a,label", "repeated-header"), ("Total,,9", "summary-row"), ("9,45,9", "summary-row")],
)
def test_a_frame_with_a_row_that_is_no_example_is_refused(more, code):
    text = "id,a,label\n" + "".join(f"{at},5,1\n" for at in range(9)) + more
    with pytest.raises(InputError, match=f"row 9 .*assume='{code}'"):
        table_of(pd.read_csv(io.StringIO(text)))

"""A table reaches a model as pandas would have read it."""

import io

import numpy as np
import pandas as pd
import pytest

from benchmarks.fuzz_tables import one_round
from genbound._base.errors import InputError
from genbound._data import rows as limits
from genbound._data.readers.tables import open_table
from genbound._data.sample import open_sample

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
    sample = open_sample(path, label="kind", encoding=encoding, aside=["Town"])
    expected = pd.read_csv(io.StringIO(TEXT)).drop(columns="kind")
    pd.testing.assert_frame_equal(rows(sample), expected, check_exact=True)
    assert sample.labels() == ("1.1", "1.10", "NA")
    assert (sample.label, sample.row_numbers, sample.aside) == ("kind", ("id",), ("town",))
    assert (sample.shape, sample.columns[0]) == ((8,), "count")


@pytest.mark.parametrize(("encoding", "message"), [("ascii", "not ascii"), ("hex", "not an enc")])
def test_a_wrong_encoding_is_named(write, encoding, message):
    with pytest.raises(InputError, match=message):
        open_table(write(TEXT), encoding=encoding)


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


def test_parts_of_different_tables_are_refused(tmp_path):
    pd.DataFrame({"a": [1], "label": 0}).to_parquet(tmp_path / "0.parquet")
    pd.DataFrame({"a": [1], "b": 2, "label": 0}).to_parquet(tmp_path / "1.parquet")
    with pytest.raises(InputError, match="only one of them has 'b'"):
        open_sample(tmp_path)


def test_a_workbook_says_which_sheet_was_read(tmp_path):
    frame = pd.DataFrame({"a": [0.1, 0.25], "town": ["u, v", None], "label": [0, 1]})
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"Exported today": ["by hand"]}).to_excel(
            book, sheet_name="Cover", index=False
        )
        frame.to_excel(book, sheet_name="Rows", index=False)
    sample = open_sample(tmp_path / "a.xlsx")
    pd.testing.assert_frame_equal(rows(sample), pd.read_excel(book, "Rows")[["a", "town"]])
    assert "Only the sheet 'Rows'" in sample.notes[0].message


def test_json_lines_name_a_faulty_line(write):
    with pytest.raises(InputError, match="line 3 is not a JSON object"):
        open_sample(write('{"a": 1, "label": 0}\n\n[1]\n', "a.jsonl"))
    with pytest.raises(InputError, match="line 3: the label is missing"):
        open_sample(write('{"a": 1, "label": 0}\n\n{"a": 2}\n', "a.jsonl")).labels()


@pytest.mark.parametrize(
    ("text", "first", "n"),
    [
        ("text\tmood\nup 1, 2, 3\tgood\ndown\tbad\nso so\tbad\n", "up 1, 2, 3", 3),
        ('text,mood\n"one\n\ntwo; 3; 4",good\nx,bad\n', "one\n\ntwo; 3; 4", 2),
        ("Rain,It rained,1\nSun,It shone,0\nFog,It hid,1\n", "Rain", 3),
    ],
)
def test_sentences_do_not_hide_the_outline(write, text, first, n):
    sample = open_sample(write(text), label="mood" if "mood" in text else "3")
    assert (rows(sample).iloc[0, 0], sample.n) == (first, n)


def test_one_column_is_a_table_without_labels(write):
    path = write('sentence\n"Good, 1"\nbad; very\nfine\n')
    assert rows(open_sample(path, labelled=False)).sentence.tolist()[:2] == ["Good, 1", "bad; very"]


def test_columns_aside_are_not_guessed_to_be_the_labels(write):
    path = write("sex,age,ill,site\nf,50,0,1\nm,61,1,2\n")
    sample = open_sample(path, aside=["sex", "site"])
    assert (sample.label, sample.columns, list(rows(sample))) == (
        "ill",
        ("age",),
        ["sex", "age", "site"],
    )
    with pytest.raises(InputError, match="'ward' does not name one column"):
        open_sample(path, aside=["ward"])


def test_text_is_the_label_where_the_last_column_cannot_be(write):
    assert open_sample(write("kind,a,b\nu,1,0.5\nv,2,0.5\nu,1,0.5\n")).label == "kind"


def test_a_reading_that_may_surprise_is_told(write):
    sample = open_sample(write('a,b,label\n1,"1,200.5",0\n#DIV/0!,2,1\n3,4,1\n'))
    assert codes(sample) == ["numbers-as-text", "number-format"]
    assert "line 3, column 'a': '#DIV/0!'" in sample.notes[0].message


def test_random_tables_read_back_and_damaged_ones_are_read_or_refused(tmp_path):
    assert {one_round(seed, tmp_path) for seed in range(80)} == {"read", "refused"}
    assert one_round(6775, tmp_path) == "refused"  # A column of a Parquet file is cut short.


@pytest.mark.parametrize("name", ["adult_test", "sst2_dev"])
def test_public_tables(shared, name):
    path = shared / f"data/{name}.csv"
    pd.testing.assert_frame_equal(pd.concat(open_table(path).frames()), pd.read_csv(path))


def test_a_frames_columns_are_names_if_they_are_text():
    frame = pd.DataFrame({0: [1, 2], 1: [3, 4], "label": [0, 1]})
    assert open_sample(frame).columns is None
    assert open_sample(frame.rename(columns=str)).columns == ("0", "1")


def test_a_row_may_be_longer_than_a_cell(write):
    row = f"{'x' * 70_000},{'y' * 70_000}"
    assert open_table(write(f"a,b\n{row}\n")).columns == ("a", "b")
    with pytest.raises(InputError, match=r"line 2.*limit"):
        open_table(write(f'a,b\n"{row}",1\n'))

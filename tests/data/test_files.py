"""Every format gives the same examples, streams, and refuses a damaged file at once."""

import gzip
import io
import struct
import tracemalloc
import zipfile
import zlib

import numpy as np
import pandas as pd
import pytest
from PIL import ExifTags, Image

from genbound._base.errors import InputError
from genbound._data import rows as limits
from genbound._data.digests import row_hashes
from genbound._data.examples import as_numbers
from genbound._data.sample import open_sample
from tests.data.helpers import assert_gives, codes, examples, idx_bytes, write_idx

X = np.random.default_rng(0).integers(0, 256, (9, 5, 6), dtype=np.uint8)
Y = np.repeat([0, 1, 2], 3)
FLAT = X.reshape(9, -1)
FRAME = pd.DataFrame(FLAT).add_prefix("p").assign(label=Y)


def npz(folder, save=np.savez, **arrays):
    save(folder / "a.npz", **(arrays or {"x": X, "y": Y}))
    return folder / "a.npz"


def parquet(folder, frame=FRAME):
    frame.to_parquet(folder / "a.parquet", row_group_size=4)
    return folder / "a.parquet"


def written(path, write, **options):
    write(path, **options)
    return path


def parquet_parts(folder):
    for start in (0, 4, 8):
        name = {0: "a.snappy.parquet", 4: "b.parquet.gzip", 8: "c/00000_0"}[start]
        (folder / name).parent.mkdir(exist_ok=True)
        FRAME[start : start + 4].to_parquet(folder / name, index=False)
    (folder / "_SUCCESS").touch()
    return folder


def images(folder, x=X):
    for at, (pixels, label) in enumerate(zip(x, Y, strict=True)):
        (folder / str(label)).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{label}/{at}.png")
    return folder


FORMATS = {
    "npz": npz,
    "compressed npz": lambda f: npz(f, np.savez_compressed),
    "npz in Fortran order": lambda f: npz(f, X=np.asfortranarray(X), y=Y.astype(str)),
    "big-endian npz": lambda f: npz(f, x=X.astype(">f8"), y=Y[:, None].astype(">f4")),
    "idx": lambda f: write_idx(f, X, Y),
    "gzipped idx": lambda f: write_idx(f, X, Y, ".gz"),
    "parquet": parquet,
    "parquet with an index": lambda f: parquet(f, FRAME.set_index(np.arange(9) ** 2)),
    "parquet of lists": lambda f: parquet(f, pd.DataFrame({"x": X.tolist(), "label": Y})),
    "parquet parts": parquet_parts,
    "parquet by label": lambda f: written(f / "a", FRAME.to_parquet, partition_cols=["label"]),
    "csv": lambda f: written(f / "a.csv", FRAME.to_csv, index=False),
    "gzipped csv": lambda f: written(f / "a.CSV.gz", FRAME.to_csv, index=False),
    "json lines": lambda f: written(f / "a.jsonl", FRAME.to_json, orient="records", lines=True),
    "workbook": lambda f: written(f / "a.xlsx", FRAME.to_excel, startrow=2, startcol=1),
    "images": images,
    "frame": lambda f: FRAME,
}


@pytest.mark.parametrize("form", FORMATS)
def test_every_format_gives_the_same_examples(tmp_path, monkeypatch, form):
    monkeypatch.setattr(limits, "CHUNK_VALUES", 60)
    bound = examples(FORMATS[form](tmp_path), input_shape=(1, 5, 6), outputs=3)
    plain = examples((FLAT, Y))
    assert_gives(bound, X[:, None], Y)
    assert bound.digest() == plain.digest()
    batches = list(bound.batches(4))
    assert [len(batch.y) for batch in batches] == [4, 4, 1]
    hashes = np.concatenate([row_hashes(batch.values) for batch in batches])
    np.testing.assert_array_equal(hashes, row_hashes(FLAT))


@pytest.mark.parametrize("form", ["npz", "idx", "memory map"])
def test_a_pass_holds_a_small_part_of_the_data(tmp_path, monkeypatch, form):
    monkeypatch.setattr(limits, "CHUNK_VALUES", 2**15)
    x, y = np.ones((1000, 64, 64), np.uint8), np.arange(1000) % 2
    np.save(tmp_path / "x.npy", x)
    data = {
        "npz": lambda: npz(tmp_path, np.savez_compressed, x=x, y=y),
        "idx": lambda: write_idx(tmp_path, x, y, ".gz"),
        "memory map": lambda: (np.load(tmp_path / "x.npy", mmap_mode="r"), y),
    }[form]()
    tracemalloc.start()
    try:
        rows = sum(len(batch.y) for batch in examples(data).batches(8))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert rows == 1000
    assert peak < x.nbytes / 4


@pytest.mark.parametrize("form", FORMATS)
def test_every_format_opens_without_its_labels(tmp_path, form):
    sample = open_sample(FORMATS[form](tmp_path), labelled=False)
    chunks = [as_numbers(sample, rows, start) for start, rows, y in sample.chunks() if y is None]
    np.testing.assert_array_equal(np.concatenate(chunks).reshape(9, -1), FLAT)
    assert sample.known is sample.label is None


def test_unlabelled_files_need_no_labels(tmp_path):
    (flat := tmp_path / "flat").mkdir()
    for at, pixels in enumerate(X):
        Image.fromarray(pixels).save(flat / f"{at}.png")
    (bare := tmp_path / "bare-idx3-ubyte").write_bytes(idx_bytes(X))
    for path in (flat, bare, npz(tmp_path, x=X)):
        sample = open_sample(path, labelled=False)
        np.testing.assert_array_equal(sample.first.reshape(5, -1), FLAT[:5])
        assert (sample.n, sample.notes) == (9, ())


@pytest.mark.parametrize(
    "form", ["npz", "compressed npz", "idx", "gzipped idx", "parquet", "workbook"]
)
@pytest.mark.parametrize("kept", [0.5, 0.97])
def test_a_truncated_file_is_refused_on_opening(tmp_path, form, kept):
    path = FORMATS[form](tmp_path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match="truncated"):
        open_sample(path)


def test_a_flipped_bit_fails_the_checksum(tmp_path):
    x = np.random.default_rng(0).integers(0, 256, (9, 50, 60), dtype=np.uint8)
    for path in (npz(tmp_path, x=x, y=Y), write_idx(tmp_path, x, Y, ".gz")):
        data = bytearray(path.read_bytes())
        data[20_000] ^= 1
        path.write_bytes(data)
        with pytest.raises(InputError, match="CRC"):
            examples(path).arrays()


@pytest.mark.parametrize(
    ("suffix", "claimed", "message"),
    [
        ("", (2**31, 2**31, 2**31), "header claims"),
        ("", (8, 5, 6), "holds more"),
        (".gz", (10, 5, 6), "header claims 316 bytes.*only 286"),
        (".gz", (10**8, 28, 28), "256-fold"),
    ],
)
def test_an_idx_header_must_match_its_file(tmp_path, suffix, claimed, message):
    path = write_idx(tmp_path, X, Y, suffix)
    path.write_bytes((gzip.compress if suffix else bytes)(idx_bytes(X, claimed)))
    with pytest.raises(InputError, match=message):
        open_sample(path)


def test_a_gzip_file_of_several_members_is_whole(tmp_path):
    path, data = write_idx(tmp_path, X, Y, ".gz"), idx_bytes(X)
    path.write_bytes(gzip.compress(data[:99]) + gzip.compress(data[99:]))
    assert_gives(examples(path), X[:, None], Y)


def test_idx_needs_its_labels(tmp_path):
    path, labels = write_idx(tmp_path, X, Y[:8]), tmp_path / "a-labels-idx1-ubyte"
    with pytest.raises(InputError, match="9 examples but 8 labels"):
        open_sample(path)
    with pytest.raises(InputError, match="Give the images file"):
        open_sample(labels)
    labels.unlink()
    with pytest.raises(InputError, match="a-labels-idx1-ubyte"):
        open_sample(path)


def test_an_npy_header_must_match_its_file(tmp_path):
    header = io.BytesIO()
    fields = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile(npz(tmp_path, y=Y), "a") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(InputError, match="header claims 8,000,000,000,128 bytes"):
        open_sample(tmp_path / "a.npz")


def test_a_file_that_unpacks_too_far_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "GIB", 2**20)
    with pytest.raises(InputError, match="store it uncompressed"):
        open_sample(npz(tmp_path, np.savez_compressed, x=np.zeros((9, 2**15)), y=Y))


def test_npz_members(tmp_path):
    with pytest.raises(InputError, match="could run code"):
        open_sample(npz(tmp_path, x=X, y=Y.astype(object)))
    with pytest.raises(InputError, match="named x and y; it has 'arr_0', 'arr_1'"):
        open_sample(npz(tmp_path, arr_0=X, arr_1=Y))
    assert examples(npz(tmp_path, x=X, y=Y, clean=Y % 2), label="clean").classes == ("0", "1")
    with pytest.raises(InputError, match="label='claen' is none of"):
        examples(tmp_path / "a.npz", label="claen")
    splits = {"x": X, "y": Y, "X_test": X[:4], "y_test": Y[:4]}
    for data in (npz(tmp_path, **splits), splits):
        with pytest.raises(InputError, match=r"'x', 'X_test'\. Choose with sheet="):
            open_sample(data)
        assert open_sample(data, {"sheet": "X_test"}).n == 4
    with pytest.raises(InputError, match="no examples"):
        open_sample(npz(tmp_path, x=X[:0], y=Y[:0]))
    assert codes(examples(npz(tmp_path, x=X, y=Y, weight=Y))) == ["unused-arrays"]


def test_other_paths_are_refused(tmp_path):
    (tmp_path / "a.eval").write_bytes(b"PK")
    for name, message in [
        ("a.eval", "inspect log convert.*csv"),
        ("b.csv", "no such"),
        ("", "no class"),
    ]:
        with pytest.raises(InputError, match=message):
            open_sample(tmp_path / name)


def test_parquet_names_a_bad_cell(tmp_path):
    frame = pd.DataFrame({"a": pd.array([1] * 6 + [None] * 3, "Int64"), "b": 0.5, "label": Y})
    with pytest.raises(InputError, match=r"row 6 .*column 'a'.*missing"):
        examples(parquet(tmp_path, frame)).arrays()
    for wrong in ("red", pd.Timestamp("2024-01-01")):
        with pytest.raises(InputError, match=r"column 'a'.*not a number"):
            examples(parquet(tmp_path, frame.assign(a=wrong)))
    with pytest.raises(InputError, match=r"row 8 .*label is missing"):
        examples(parquet(tmp_path, frame.assign(a=1, label=["u", "v"] * 4 + [None])))


@pytest.mark.parametrize("column", ["a", "label"])
def test_parquet_with_damaged_text_is_refused(tmp_path, column):
    path = tmp_path / "a.parquet"
    frame = pd.DataFrame({"a": 0.5, "label": Y}).assign(**{column: ["été", "v"] * 4 + ["v"]})
    frame.to_parquet(path, compression=None)
    path.write_bytes(path.read_bytes().replace("été".encode(), b"\xc3\xa9t\xff\xff"))
    with pytest.raises(InputError, match="not a Parquet file"):
        examples(path).arrays()


def test_colour_images_reach_either_layout(tmp_path):
    x = np.random.default_rng(0).integers(0, 256, (9, 5, 6, 3), dtype=np.uint8)
    assert_gives(examples(images(tmp_path, x)), x.transpose(0, 3, 1, 2), Y)
    assert_gives(examples(tmp_path, input_shape=(5, 6, 3)), x, Y)
    with pytest.raises(InputError, match=r"flattened in two ways.*layout='nchw'"):
        examples(tmp_path, input_shape=(90,))
    flat = x.transpose(0, 3, 1, 2).reshape(9, -1)
    assert_gives(examples(tmp_path, input_shape=(90,), layout="nchw"), flat, Y)


def test_sixteen_bit_images_keep_their_values(tmp_path):
    x = X.astype(np.uint16) * 257
    assert_gives(examples(images(tmp_path, x)), x[:, None], Y)


def test_what_an_image_folder_leaves_out_is_told(tmp_path):
    images(tmp_path)
    (tmp_path / "empty").mkdir()
    for name in ("README.txt", "0/._0.png", "1/Thumbs.db"):
        (tmp_path / name).write_text("no image")
    Image.fromarray(X[0]).convert("RGBA").save(tmp_path / "0/0.png")
    bound = examples(tmp_path)
    assert_gives(bound, X[:, None].repeat(3, axis=1), Y)
    assert codes(bound) == ["grey-images", "transparency"]
    Image.fromarray(X[0]).save(tmp_path / "0/more.jfif", "JPEG")
    assert open_sample(tmp_path).n == 10
    for name in ("0/photo.heic", "loose.png"):
        (tmp_path / name).touch()
        with pytest.raises(InputError, match=f"'{name}'.*assume='stray-files'"):
            open_sample(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [("test-0.parquet", "several-splits"), ("more.csv", "more.csv"), ("x.bin", "not a Parquet")],
)
def test_a_folder_of_parquet_parts_holds_nothing_else(tmp_path, name, message):
    FRAME.to_parquet(tmp_path / "train-0.parquet")
    (tmp_path / name).write_text("1")
    with pytest.raises(InputError, match=message):
        open_sample(tmp_path)


@pytest.mark.parametrize("form", ["folder", "list", "dataset"])
def test_a_picture_with_a_rotation_tag_is_turned_only_as_told(tmp_path, form):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = 6
    (tmp_path / "a").mkdir()
    Image.fromarray(X[0]).save(tmp_path / "a/1.png", exif=tags)
    with Image.open(tmp_path / "a/1.png") as picture:
        data = {"folder": tmp_path, "list": ([picture], [0]), "dataset": [(picture, 0)]}[form]
        with pytest.raises(InputError, match="rotate='exif'"):
            open_sample(data)
        for rotate, expected in [("none", X[0]), ("exif", np.rot90(X[0], -1))]:
            first = open_sample(data, {"rotate": rotate}).first
            np.testing.assert_array_equal(np.squeeze(first), expected)


@pytest.mark.parametrize("mode", ["P", "CMYK"])
def test_pictures_in_a_list_give_their_colours(mode):
    picture = Image.fromarray(X[:3].transpose(1, 2, 0)).convert(mode)
    np.testing.assert_array_equal(open_sample(([picture], [0])).first[0], picture.convert("RGB"))


@pytest.mark.parametrize(("white", "kind"), [(100, "u1"), (4095, ">u2")])
def test_pgm_files_keep_their_values(tmp_path, white, kind):
    values = np.arange(white + 1).astype(kind)
    (tmp_path / "a.pgm").write_bytes(b"P5 %d 1 %d\n" % (white + 1, white) + values.tobytes())
    np.testing.assert_array_equal(open_sample(tmp_path, labelled=False).first.ravel(), values)


def test_bad_images_are_named(tmp_path):
    path = images(tmp_path) / "1/4.png"
    whole = path.read_bytes()
    Image.new("L", (3, 3)).save(path)
    with pytest.raises(InputError, match=r"'0/0.png' is 6 × 5 but '1/4.png' is 3 × 3"):
        examples(tmp_path)
    pictures = [x for _, chunk, _ in open_sample(tmp_path).chunks() for x in chunk]
    assert [x.shape for x in pictures] == [(1, 5, 6)] * 4 + [(1, 3, 3)] + [(1, 5, 6)] * 4
    path.write_bytes(whole[:60])
    with pytest.raises(InputError, match=r"4\.png.*truncated"):
        examples(tmp_path).arrays()
    for side in (10_000, 100_000):
        header = b"IHDR" + struct.pack(">II", side, side) + whole[24:29]
        path.write_bytes(whole[:12] + header + struct.pack(">I", zlib.crc32(header)) + whole[33:])
        with pytest.raises(InputError, match=r"4\.png.*limit"):
            open_sample(tmp_path)


@pytest.mark.parametrize(
    ("folders", "refused"),
    [
        ("train/cat train/dog test/cat test/dog", True),
        ("seg_train/cat Validation/cat extra/dog", True),
        ("train/cat train/dog", True),
        ("train test", True),
        ("train car", False),
        ("train/steam car/old", False),
        ("toy_train freight_train", False),
    ],
)
def test_splits_are_not_taken_for_classes(tmp_path, folders, refused):
    for name in folders.split():
        (tmp_path / name).mkdir(parents=True)
        Image.fromarray(X[0]).save(tmp_path / name / "1.png")
    if refused:
        with pytest.raises(InputError, match=r"holds splits.*train.*Give one of them"):
            open_sample(tmp_path)
    else:
        assert set(open_sample(tmp_path).labels()) == {f.split("/")[0] for f in folders.split()}


def test_images_that_pillow_would_alter_are_refused(tmp_path):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    pixel = struct.pack(">3H", 4095, 300, 7)
    header = b"IHDR" + struct.pack(">2I5B", 1, 1, 16, 2, 0, 0, 0)
    parts = (header, b"IDAT" + zlib.compress(b"\0" + pixel), b"IEND")
    turned, tags = io.BytesIO(), Image.Exif()
    tags[ExifTags.Base.Orientation] = 3
    Image.fromarray(X[0]).save(turned, "TIFF", exif=tags)
    for name, data, message in [
        ("a.png", b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts)), "16 bits"),
        ("a.ppm", b"P6 1 1 65535\n" + pixel, "16 bits"),
        ("a.tif", turned.getvalue(), "orientation"),
    ]:
        (tmp_path / name).write_bytes(data)
        with pytest.raises(InputError, match=f"{name}.*{message}"):
            open_sample(tmp_path, labelled=False)
        (tmp_path / name).unlink()


def test_a_folder_that_links_to_itself_is_refused(tmp_path):
    (images(tmp_path) / "0/again").symlink_to(tmp_path)
    with pytest.raises(InputError, match="links back"):
        open_sample(tmp_path)


def test_mnist(shared):
    x, y = examples(shared / "data/mnist/t10k-images-idx3-ubyte.gz").arrays()
    assert x.shape == (10_000, 1, 28, 28)
    assert np.bincount(y).tolist() == [980, 1135, 1032, 1010, 982, 892, 958, 1028, 974, 1009]
    assert x.mean(dtype=float) / 255 == pytest.approx(0.1325, abs=1e-4)

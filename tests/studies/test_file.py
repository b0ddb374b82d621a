"""Study files as people save them, and as they get them wrong."""

from pathlib import Path

import pytest

from genbound._study.runs import list_grid_points
from genbound._study.settings import read_study_file
from tests.studies.conftest import DATA, plan

CLEAN = DATA + '[grid]\narch = ["mlp:4"]\nlabel_noise = [0.0, 0.5]\nbatch_size = [16]\n'


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "# Étude\n\n" + CLEAN.replace("\n", "  \n\n\t"),
        CLEAN.replace("[grid]", "[ Grid ]").replace("[data]", "[DATA]").replace("arch", "Arch"),
        CLEAN.replace("label_noise", '" Label Noise "').replace("batch_size", "batch-size"),
        CLEAN.replace("[16]", "16").replace("0.0, 0.5", "0, 5e-1, 0.5"),
        CLEAN.replace("[grid]", "[[grid]]") + "lr = 0.001\nsamples = 120\nseed = 0\n",
        CLEAN + "optimizer = 'ADAM'\nschedule = 'Cosine'\nweight_decay = 0\n",
        CLEAN.replace('"train', '"$HERE/train'),
    ],
)
def test_variants_give_the_same_runs(write, text, tmp_path, monkeypatch):
    monkeypatch.setenv("HERE", str(tmp_path))
    expected = plan(write(CLEAN.encode()))[1]
    assert len(expected) == 2
    assert plan(write(text.encode()))[1] == expected


def test_width_depth_and_several_grids(write):
    path = write('[[grid]]\nwidth = [3, 5]\ndepth = [1, 3]\n[[grid]]\narch = "linear"\nseed = 2\n')
    sources = plan(path, seed=7)[1].values()
    archs = ["mlp:3", "mlp:3,3,3", "mlp:5", "mlp:5,5,5", "linear"]
    assert [source.recipe.arch for source in sources] == archs
    assert [source.settings["seed"] for source in sources] == [7, 7, 7, 7, 2]
    assert len({source.seed for source in sources}) == 5


def test_each_optimiser_gets_its_usual_weight_decay(write):
    tasks = plan(write("[grid]\narch = 'linear'\noptimizer = ['AdamW', 'sgd']"))[1].values()
    assert [task.recipe.weight_decay for task in tasks] == [0.01, 0]


HUNDRED = list(range(1, 101))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[grid]\nepocs = [1]", "in [grid]: Unknown key 'epocs'. Did you mean 'epochs'?"),
        ("[grid]\nlearning_rate = 0.1", "Unknown key 'learning_rate'"),
        ("[gird]\nepochs = 1", "Unknown key 'gird'. Did you mean 'grid'?"),
        ("lable = 'y'\n[grid]", "in [data]: Unknown key 'lable'. Did you mean 'label'?"),
        ("[grid]\nlr = 0.1\nLR = 0.2", "'lr' is given twice"),
        ("[grid]\noptimizer = ['sgd', 'adm']", "Did you mean 'adam'?"),
        ("[grid]\nregularize = 'spectal'", "Did you mean 'spectral'?"),
        ("[grid]\narch = 'mpl:4'", "Did you mean 'mlp'?"),
        ("[grid]\nfeatures = 'gabbor'", "Did you mean 'gabor'?"),
        ("[grid]\narch = 'cnn'", "cnn needs images"),
        ("[grid]\narch = 'mlp:4'\nwidth = 8", "width and depth go with arch 'mlp' or 'cnn'"),
        ("[grid]\nlabel_noise = [0.1, 20]", "less than or equal to 1, not 20."),
        ("[grid]\nsamples = 5000", "the training data has only 120 rows"),
        ("[grid]\nsamples = 1e2", "[grid] samples must be a valid integer, not 100.0."),
        ("[grid]\nepochs = true", "epochs must be a valid integer, not True"),
        ("[grid]\nlr = '0.1'", "lr must be a valid number, not '0.1'"),
        ("[grid]\nlr = -1", "lr must be a positive number"),
        ("[grid]\nlr = nan", "lr must be a finite number"),
        ("[grid]\nlr = 0,1", "numbers have decimal points"),
        ("[grid]\nseed = []", "[grid] seed is an empty list"),
        ("[grid]\nwidth = [[4, 4]]", "[grid] width must be a valid integer, not [4, 4]"),
        ("[grid]\n[measures]\nonly = ['sharpnes']", "Did you mean 'sharpness'?"),
        ("[grid]\n[measures]\nextra = 'absent.py:f'", "no such file"),
        ("", "either a [grid] to train or [checkpoints]"),
        ("[checkpoints]\nfolder = '.'", "must be a folder of 1 to 100,000 models"),
        ("[checkpoints]\nfolder = '$NOT_SET/x'", "variable that is not set"),
        (f"[grid]\nseed = {HUNDRED}\nwidth = {HUNDRED}\ndepth = {HUNDRED}", "1,000,000 runs"),
        ("[grid]\ndepth = 1000000000", "depth must be less than or equal to 1000"),
        (f"[grid]\nseed = {2**70}", "[grid] seed must be less than"),
        ("[grid]\n[measures]\ndraws = 1000000000000", "from 1 to 10,000"),
        ("[grid]\nlr = " + "[" * 5000 + "]" * 5000, "nested too deeply"),
        ("a" + ".a" * 100_000 + " = 1", "nested too deeply"),
        ("#" * 2**20, "larger than 1 MiB"),
        (CLEAN.encode("utf-16"), "is not UTF-8 text"),
        (b"[data]\ntrain = 'train.npz'\n[grid]", "[data] test is missing"),
        (b"[data]\ntrain = 'test.npz'\ntest = 'test.npz'\n[grid]", "hold the same examples"),
        (b'[data]\ntrain = "C:\\data\\train.npz"', "single ones around backslashes"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_faults_are_named_before_anything_trains(write, cli, started, tmp_path, text, message):
    run = cli("study", write(text), "--out", tmp_path / "out")
    assert (run.status, run.out) == (2, "")
    assert message in run.err and "study.toml" in run.err
    assert not started and not (tmp_path / "out").exists()


def test_several_faults_are_told_at_once(write, cli, tmp_path):
    run = cli("study", write("[grid]\nwidth = 0\n[measures]\ndraw = 1"), "--out", tmp_path / "out")
    assert "width must be" in run.err and "Did you mean 'draws'?" in run.err


def test_a_factory_that_does_not_fit_the_data(write, cli, tmp_path):
    (tmp_path / "net.py").write_text("import torch\ndef f():\n    return torch.nn.Linear(6, 5)\n")
    run = cli("study", write("[grid]\narch = 'net.py:f'"), "--out", tmp_path / "out")
    assert run.status == 2 and "has 5 classes, but the data has 3." in run.err


def test_data_in_another_encoding(write, tmp_path):
    for name, x in (("train", 1), ("test", 2)):
        (tmp_path / f"{name}.csv").write_text(f"a,label\n{x},été\n0,hiver\n", "cp1252")
    data = '[data]\ntrain = "train.csv"\ntest = "test.csv"\nencoding = "cp1252"\n'
    shared, _ = plan(write('[grid]\narch = "linear"\n', data))
    assert shared.data.train.labels() == ("hiver", "été")


def test_the_example_studies_are_valid(monkeypatch):
    for variable in ("MNIST", "POINTS"):
        monkeypatch.setenv(variable, "data")
    files = sorted((Path(__file__).parents[2] / "examples/studies").glob("*.toml"))
    grids = {file.stem: read_study_file(file).grid for file in files}
    counts = {name: len(list_grid_points(grid, Path(), 60_000, 0)) for name, grid in grids.items()}
    assert counts == {"capacity": 48, "margins": 9, "ranking": 128, "samples": 16, "width": 21}

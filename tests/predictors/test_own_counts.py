"""The count of errors is the model's own, whatever the model and its rows."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeClassifier
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import genbound
from genbound import InputError
from genbound._base.notes import asking
from genbound._data.sample import open_sample
from genbound._models.evaluation import evaluate
from genbound._models.predictor import open_predictor
from genbound._models.torch.module import full_precision
from tests.models.examples import Net


def answers(model, data, assume=None, scores=False, **options):
    with asking(assume):
        sample = open_sample(data, options)
        predictor = open_predictor(model, [sample], options, any_threshold=True)
        return evaluate(predictor, sample, scores=scores)


def blobs(n=300, k=2, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.integers(k, size=n)
    return (rng.normal(size=(n, 4)) + 1.5 * np.eye(k, 4)[y]).astype("f4"), y


def codes(result):
    return {note.code for note in result.warnings}


class Cautious(LogisticRegression):
    cut = 0.1

    def predict(self, x):
        return (self.predict_proba(x)[:, 1] > self.cut).astype(int)


def module(x, y, cut, dtype):
    net = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2)).to(dtype)
    return net, {}, net(torch.tensor(x).to(dtype)).argmax(1).numpy()


def written_through_a_view(x, y, cut, dtype):
    def forward(m, x):
        out = m.fc(x)
        out[:, 0] += 9 * (x[:, 1] > 4 * cut)
        return {"hidden": x, "logits": out}

    net = Net(forward, fc=nn.Linear(4, 2)).to(dtype)
    return net, {}, net(torch.tensor(x).to(dtype))["logits"].argmax(1).numpy()


def probability(x, y, cut, dtype):
    net = Net(lambda m, x: (1 + m.fc(x).tanh()).squeeze() / 2, fc=nn.Linear(4, 1)).to(dtype)
    return net, {"threshold": cut}, (net(torch.tensor(x).to(dtype)) > cut).reshape(-1).numpy()


def own_threshold(x, y, cut, dtype):
    model = Cautious().fit(x, y)
    model.cut = cut
    return model, {}, model.predict(x)


def tree(x, y, cut, dtype):
    model = DecisionTreeClassifier(max_depth=2, random_state=0).fit(x, y)
    return model, {}, model.predict(x)


def float_labels(x, y, cut, dtype):
    return (lambda x: (np.asarray(x)[:, 0] > cut) * 1.0), {}, x[:, 0] > cut


FORMS = {
    "arrays": lambda x, y: (x, y),
    "lists": lambda x, y: (x.tolist(), y.tolist()),
    "tensors": lambda x, y: (torch.tensor(x), torch.tensor(y)),
    "table": lambda x, y: pd.DataFrame(x, columns=list("abcd")).assign(label=y),
    "loader": lambda x, y: DataLoader(TensorDataset(*map(torch.tensor, (x, y))), 7, shuffle=True),
    "dictionaries": lambda x, y: [{"x": a, "label": b} for a, b in zip(x, y, strict=True)],
}


@settings(max_examples=32)
@given(
    make=st.sampled_from(
        [module, written_through_a_view, probability, own_threshold, tree, float_labels]
    ),
    form=st.sampled_from(sorted(FORMS)),
    stored=st.sampled_from(["f4", "f8", "i8", "i2"]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    cut=st.floats(0.05, 0.95),
    n=st.integers(12, 90),
    seed=st.integers(0, 999),
)
def test_the_count_is_the_models_own(make, form, stored, dtype, cut, n, seed):
    torch.manual_seed(seed)
    x, y = blobs(n, seed=seed)
    x, y[:2] = (2 * x).astype(stored), (0, 1)
    model, options, guesses = make(x, y, cut, dtype)
    untrained = "score-backwards,all-positive,threshold-scale,score-is-confidence"
    found = answers(model, FORMS[form](x, y), untrained, **options)
    assert found.errors.sum() == (guesses != y).sum()


def test_a_model_sees_only_its_users_rows_and_few_of_them_twice():
    x, y = blobs(5000)
    seen = []

    def paid(rows):
        seen.extend(map(bytes, rows.numpy()))
        return rows[:, 1] > rows[:, 0]

    report = genbound.analyze(paid, holdout=(x, y))
    assert report.holdout.errors == ((x[:, 1] > x[:, 0]) != y).sum()
    assert set(seen) == set(map(bytes, x)) and len(seen) < 5200


def test_a_model_that_writes_on_its_input_leaves_the_data_alone():
    x, y = blobs()
    before, net = x.copy(), Net(lambda m, x: m.fc(x.mul_(2)), fc=nn.Linear(4, 2))
    for model in (net, lambda x: x.add_(1)[:, :2]):
        assert not codes(answers(model, (x, y)))
    assert np.array_equal(x, before)


def test_noise_that_is_drawn_once_a_call_is_noticed_in_labels():
    rng = np.random.default_rng(0)

    def model(x):
        return np.asarray(x)[:, 0] > 0.3 * rng.standard_normal()

    for _ in range(5):
        x = np.sort(rng.standard_normal((500, 1)), axis=0)
        found = answers(model, (x, x[:, 0] > 0))
        assert found.one_at_a_time and 0.05 < found.wrong.mean() < 0.14  # The truth is 0.093.


def test_whole_numbers_and_float32_are_judged_as_the_model_judges_them():
    rng = np.random.default_rng(0)
    start, length = rng.integers(17 * 10**8, 18 * 10**8, 400), rng.integers(0, 600, 400)
    times, late = np.c_[start, start + length], length > 300
    timer = make_pipeline(FunctionTransformer(np.diff), LogisticRegression()).fit(times, late)
    assert answers(timer, (times, late)).errors.sum() == (timer.predict(times) != late).sum() < 5
    net = nn.Linear(2, 1)
    net.weight.data, net.bias.data[:] = torch.tensor([[-1.0, 1]]), -300.5
    own = ((net(torch.tensor(times).float())[:, 0] > 0).numpy() != late).sum()
    report = genbound.analyze(net, (times.astype(float), late))
    assert report.train.errors == own > 10
    assert all(bound.value > own / 400 for bound in report.bounds.values())


def test_a_graph_is_dropped_at_one_row_that_it_decides_otherwise():
    def forward(m, x):
        out = m.fc(x)
        return out if torch.compiler.is_exporting() else torch.where(x[:, :1] == 77, -out, out)

    (x, y), net = blobs(), Net(forward, fc=nn.Linear(4, 2))
    assert "covering" in genbound.analyze(net, (x, y)).bounds
    odd = x.copy()
    odd[250, 0] = 77
    for data in ({"train": (odd, y)}, {"train": (x, y), "holdout": (odd, y)}):
        assert (
            "row 250"
            in genbound.analyze(net, **data, assume="copied-from-train").not_applicable["covering"]
        )


def test_an_estimator_with_its_own_predict_has_no_graph_even_where_they_agree():
    x, y = blobs()
    model = Cautious().fit(x, y)
    model.cut = 0.5
    assert "predict of its own" in genbound.analyze(model, (x, y)).not_applicable["vc"]


def test_one_output_is_proved_to_be_a_logit_or_a_probability_or_else_asked_about():
    (x, y), fc = blobs(), nn.Linear(4, 1)
    fc.weight.data *= 0.1
    fc.bias.data[:] = 0.5  # A logit that stays between 0 and 1.
    score = fc(torch.tensor(x))[:, 0].detach().numpy()
    assert score.min() > 0 and score.max() < 1
    assert answers(fc, (x, y), "one-output").guesses.all()
    assert np.array_equal(answers(lambda x: (fc(x) - 0.5).sigmoid(), (x, y)).guesses, score > 0.5)
    for unclear in (lambda x: fc(x).clamp(0, 1), lambda x: fc(x).numpy(), lambda x: 99 * fc(x)):
        with pytest.raises(InputError, match=r"logit or a probability.*threshold=0\.5"):
            answers(unclear, (x, y))
    with pytest.raises(InputError, match="one numeric output"):
        genbound.analyze(nn.Linear(4, 2), (x, y), threshold=0.5)


@pytest.mark.parametrize("squash", [nn.Identity(), nn.Sigmoid()])
def test_a_threshold_moves_the_margins_too(squash):
    (x, y), fc = blobs(), nn.Linear(4, 1)
    report = genbound.analyze(nn.Sequential(fc, squash), (x, y), threshold=0.6)
    cut = 0.6 if isinstance(squash, nn.Identity) else np.log(1.5)
    margins = (fc(torch.tensor(x))[:, 0].detach().numpy() - cut) * (2 * y - 1)
    assert report.train.errors == (margins <= 0).sum()
    assert report.margins.quantiles[100] == pytest.approx(np.median(margins), abs=1e-3)


def test_among_several_outputs_the_user_chooses():
    (x, y), head = blobs(k=3), nn.Linear(4, 3)
    own = head(torch.tensor(x)).argmax(1).numpy()
    for forward, name in [
        (lambda m, x: (x[:, :3], m.head(x)), 1),
        (lambda m, x: {"teacher": x[:, :3], "heads": {"student": m.head(x)}}, "heads.student"),
    ]:
        net = Net(forward, head=head)
        with pytest.raises(InputError, match=f"'{name}'.*output="):
            answers(net, (x, y))
        assert np.array_equal(answers(net, (x, y), output=name).guesses, own)
    with pytest.raises(InputError, match="one output"):
        answers(head, (x, y), output=1)


def test_token_ids_dictionaries_and_several_inputs():
    ids, mask, y = torch.randint(30, (70, 6)), torch.rand(70, 6).round(), torch.arange(70) % 3

    class Bag(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(30, 3)

        def forward(self, input_ids, attention_mask=1):
            return (self.table(input_ids).permute(2, 0, 1) * attention_mask).sum(2).T + 1e-3 * (
                self.table.weight[0]
            )

    bag = Bag()
    assert answers(bag, (ids.short(), y)).errors.sum() == (bag(ids).argmax(1) != y).sum()
    rows = [
        {"attention_mask": m, "input_ids": i, "labels": c, "id": 0}
        for i, m, c in zip(ids, mask, y, strict=True)
    ]
    pairs = [((i, m), c) for i, m, c in zip(ids, mask, y, strict=True)]
    for data in (DataLoader(rows, 8), DataLoader(pairs, 8), ((ids, mask), y)):
        assert answers(bag, data).errors.sum() == (bag(ids, mask).argmax(1) != y).sum()


def test_a_sparse_matrix_stays_sparse():
    x, y = blobs()
    matrix = sparse.csr_matrix(x * (x > 0))
    found = answers(lambda rows: rows.getnnz(axis=1) > 2, (matrix, y))
    assert np.array_equal(found.guesses, (x > 0).sum(1) > 2)
    assert np.array_equal(found.hashes, answers(lambda x: x[:, :2], (matrix.toarray(), y)).hashes)


def test_a_module_comes_back_with_its_modes_weights_and_buffers():
    class Merging(nn.Linear):
        def train(self, mode=True):
            if mode != self.training:
                self.weight.data += -0.1 if mode else 0.1
            return super().train(mode)

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    net = nn.Sequential(Merging(4, 2), nn.Dropout().eval())
    net[0].register_buffer("calls", torch.zeros(()))
    before = copy.deepcopy(net)
    genbound.analyze(net, blobs())
    assert [x.training for x in net.modules()] == [True, True, False]
    assert all(torch.equal(x, before.state_dict()[k]) for k, x in net.state_dict().items())


def test_a_function_that_raises_shows_its_first_error():
    def broken(x):
        raise KeyError("the second" if isinstance(x, torch.Tensor) else "the first")

    with pytest.raises(InputError, match=r"the first.*the second"):
        answers(broken, blobs())


def test_answers_that_name_no_class_are_errors_and_are_named():
    x, y = blobs()
    found = answers(lambda x: np.where(x[:, 0] > 0, "0", "unsure"), (x, y))
    assert found.errors.sum() == ((x[:, 0] <= 0) | (y == 1)).sum()
    assert "unknown-answers" in codes(found)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_one_hot_targets_are_asked_about():
    x, y = blobs(k=3)
    with pytest.raises(InputError, match="one-hot"):
        answers(MLPClassifier((2,), max_iter=1).fit(x, np.eye(3)[y]), (x, y))


def test_a_search_and_tries_share_delta():
    x, y = blobs(3000)
    search = GridSearchCV(LogisticRegression(), {"C": [1, 2, 3, 4]}, cv=2).fit(x, y)
    report = genbound.analyze(search, (x, y), fresh := blobs(3000, seed=1), tries=2)
    alone = genbound.analyze(search.best_estimator_, (x, y), delta=0.05 / 8)
    assert report.bounds["vc"].value == alone.bounds["vc"].value < 1
    halved = genbound.analyze(search, holdout=fresh, delta=0.025)
    assert report.verdict.value == halved.verdict.value
    assert sum(item.delta for item in report.deltas) == report.verdict.delta == 0.05


def test_a_class_weighted_model_is_not_near_chance():
    x, y = blobs(2000)
    keep = (y == 0) | (np.arange(2000) < 60)
    model = LogisticRegression(class_weight="balanced").fit(x[keep], y[keep])
    report = genbound.analyze(model, holdout=(x[keep], y[keep]))
    assert report.holdout.errors / report.holdout.n > report.baseline_error
    assert "near-chance" not in codes(report)


@pytest.fixture(params=["tf32", "ieee", "medium"])
def users_precision(request):
    if request.param == "medium":
        torch.set_float32_matmul_precision("medium")
    else:
        torch.backends.fp32_precision = request.param
    yield
    torch.set_float32_matmul_precision("highest")
    for owner in (torch.backends, torch.backends.mkldnn.matmul, torch.backends.cuda.matmul):
        owner.fp32_precision = "none"
    torch.backends.cudnn.allow_tf32 = True


def test_precision_is_full_inside_and_as_it_was_after(users_precision):
    backends, seen = torch.backends, set()
    kinds = (backends, backends.mkldnn.matmul, backends.cuda.matmul, backends.cudnn.conv)
    before = [kind.fp32_precision for kind in kinds]
    net = nn.Linear(4, 2)
    net.register_forward_hook(lambda *_: seen.add(backends.mkldnn.matmul.fp32_precision))
    answers(net, blobs())
    with full_precision():
        torch.export.export(nn.Linear(4, 2), (torch.ones(2, 4),))
    assert seen == {"ieee"} and [kind.fp32_precision for kind in kinds] == before


def test_a_function_gets_every_table_with_its_titles_untouched():
    table = pd.DataFrame({" age": np.arange(40), "job": "clerk", "label": np.arange(40) % 2})
    samples = [open_sample(table[:20]), open_sample(table[20:])]
    predictor = open_predictor(lambda rows: rows[" age"] % 2, samples)
    assert not evaluate(predictor, samples[1]).wrong.any()

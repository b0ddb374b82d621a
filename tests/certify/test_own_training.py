"""The user's own training function, and their own posterior."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import beta
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from torch import nn

import genbound
from genbound import Gaussian, InputError
from genbound._certify.opening import Request, open_job
from genbound._data.sample import open_sample
from genbound.theory import kl_inverse

from .conftest import blobs, table


def descend(model, x, y, steps=40):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        logits = model(**x) if isinstance(x, dict) else model(x)
        nn.functional.cross_entropy(logits, y).backward()
        optimizer.step()
    return model


def loop(x, y):
    return descend(nn.Linear(x.shape[1], 2), x, y)


def tensors(n=400):
    return tuple(map(torch.from_numpy, blobs(n)))


def coins(n=200, columns=300):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(n, columns, generator=generator)
    return x, torch.randint(2, (n,), generator=generator)


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.out = nn.Embedding(20, 4), nn.Linear(4, 2)

    def forward(self, input_ids, attention_mask):
        return self.out((self.embedding(input_ids) * attention_mask[..., None]).mean(1))


def tokens():
    ids = torch.randint(20, (300, 1), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, (ids[:, 0] > 9).long()


def test_the_bound_is_the_binomial_one_on_the_rows_that_the_function_never_got(tmp_path):
    (x, y), seen = tensors(), []

    def fit(x, y):
        seen.extend(x[:, 0].tolist())
        return loop(x, y)

    found = genbound.certify(train=(x, y), fit=fit, out=tmp_path)
    unseen = torch.tensor([value not in seen for value in x[:, 0].tolist()])
    errors, n = int((found.model(x).argmax(1) != y)[unseen].sum()), int(unseen.sum())
    assert (found.n, found.value) == (n, pytest.approx(beta.ppf(0.95, errors + 1, n - errors)))
    assert "classes swapped round" in " ".join(str(found).split())

    assert genbound.verify(tmp_path, (x, y)).status == "incomplete"
    assert genbound.verify(tmp_path, (x, y), model=found.model)
    assert genbound.verify(tmp_path, (x, y), fit=loop)
    assert genbound.verify(tmp_path, (x, y), model=loop(x, y)).status == "failed"
    labels = genbound.load(tmp_path).predict(x, model=found.model)
    assert labels.tolist() == found.model(x).argmax(1).tolist()


@pytest.mark.parametrize("method", ["holdout", "pick-to-learn"])
def test_a_function_takes_tokens_text_and_tables(method, tmp_path):
    frame = table(300)
    words = [f"{word} {at}" for at, word in enumerate(["good", "bad"] * 150)]

    def of_table(rows, labels):
        assert isinstance(labels, pd.Series) and list(rows) == ["dose", "year", "mass"]
        return RandomForestClassifier(5).fit(rows, labels)

    for train, fit in [
        (tokens(), lambda x, y: descend(Words(), x, y)),
        (
            (words, ["yes", "no"] * 150),
            lambda x, y: make_pipeline(CountVectorizer(), LogisticRegression()).fit(x, y),
        ),
        (frame, of_table),
    ]:
        found = genbound.certify(train=train, fit=fit, method=method, out=tmp_path)
        assert found.value < 0.15
        assert genbound.verify(tmp_path, train, fit=fit)
        assert genbound.verify(tmp_path, train, model=found.model)
    assert (found.predict(frame[["mass", "dose", "year"]]) == frame.label).mean() > 0.9


def test_a_vectoriser_gets_a_lone_column_as_sentences():
    frame = pd.DataFrame({"text": [f"{x} {at}" for at, x in enumerate(["good", "bad"] * 50)]})
    pipeline = make_pipeline(CountVectorizer(), LogisticRegression())
    found = genbound.certify(pipeline, frame.assign(label=[1, 0] * 50))
    assert found.predict(frame[:2]).tolist() == [1, 0]


def test_a_function_gets_its_labels_as_they_were_given():
    x, y = tensors()

    def fit(x, targets):
        assert (targets.dtype, targets.shape[1:]) == (torch.float32, (1,))
        layer = nn.Linear(4, 1, bias=False)
        layer.weight.data = (2 * targets - 1).T @ x / len(x)
        return layer

    assert genbound.certify(train=(x, y.float()[:, None]), fit=fit, threshold=0).value < 0.1


def careless_functions(x, y):
    trained, rng = loop(x, y), np.random.default_rng(0)
    return {
        "trains on all rows": lambda *_: loop(x, y),
        "has its own chance": lambda *_: RandomForestClassifier(
            20, random_state=rng.integers(99)
        ).fit(x, y),
        "goes on from a trained model": lambda a, b: descend(copy.deepcopy(trained), a, b, 1),
    }


@pytest.mark.parametrize("mistake", range(3))
def test_a_function_that_learns_from_other_rows_is_refused_unless_assumed(mistake, tmp_path):
    train = coins()
    fit = list(careless_functions(*train).values())[mistake]
    with pytest.raises(InputError, match="fit-ignores-arguments"):
        genbound.certify(train=train, fit=fit)
    found = genbound.certify(train=train, fit=fit, assume="fit-ignores-arguments", out=tmp_path)
    check = genbound.verify(tmp_path, train, model=found.model)
    assert [note.code for note in check.assumed] == ["fit-ignores-arguments"]


@pytest.mark.parametrize("method", ["holdout", "pick-to-learn"])
def test_a_function_that_memorises_coin_flips_proves_nothing(method):
    assert genbound.certify(train=coins(), fit=loop, method=method).value > 0.5


def test_pick_to_learn_refuses_a_function_that_remembers_later_picks():
    remembered = []

    def fit(x, y):
        remembered.append((x, y))
        return loop(*max(remembered, key=lambda rows: len(rows[1])))

    x, y = tensors()
    y[::8] = 1 - y[::8]
    with pytest.raises(InputError, match="same model for the same rows"):
        genbound.certify(
            train=(x, y), fit=fit, method="pick-to-learn", assume="fit-ignores-arguments"
        )


def test_the_command_names_the_function_by_its_file(csv, tmp_path, cli, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "from sklearn.tree import DecisionTreeClassifier\n"
        "def fit(x, y):\n    return DecisionTreeClassifier().fit(x, y)\n"
    )
    words = ["certify", "--train", csv, "--fit", "mine.py:fit", "--out", "c", "--require", "0.2"]
    monkeypatch.chdir(tmp_path)
    assert cli(*words).status == 0
    assert genbound.verify(tmp_path / "c", csv, trust=True)


@pytest.mark.parametrize(
    "extra", [{"arch": "mlp"}, {"epochs": 2}, {"std": 2.0}, {"method": "compression"}]
)
def test_what_a_function_has_no_use_for_is_refused(extra):
    with pytest.raises(InputError, match="fit="):
        genbound.certify(train=tensors(), fit=loop, **extra)


def test_token_ids_are_pointed_to_the_users_own_training():
    with pytest.raises(InputError, match="fit="):
        genbound.certify(train=tokens(), prior=Words(), method="pac-bayes")


def test_the_divergence_is_torchs():
    means, stds = torch.randn(2, 3, 5).double(), torch.rand(3, 5).double() + 0.1
    normal = torch.distributions.Normal
    own = Gaussian({"w": means[0]}, {"w": stds}).kl(Gaussian({"w": means[1]}, 0.3))
    reference = torch.distributions.kl_divergence(normal(means[0], stds), normal(means[1], 0.3))
    assert own == pytest.approx(float(reference.sum()), rel=1e-6)


def test_the_divergence_is_that_of_genbounds_own_posterior():
    train, options = tensors(), {"arch": "linear", "scale": 1.0}
    job = open_job(Request(method="pac-bayes", options=options, epochs=20), open_sample(train))
    job.learn()
    own, space = job.posteriors[0], job.space
    prior = Gaussian(*map(space.named, (space.centre, space.step(own.scales))))
    posterior = Gaussian(*map(space.named, own.moments()))
    found = genbound.certify(space.body, train, prior=prior, posterior=posterior, passes=1)
    assert found.terms["kl"] == pytest.approx(own.kl, rel=1e-4)


def test_the_sampled_error_is_that_of_the_posterior_and_the_module_is_left_alone(tmp_path):
    (x, y), layer = tensors(), nn.Linear(4, 2, bias=False)
    before, mean = layer.weight.detach().clone(), torch.tensor([[0.0] * 4, [1.0] * 4])
    prior, posterior = (Gaussian({"weight": own}, 0.7) for own in (0 * mean, mean))
    found = genbound.certify(layer, (x, y), prior=prior, posterior=posterior, out=tmp_path)
    # The margin of a row is normal, so the chance of an error is known.
    exact = torch.special.ndtr((1 - 2 * y) * x.sum(1) / (0.7 * 2**0.5 * x.norm(dim=1))).mean()
    assert exact < found.terms["error_upper"] < exact + 0.025
    nats = 2 / 0.7**2 + np.log(2 * 400**0.5 / (0.05 * 7 / 8))
    assert found.value == pytest.approx(kl_inverse(found.terms["error_upper"], nats / 400))
    assert layer.weight.equal(before)
    assert genbound.verify(tmp_path, (x, y)).status == "incomplete"
    assert genbound.verify(tmp_path, (x, y), model=nn.Linear(4, 2, bias=False))
    labels = genbound.load(tmp_path).predict(x, seed=0, model=layer)
    assert abs((labels != y.numpy()).mean() - exact) < 0.05


def test_a_posterior_over_a_part_of_a_module_needs_the_rest_unchanged(tmp_path):
    torch.manual_seed(0)
    train, model = tokens(), Words()
    init = copy.deepcopy(model.state_dict())
    prior = Gaussian({"embedding.weight": torch.zeros(20, 4)}, 3.0)
    model.out.requires_grad_(False)
    posterior = Gaussian({"embedding.weight": descend(model, *train).embedding.weight}, 1.5)
    both = {"prior": prior, "posterior": posterior, "passes": 2}
    assert genbound.certify(model, train, init=init, out=tmp_path, **both).value < 0.4
    assert genbound.verify(tmp_path, train, model=model)
    with pytest.raises(InputError, match="shares its tensors"):
        genbound.certify(model, train, init=model.state_dict(), **both)

    descend(model.requires_grad_(True), *train, steps=1).zero_grad()
    assert "not the model" in genbound.verify(tmp_path, train, model=model).reason
    with pytest.raises(InputError, match=r"out\.weight.* differ"):
        genbound.certify(model, train, init=init, **both)
    with pytest.raises(InputError, match="trained-outside-posterior"):
        genbound.certify(model, train, **both)


def test_a_prior_at_the_trained_weights_is_refused_and_an_honest_one_proves_nothing_of_coins():
    train = coins(columns=60)
    layer = loop(*train)
    trained = dict(layer.named_parameters())
    both = {"posterior": Gaussian(trained, 0.01), "passes": 2}
    with pytest.raises(InputError, match="suspicious-prior"):
        genbound.certify(layer, train, prior=Gaussian(trained, 0.01), **both)
    blank = Gaussian({name: 0 * x for name, x in trained.items()}, 0.2)
    assert genbound.certify(layer, train, prior=blank, **both).value > 0.5


@pytest.mark.parametrize(
    ("means", "stds", "said"),
    [
        ({"weight": torch.zeros(2, 4)}, 0.0, "above 0"),
        ({"weight": torch.zeros(2, 4)}, {"weight": torch.ones(4)}, "shape"),
        ({"weight": torch.zeros(2, 4)}, {"bias": 1.0}, "a mean and a deviation"),
        ({"weight": torch.full((2, 4), torch.nan)}, 1.0, "not finite"),
        ({"weights": torch.zeros(2, 4)}, 1.0, "no parameter weights"),
    ],
)
def test_a_bad_gaussian_is_refused(means, stds, said):
    with pytest.raises(InputError, match=said):
        own = Gaussian(means, stds)
        genbound.certify(nn.Linear(4, 2), tensors(), prior=own, posterior=own)


def test_the_robust_error_of_a_linear_rule_is_that_of_its_exact_distances():
    (x, y), seen = tensors(), set()

    def fit(x, y):
        seen.update(x[:, 0].tolist())
        return loop(x, y)

    found = genbound.certify(train=(x, y), fit=fit, radius=0.5, require=0.001)
    unseen = torch.tensor([value not in seen for value in x[:, 0].tolist()])
    leads = found.model(x).diff(dim=1)[:, 0] * (2 * y - 1)
    distances = leads / found.model.weight.diff(dim=0).norm()
    assert found.terms["errors"] == (distances[unseen] <= 0.5).sum() > (leads[unseen] <= 0).sum()
    assert found.guarantees[0].metric == "robust-error[0.5]" and found.passed is False


@pytest.mark.parametrize("arch", ["orthogonal:8", "linear"])
def test_a_network_is_trained_for_a_radius_in_the_units_of_the_data(arch, tmp_path):
    x, y = blobs(400)
    found = genbound.certify(train=(100 * x, y), radius=50, arch=arch, out=tmp_path)
    # No classifier does better than Φ(0.5 − 2), which is 0.067.
    assert 0.067 < found.value < 0.17
    assert genbound.verify(tmp_path, (100 * x, y)).metric == "robust-error[50]"
    with pytest.raises(InputError, match="Lipschitz"):
        genbound.certify(train=(x, y), radius=1, features="random")


def test_each_draw_reaches_a_layer_that_replaces_its_own_weights():
    class MaxNorm(nn.Linear):
        def forward(self, x):
            self.weight.data = torch.renorm(self.weight.data, 2, 0, 100.0)  # It never binds.
            return super().forward(x)

    x = np.random.default_rng(1).standard_normal((2000, 4)).astype(np.float32)
    mean = torch.tensor([[-1.0, 0, 0, 0], [1, 0, 0, 0]])
    gaussians = {
        "prior": Gaussian({"weight": torch.zeros(2, 4)}, 1.0),
        "posterior": Gaussian({"weight": mean}, 0.8),
    }
    values = []
    for layer in (nn.Linear(4, 2, bias=False), MaxNorm(4, 2, bias=False)):
        layer.weight.data.copy_(mean)
        values.append(genbound.certify(layer, (x, x[:, 0] > 0), passes=1, **gaussians).value)
        assert layer.weight.equal(mean)
    assert values[0] == values[1]

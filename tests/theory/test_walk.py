import math

import numpy as np
import pytest
import torch

from genbound import theory
from genbound.theory import Step, _complexity
from tests.theory.graphs import RESIDUAL, dense, graph
from tests.theory.profiles import plain_profile

NORMS, BIASES = np.log([2.0, 3.0, 5.0]), np.log([0.5, 0.25, 7.0])


def log_root_kl(norms, biases, distances, radius, epsilon, xp):
    """ln r, where the KL of `pac-bayes-margin` at γ is (r/γ)², to first order in the noise."""
    weights = _complexity.even_noise(RESIDUAL, norms, biases, epsilon, xp).log_weights(radius)
    return _complexity.log_combined(xp.stack(weights) + distances, xp) + math.log(2) / 2


def test_a_branching_graph_by_hand():
    assert np.exp(_complexity.log_lipschitz(RESIDUAL, NORMS)) == pytest.approx(5 * math.hypot(2, 1))
    assert np.exp(_complexity.log_sensitivities(RESIDUAL, NORMS, np)) == pytest.approx([5, 1.25, 1])
    stem = 2 * 1.5 + 0.5
    gate = (stem + 3 * stem + 0.25) / 4 + 1
    activations = _complexity.log_activations(RESIDUAL, NORMS, BIASES, math.log(1.5), np)
    assert np.exp(activations) == pytest.approx([1.5, stem, math.hypot(gate, 1.5)])


def test_a_step_may_be_added_to_itself():
    doubled = graph(2, dense("layer", 0, 2, 2), Step("twice", "sum", (1, 1), 2))
    assert np.exp(_complexity.log_lipschitz(doubled, np.log([3.0]))) == pytest.approx(6)


def test_an_unknown_kind_of_step_gets_no_bound():
    product = graph(2, dense("layer", 0, 2, 2), Step("gate", "product", (1, 1), 2))
    with pytest.raises(theory.NotApplicable, match="gate is of the unknown kind 'product'"):
        theory.covering_bound(plain_profile(product), 0.05)


def test_spectral_complexity_of_a_chain_is_the_papers():
    s, a = np.array([2.0, 3.0, 5.0]), np.array([7.0, 1.0, 4.0])
    chain = theory.dense_graph([3, 3, 3, 2])
    expected = s.prod() * ((a / s) ** (2 / 3)).sum() ** 1.5
    found = _complexity.log_spectral_complexity(chain, np.log(s), np.log(a))
    assert np.exp(found) == pytest.approx(expected)
    assert theory.log10_spectral_complexity(plain_profile(chain, norm=0.0)) == -math.inf


@pytest.mark.parametrize(
    "term",
    [
        lambda s, b, xp: _complexity.log_lipschitz(RESIDUAL, s, xp),
        lambda s, b, xp: _complexity.log_spectral_complexity(RESIDUAL, s, b, xp),
        lambda s, b, xp: _complexity.log_combined(
            _complexity.log_covering_terms(RESIDUAL, s, b, s + 1, 0.3, xp), xp
        ),
        lambda s, b, xp: log_root_kl(s, b, s + 1, 0.3, 0.05, xp),
        lambda s, b, xp: _complexity.log_frobenius_product(
            theory.dense_graph([3, 3, 3, 1]), s, b, None, xp
        ),
    ],
)
def test_torch_gives_the_same_value_and_its_gradient(term):
    s, b = (torch.tensor(logs, requires_grad=True) for logs in (NORMS, BIASES))
    assert term(s, b, torch).item() == pytest.approx(term(NORMS, BIASES, np))
    assert torch.autograd.gradcheck(lambda s, b: term(s, b, torch), (s, b))
    assert term(s.float(), b.float(), torch).dtype == torch.float32


def test_the_term_that_training_lowers_is_the_kl_of_the_bound():
    profile = plain_profile(RESIDUAL, norm=2.0, margins=[1e-3] * 10, bias=0.5)
    terms = theory.pac_bayes_margin_bound(profile, 0.05).log10_factors
    logs = np.full(3, math.log(2.0)), np.full(3, math.log(0.5)), np.full(3, math.log(4.25) / 2)
    least = min(
        log_root_kl(*logs, 0.0, epsilon, np) - math.log1p(-epsilon)
        for epsilon in np.linspace(0.01, 0.4, 40)
    )
    assert 10 ** sum(terms.values()) == pytest.approx(math.exp(least) / 1e-3 / 20**0.5, rel=0.02)

"""`vc`: the growth function, and the bound that counts parameters. Proof: docs/theory/vc.md."""

import math
from collections.abc import Callable
from typing import NamedTuple

from genbound._base.errors import (
    InputError,
    check_count,
    check_delta,
    check_nonnegative,
    check_positive,
    check_share,
)
from genbound.theory._profile import (
    FIXED_STEPS,
    Bound,
    Graph,
    NotApplicable,
    Profile,
    check_profile,
    factor_fields,
    make_bound,
    margin_loss,
    sample_size_fields,
)

_LN2 = math.log(2)


class NonlinearStep(NamedTuple):
    """A nonlinear step, or the output, that the parameters can affect."""

    parameters: int
    """Wᵢ: those that can affect this stage or an earlier one."""
    degree: int
    """dᵢ: the most affine layers on a path into it."""
    tests: int
    """hᵢ: sign tests per example."""


def stages(graph: Graph) -> list[NonlinearStep]:
    """The stages in order, the output last."""
    degrees: list[int] = []
    for step in graph.steps:
        degrees.append(max((degrees[i] for i in step.inputs), default=0) + (step.kind == "affine"))
        if step.sign_tests is None and degrees[-1]:
            raise NotApplicable(f"it needs a piecewise-linear network; step {step.name} is not")
    tests = [(i, step.sign_tests) for i, step in enumerate(graph.steps) if step.sign_tests]
    found, counted, parameters = [], set(), 0
    for index, count in [*tests, (len(graph.steps) - 1, graph.classes - 1)]:
        pending = [index]
        while pending:
            if (i := pending.pop()) not in counted:
                counted.add(i)
                step = graph.steps[i]
                parameters += step.layer.parameters if step.layer else 0
                pending += step.inputs
        if degrees[index] and parameters:
            found.append(NonlinearStep(parameters, degrees[index], count))
    if not found:
        raise NotApplicable("the network has no layer with weights")
    return found


def log_patterns(found: list[NonlinearStep], m: float) -> float:
    """`log_growth`, for any real m ≥ 1."""
    total = 0.0
    for parameters, degree, tests in found:
        nats = m * tests * _LN2
        if m * tests >= parameters:
            ratio = 2 * math.e * m * tests * degree / parameters
            nats = min(nats, _LN2 + parameters * math.log(ratio))
        total += nats
    return total


def log_growth(graph: Graph, m: int) -> float:
    """An upper bound on ln S(m): how many patterns of errors the weights can give on m examples.

    It is Σᵢ min(m hᵢ ln 2, ln 2 + Wᵢ ln(2e m hᵢ dᵢ / Wᵢ)) over the nonlinear stages, the second
    form only where m hᵢ ≥ Wᵢ (Bartlett, Harvey, Liaw and Mehrabian 2019).

    Examples:
        >>> from genbound.theory import dense_graph
        >>> round(log_growth(dense_graph([2, 3, 1]), 1000), 3)
        156.385
    """
    return log_patterns(stages(graph), check_count("m", m, 1))


def log_growth_closed_form(graph: Graph, m: int) -> float:
    """The survey's Lemma 2.2, at a sample size m: ln S(m) ≤ L ln 2 + ΣWᵢ ln(2e m R / ΣWᵢ).

    R is Σ dᵢhᵢ. The survey states it only where m is the VC dimension. It holds for any m with
    m hᵢ ≥ Wᵢ at every stage, and a smaller m is refused.

    Examples:
        >>> from genbound.theory import dense_graph
        >>> round(log_growth_closed_form(dense_graph([2, 3, 1]), 1000), 1)
        158.0
    """
    found, m = stages(graph), check_count("m", m, 1)
    least = max(-(-stage.parameters // stage.tests) for stage in found)
    if m < least:
        raise NotApplicable(f"the closed form needs m ≥ {least:,}; log_growth takes any m")
    total, r = _totals(found)
    return len(found) * _LN2 + total * math.log(2 * math.e * m * r / total)


def log_sauer_shelah(dimension: int, m: int) -> float:
    """ln S(m) for a class of this VC dimension d: at most d ln(em/d) if m ≥ d, and m ln 2 always.

    Examples:
        >>> round(log_sauer_shelah(10, 1000), 2)
        56.05
    """
    d, m = check_count("The VC dimension", dimension), check_count("m", m, 1)
    if d == 0:
        return 0.0
    return min(m * _LN2, d * math.log(math.e * m / d) if m >= d else math.inf)


def shattering_limit(w: float, r: float) -> float:
    """The survey's Lemma 2.3: if 2^v ≤ (vr/w)^w, v ≥ w and r ≥ 16, then v ≤ w log₂(2r log₂ r).

    Examples:
        >>> shattering_limit(10, 16)
        70.0
    """
    if (r := check_nonnegative("r", r)) < 16:
        raise InputError(f"r must be at least 16, not {r!r}.")
    return check_nonnegative("w", w) * math.log2(2 * r * math.log2(r))


def vc_dimension_upper(graph: Graph) -> int:
    """An upper bound on the VC dimension: it is below any m with ln S(m) < m ln 2.

    With more than two classes, it is the dimension of the indicator of an error.

    Examples:
        >>> from genbound.theory import dense_graph
        >>> vc_dimension_upper(dense_graph([2, 3, 1]))
        169
    """
    found = stages(graph)

    def too_many(m: int) -> bool:
        return log_patterns(found, m) * (1 + 1e-12) < m * _LN2

    low, high = 0, 1
    while not too_many(high):
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if too_many(middle) else (middle, high)
    return low


def vc_dimension_closed_form(graph: Graph) -> float:
    """The survey's Theorem 2.4, with constants: VC dimension ≤ L + L̄W log₂(4eR log₂(2eR)).

    R is Σ dᵢhᵢ (Bartlett, Harvey, Liaw and Mehrabian 2019).

    Examples:
        >>> from genbound.theory import dense_graph
        >>> round(vc_dimension_closed_form(dense_graph([2, 3, 1])))
        178
    """
    found = stages(graph)
    total, r = _totals(found)
    return len(found) + shattering_limit(total, max(16, 2 * math.e * r))


def effective_depth(graph: Graph) -> float:
    """L̄ = ΣWᵢ / W. It is near 1 if the parameters sit at the output, and near L if at the input.

    Examples:
        >>> from genbound.theory import dense_graph
        >>> round(effective_depth(dense_graph([784, 256, 256, 10])), 2)
        2.74
    """
    found = stages(graph)
    return _totals(found)[0] / found[-1].parameters


def _totals(found: list[NonlinearStep]) -> tuple[int, int]:
    return sum(s.parameters for s in found), sum(s.degree * s.tests for s in found)


def vc_bound(profile: Profile, delta: float, *, gamma: float | None = None) -> Bound:
    """Bound any piecewise-linear graph by its growth function S, whatever its weights.

    With probability 1 − δ over n i.i.d. examples, the error is at most the smaller of

        q + √(2 ln S(n) / n) + √(ln(2/δ) / 2n),
        q + 2√(qc) + 4c,  with c = (ln S(2n) + ln(8/δ)) / n,

    where q is the training error (Bartlett, Harvey, Liaw and Mehrabian 2019; the survey's Theorem
    2.5). It uses no margin, so `gamma` has no effect.

    Examples:
        >>> import numpy as np
        >>> from genbound.theory import LayerNorms, dense_graph
        >>> norms, ones = (LayerNorms(1, 1, 1, 2, 2, 2),) * 2, np.ones(100_000)
        >>> round(vc_bound(Profile(dense_graph([2, 3, 1]), norms, ones, ones), 0.05).value, 3)
        0.011
    """
    check_profile(profile, finite=False)
    if gamma is not None:
        check_positive("gamma", gamma)
    return vc_bound_at(profile.graph, margin_loss(profile.margins), len(profile.margins), delta)


def vc_risk(error: float, dimension: int, n: int, delta: float) -> float:
    """The survey's Theorem 2.1: `vc_bound`'s formula for any class of this VC dimension.

    Examples:
        >>> round(vc_risk(0.05, 100, 100_000, 0.05), 3)
        0.126
    """
    error, n = check_share("The training error", error), check_count("n", n, 1)
    risk = _risk(error, lambda m: log_sauer_shelah(dimension, int(m)), n, check_delta(delta))
    return min(1.0, risk * (1 + 1e-10))


def vc_bound_at(graph: Graph, error: float, n: int, delta: float) -> Bound:
    """`vc_bound` from the architecture and the training error alone."""
    found, delta = stages(graph), check_delta(delta)

    def risk(size: float) -> float:
        return _risk(error, lambda m: log_patterns(found, m), size, delta)

    value, parameters, depth = risk(n), found[-1].parameters, effective_depth(graph)
    factors = {
        "√ parameters": math.log(parameters) / 2,
        "√ effective depth": math.log(depth) / 2,
        "1 / √n": -math.log(n) / 2,
    }
    factors["logarithms, constants"] = math.log(value - error) - sum(factors.values())
    terms = {
        "empirical_loss": error,
        "parameters": parameters,
        "effective_depth": depth,
        "vc_dimension": vc_dimension_upper(graph),
        "log_growth": log_patterns(found, n),
    }
    fields = factor_fields(factors, _log_shares(graph))
    fields |= sample_size_fields(risk, n, graph.classes, math.exp(200))
    return make_bound(value, delta, graph.classes, terms, FIXED_STEPS, **fields)


def _risk(error: float, log_growth: Callable[[float], float], n: float, delta: float) -> float:
    nats = -math.log(delta)
    absolute = math.sqrt(2 * log_growth(n) / n) + math.sqrt((math.log(2) + nats) / (2 * n))
    c = (log_growth(2 * n) + math.log(8) + nats) / n
    return error + min(absolute, 2 * math.sqrt(error * c) + 4 * c)


def _log_shares(graph: Graph) -> list[float]:
    """A layer's parameters count once in ΣWᵢ for each stage that comes after it."""
    logs, later = [], 1
    for step in reversed(graph.steps):
        later += bool(step.sign_tests)
        if step.layer is not None:
            logs.append(math.log(max(1, step.layer.parameters) * later))
    return logs[::-1]

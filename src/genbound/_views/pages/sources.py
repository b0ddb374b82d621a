"""Where each bound and method comes from."""

from collections.abc import Iterable

_SOURCES = {
    "holdout": "the exact binomial tail on examples that no choice has seen. Clopper and Pearson "
    "(1934).",
    "vc": "the growth function of a piecewise linear network, from its size alone. Bartlett, "
    "Harvey, Liaw and Mehrabian (2019).",
    "pac-bayes-spectral": "PAC-Bayes with a perturbation bound in the spectral norms. Neyshabur, "
    "Bhojanapalli and Srebro (2018).",
    "pac-bayes-margin": "the same argument, sharpened and extended to any graph, in the kl form "
    "of Maurer (2004).",
    "covering": "covering numbers, in the spectral and (2,1) norms. Bartlett, Foster and "
    "Telgarsky (2017).",
    "frobenius": "Rademacher complexity, in the Frobenius norms. Golowich, Rakhlin and Shamir "
    "(2018).",
    "pac-bayes": "the PAC-Bayes-kl inequality, with a Monte Carlo estimate of the error. Maurer "
    "(2004); Langford and Caruana (2002).",
    "single-draw": "PAC-Bayes for one network drawn from the posterior. Rivasplata, Kuzborskij, "
    "Szepesvári and Shawe-Taylor (2020).",
    "compression": "Occam's razor on the length of a prefix-free code. Lotfi et al. (2022).",
    "pick-to-learn": "sample compression. Paccagnan, Campi and Garatti (2023).",
    "recursive": "PAC-Bayes with a prior learned in stages. Wu, Zhang, Chérief-Abdellatif and "
    "Seldin (2024).",
}


def sources(names: Iterable[str]) -> list[str]:
    """A line for each bound or method."""
    return [f"{name}: {_SOURCES[name]}" for name in names if name in _SOURCES]

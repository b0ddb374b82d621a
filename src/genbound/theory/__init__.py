"""The theorems, as functions from plain numbers and records to numbers. None needs torch."""

import pkgutil
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from genbound.theory._binomial import binomial_upper
    from genbound.theory._certificates import pick_to_learn_bound
    from genbound.theory._complexity import dense_graph
    from genbound.theory._covering import covering_bound, log10_spectral_complexity
    from genbound.theory._disagreement import disagreement_bound
    from genbound.theory._frobenius import frobenius_bound
    from genbound.theory._gaffke import gaffke_upper
    from genbound.theory._head import HeadTerms, head_bound, noisy_margin_losses
    from genbound.theory._holdout import holdout_bound
    from genbound.theory._kl import binary_kl, kl_inverse
    from genbound.theory._margins import margin_loss, price, ramp_loss, round_down, round_up
    from genbound.theory._means import betting_upper, paired_upper
    from genbound.theory._pac_bayes_margin import pac_bayes_margin_bound
    from genbound.theory._pac_bayes_spectral import (
        gaussian_kl,
        margin_lemma,
        pac_bayes_interval,
        pac_bayes_relaxed,
        pac_bayes_spectral_bound,
        pac_bayes_square_root,
        pac_bayes_upper,
        perturbation_bound,
        tropp_tail,
    )
    from genbound.theory._profile import (
        Bound,
        Graph,
        LayerNorms,
        LayerShape,
        LayerWeights,
        NotApplicable,
        Profile,
        Step,
    )
    from genbound.theory._vc import (
        effective_depth,
        log_growth,
        log_growth_closed_form,
        log_sauer_shelah,
        shattering_limit,
        vc_bound,
        vc_dimension_closed_form,
        vc_dimension_upper,
        vc_risk,
    )

__all__ = [
    "Bound",
    "Graph",
    "HeadTerms",
    "LayerNorms",
    "LayerShape",
    "LayerWeights",
    "NotApplicable",
    "Profile",
    "Step",
    "betting_upper",
    "binary_kl",
    "binomial_upper",
    "covering_bound",
    "dense_graph",
    "disagreement_bound",
    "effective_depth",
    "frobenius_bound",
    "gaffke_upper",
    "gaussian_kl",
    "head_bound",
    "holdout_bound",
    "kl_inverse",
    "log10_spectral_complexity",
    "log_growth",
    "log_growth_closed_form",
    "log_sauer_shelah",
    "margin_lemma",
    "margin_loss",
    "noisy_margin_losses",
    "pac_bayes_interval",
    "pac_bayes_margin_bound",
    "pac_bayes_relaxed",
    "pac_bayes_spectral_bound",
    "pac_bayes_square_root",
    "pac_bayes_upper",
    "paired_upper",
    "perturbation_bound",
    "pick_to_learn_bound",
    "price",
    "ramp_loss",
    "round_down",
    "round_up",
    "shattering_limit",
    "tropp_tail",
    "vc_bound",
    "vc_dimension_closed_form",
    "vc_dimension_upper",
    "vc_risk",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        """Import a theorem on first use. `holdout` needs few, and scipy is slow to load."""
        for found in pkgutil.iter_modules(__path__) if name in __all__ else ():
            module = import_module(f"{__name__}.{found.name}")
            if getattr(vars(module).get(name), "__module__", None) == module.__name__:
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return __all__

"""The theorems, as functions from plain numbers and records to numbers. None needs torch."""

from genbound._records.bound import Bound
from genbound._records.profile import Graph, LayerNorms, LayerShape, Profile, Step
from genbound.theory._binomial import binomial_upper
from genbound.theory._checks import NotApplicable
from genbound.theory._kl import binary_kl, kl_inverse
from genbound.theory._pick_to_learn import pick_to_learn_bound
from genbound.theory._prices import price, round_down, round_up

__all__ = [
    "Bound",
    "Graph",
    "LayerNorms",
    "LayerShape",
    "NotApplicable",
    "Profile",
    "Step",
    "binary_kl",
    "binomial_upper",
    "kl_inverse",
    "pick_to_learn_bound",
    "price",
    "round_down",
    "round_up",
]

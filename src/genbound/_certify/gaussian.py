"""`Gaussian`: a prior or posterior of the user's own, its KL divergence, and draws from it."""

import math
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from genbound._base.errors import InputError, argument, reraise
from genbound._base.notes import doubt
from genbound._base.progress import track
from genbound._base.text import listing
from genbound._certify.modules import packed
from genbound._certify.recipe import File, Indices
from genbound._data.rows import Sample, take
from genbound._models.opening import load_model
from genbound._models.predictor import Predictor
from genbound._models.torch.module import inference, unwrap

OUTWARD = 1 + 1e-12


class Gaussian:
    """Independent normal weights, by the names of a module's parameters.

    It copies its tensors, so a prior that is made before training stays as it was.

    Args:
        means: A tensor for each parameter, such as `dict(module.named_parameters())`.
        stds: The standard deviations: one number for all, or by name a number or a tensor.

    Examples:
        >>> prior = Gaussian({"weight": torch.zeros(2, 4)}, 0.5)
        >>> round(Gaussian({"weight": torch.ones(2, 4)}, 0.5).kl(prior), 6)
        16.0
    """

    def __init__(self, means: Mapping[str, Any], stds: float | Tensor | Mapping[str, Any]) -> None:
        if not isinstance(means, Mapping) or not means:
            raise InputError("A Gaussian's means are a dictionary from parameter names to tensors.")
        if not isinstance(stds, Mapping):
            if not isinstance(stds, numbers.Real) and getattr(stds, "shape", None) != ():
                raise InputError("A Gaussian's deviations are one number, or a dictionary by name.")
            stds = dict.fromkeys(means, stds)
        if odd := means.keys() ^ stds.keys():
            raise InputError(f"A Gaussian needs a mean and a deviation for {_listed(odd)}.")
        self.means = {name: _copied(name, means[name]) for name in sorted(means, key=str)}
        self.stds = {name: _copied(name, stds[name]) for name in self.means}
        for name, std in self.stds.items():
            if std.shape not in ((), self.means[name].shape) or not (std > 0).all():
                raise InputError(
                    f"The deviation of {name} must be above 0, and one number or a tensor of the "
                    f"shape {tuple(self.means[name].shape)}."
                )

    def kl(self, prior: "Gaussian") -> float:
        """The KL divergence of this distribution from `prior`, in nats, rounded up."""
        shapes = [{name: x.shape for name, x in own.means.items()} for own in (self, prior)]
        if odd := {name for name, _ in shapes[0].items() ^ shapes[1].items()}:
            raise InputError(
                f"The prior and the posterior must have the same parameters, in the same shapes. "
                f"They differ in {_listed(odd)}."
            )
        terms = []
        for name, mean in self.means.items():
            unit = prior.stds[name].double()
            shift = (mean.double() - prior.means[name].double()) / unit
            log_ratio = 2 * (self.stds[name].double() / unit).log()
            terms.append(float((shift.square() + log_ratio.expm1() - log_ratio).sum()) / 2)
        if not math.isfinite(total := sum(terms) * OUTWARD):
            raise InputError("The KL divergence is too large to compute. Widen the prior.")
        return max(total, 0.0)


def _listed(keys: Iterable[object]) -> str:
    return listing(sorted(map(str, keys)), 5)


def _copied(name: str, value: Any) -> Tensor:
    with reraise(f"The Gaussian's {name} is no tensor of numbers"):
        tensor = value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
        tensor = tensor.detach().to("cpu", torch.promote_types(tensor.dtype, torch.float32))
    if not tensor.isfinite().all():
        raise InputError(f"The Gaussian's {name} holds a value that is not finite.")
    return tensor.clone()


def pack(prior: Gaussian, posterior: Gaussian) -> bytes:
    """The file that holds both."""
    tensors: dict[str, Tensor] = {}
    for role, own in (("prior", prior), ("posterior", posterior)):
        tensors |= {f"{role}.mean.{name}": x for name, x in own.means.items()}
        tensors |= {f"{role}.std.{name}": x for name, x in own.stds.items()}
    return packed(tensors)


def unpack(content: bytes, role: str = "posterior") -> Gaussian:
    """The posterior in a file, or the prior."""
    with reraise(f"{File.POSTERIOR} is damaged"):
        stored = safetensors.torch.load(content)

    def part(prefix: str) -> dict[str, Tensor]:
        return {key.removeprefix(prefix): x for key, x in stored.items() if key.startswith(prefix)}

    return Gaussian(part(f"{role}.mean."), part(f"{role}.std."))


def drawn_parameters(module: Any, means: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The module's own parameters that a Gaussian with these `means` is over."""
    if not isinstance(module, nn.Module):
        raise InputError(
            f"A Gaussian is over a torch module's parameters. Give that as {argument('model')}."
        )
    known = dict(module.named_parameters(remove_duplicate=False))
    found: dict[str, Tensor] = {}
    for name, mean in means.items():
        if name not in known or known[name].shape != mean.shape:
            raise InputError(
                f"The model has no parameter {name} of the shape {tuple(mean.shape)}. Its "
                f"parameters are {listing(known, 5)}."
            )
        if any(known[name] is other for other in found.values()):
            raise InputError(f"{name} is tied to another parameter of the Gaussian. List just one.")
        found[name] = known[name]
    return found


def fixed_state(module: nn.Module, posterior: Gaussian) -> dict[str, Tensor]:
    """The parameters and stored buffers that are not drawn."""
    drawn = set(map(id, drawn_parameters(module, posterior.means).values()))
    state = module.state_dict(keep_vars=True).items()
    return {name: x for name, x in state if isinstance(x, Tensor) and id(x) not in drawn}


def check_fixed_state(module: nn.Module, posterior: Gaussian, init: Any, trust: bool) -> None:
    """What the KL divergence does not pay for must not have learned from the rows."""
    drawn_parameters(module, posterior.means)
    # Some adapters merge themselves into the frozen weights in eval mode, so look in that mode.
    with inference(module):
        fixed = fixed_state(module, posterior)
        if init is not None:
            _compare_with_init(fixed, init, trust)
            return
    # BatchNorm updates its statistics in training even where its parameters are frozen.
    unfrozen = [
        name
        for name, x in fixed.items()
        if x.requires_grad or x.grad is not None or (name.endswith("num_batches_tracked") and x)
    ]
    if unfrozen:
        doubt(
            "trained-outside-posterior",
            f"Parts of the model outside the posterior are not frozen: {listing(unfrozen, 5)}.",
            "If they learned from these rows, the bound would be false. Put all trained parameters "
            "in the prior and the posterior, or give the weights from before training as "
            f"{argument('init')} to show that the rest did not change.",
        )


def _compare_with_init(fixed: Mapping[str, Tensor], init: Any, trust: bool) -> None:
    state = load_model(init, trust)[0] if isinstance(init, str | os.PathLike) else init
    state = unwrap(state).state_dict() if isinstance(state, nn.Module) else state
    if not isinstance(state, Mapping):
        raise InputError(f"{argument('init')} must be a module, its state dict, or a file of that.")
    if lacking := [name for name in fixed if not isinstance(state.get(name), Tensor)]:
        raise InputError(f"{argument('init')} lacks the model's {listing(lacking, 5)}.")
    if any(x.numel() and x.data_ptr() == state[name].data_ptr() for name, x in fixed.items()):
        raise InputError(
            f"{argument('init')} shares its tensors with the model, so training changed it too. "
            "Take copy.deepcopy(model.state_dict()) before training."
        )
    if moved := [name for name, x in fixed.items() if not state[name].to(x).equal(x)]:
        raise InputError(
            f"{listing(moved, 5)} differ from {argument('init')}, and are not in the posterior, so "
            "the bound would not pay for what they learned. Put such parameters in the prior and "
            "the posterior. Keep buffers fixed, as by training BatchNorm in eval mode."
        )


@contextmanager
def overwritable(module: nn.Module, means: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """The drawn parameters, to overwrite. After the block they are as they were.

    A copy of the module would not do: a closure or a hook in it could still read the original.
    Look up a parameter's `data` at each write, since `forward` may have replaced that tensor.
    """
    values = drawn_parameters(module, means)
    saved = {name: x.detach().clone() for name, x in values.items()}
    try:
        yield values
    finally:
        for name, x in values.items():
            x.data.copy_(saved[name])


def draw_scores(
    predictor: Predictor,
    sample: Sample,
    gaussian: Gaussian,
    batches: Iterable[Indices],
    rng: np.random.Generator,
) -> NDArray[np.float32]:
    """The scores of each batch of the sample's rows, under a new draw of the weights for each."""
    feed = predictor.feed(sample)
    rows, scores = feed.rows(), []
    with predictor.model.running(), overwritable(predictor.model.source, gaussian.means) as values:
        for batch in track(list(batches), "Drawing weights"):
            for name, mean in gaussian.means.items():
                noise = torch.from_numpy(np.asarray(rng.standard_normal(mean.shape, np.float32)))
                values[name].data.copy_(mean + gaussian.stds[name] * noise)
            with reraise(f"{predictor.name} fails with weights that were drawn from the posterior"):
                said = feed.ask(take(rows, batch))
            if said.ndim == 1:  # One output is the second class's score, against the threshold.
                said = np.stack([np.zeros_like(said), said - (predictor.threshold or 0)], 1)
            scores.append(np.array(said, np.float32))
    return np.concatenate(scores)

"""A penalty on operator norms and a limit on them, and the layers of a model in training.

Power iteration approaches a norm from below, so its estimates never feed a bound.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from genbound._base.errors import InputError, argument, check_choice, check_count, check_positive
from genbound._models.torch.module import unwrap
from genbound._network.found_layers import NO_LAYERS, FoundLayers, find_layers, not_training
from genbound._network.layers import reference_layers
from genbound._network.network import Network, no_rule
from genbound._network.ops import Affine, Dense, Diagonal, Embedding, NoRuleError
from genbound._network.torch_reader import trace
from genbound.theory._complexity import log_lipschitz, log_spectral_complexity
from genbound.theory._profile import Graph

PENALTIES = ("sum", "log-lipschitz", "log-complexity")
_FIRST_PASSES = 40
_PERTURBATION = 1e-3
_TINY = 1e-20

Batch = Tensor | Sequence[Tensor] | Mapping[str, Any]


class SpectralPenalty:
    """Penalise the operator norms of a model's layers: `loss = loss + 0.01 * penalty()`.

    The layers are those that `operator_norms` lists. Each call carries power iteration on from
    where the last one stopped, so the value is an estimate from below. The model is not changed.
    A penalty that is copied or pickled together with its model follows the copy.

    Args:
        model: The module being trained.
        input_shape: The shape of one example, without the batch axis. For a model with several
            inputs, give one batch, as a tuple of arguments or a dictionary of keywords.
        penalty: `"sum"` of the norms, which any module has. Where each operation has a Lipschitz
            constant, also `"log-lipschitz"` for the logarithm of the product of norms, or
            `"log-complexity"` for that of the spectral complexity (Bartlett, Foster and Telgarsky
            2017).
        init: A copy of the model before training, from which the complexity measures distances.
        every: With `every=4`, the penalty is computed at every fourth step and multiplied by four.
            At the other steps it is zero.

    Examples:
        >>> model = nn.Linear(2, 2)
        >>> _ = model.weight.data.copy_(torch.tensor([[3.0, 0.0], [0.0, 1.0]]))
        >>> round(SpectralPenalty(model, (2,))().item(), 3)
        3.0
    """

    def __init__(
        self,
        model: nn.Module,
        input_shape: Sequence[int] | Batch,
        *,
        penalty: str = "sum",
        init: nn.Module | None = None,
        every: int = 1,
    ) -> None:
        self._penalty = check_choice("penalty", penalty, PENALTIES)
        self._every = check_count("every", every, 1, 10**9)
        self._live = LiveNetwork(model, input_shape, init)
        self._calls = 0
        if penalty != "sum":
            self._live.network()  # Without a graph it is refused now, not at the first step.

    def __call__(self) -> Tensor:
        """The penalty on the present weights, as a scalar through which gradients flow."""
        due = self._calls % self._every == 0
        self._calls += 1
        if not due:
            return torch.zeros(())
        live = self._live
        with live.up_to_date():
            layers = live.layers()
            norms = live.norm_estimates(layers, passes=1)
            if self._penalty == "sum":
                value = norms.sum()
            elif self._penalty == "log-lipschitz":
                value = log_lipschitz(live.graph, logs(norms), torch)
            else:
                rows = logs([move.row_norms() for move in live.moves(layers)])
                value = log_spectral_complexity(live.graph, logs(norms), rows, torch)
            return self._every * value


class SpectralProjection:
    """Hold each layer's operator norm under `limit`: call it after each `optimizer.step()`.

    A layer over the limit is scaled down to it, in place (Gouk, Frank, Pfahringer and Cree 2021).
    The layers are those that `operator_norms` lists, of any module. Where BatchNorm is folded into
    a layer, BatchNorm's weight is scaled.

    Such a network's logits are too small for cross-entropy, so take the loss of
    `projection.logit_scale * model(x)`. The scale changes no prediction, so the model needs none.

    Args:
        model: The module being trained. Making the projection does not change it.
        input_shape: The shape of one example, without the batch axis, or a batch as for
            `SpectralPenalty`.
        limit: The largest operator norm that a layer may have.
        logit_scale: Larger fits the sample better; smaller gives wider margins.

    Examples:
        >>> model = nn.Linear(2, 2)
        >>> _ = model.weight.data.copy_(torch.tensor([[4.0, 0.0], [0.0, 1.0]]))
        >>> SpectralProjection(model, (2,), limit=2)()
        >>> [round(value, 3) for value in model.weight.diag().tolist()]
        [2.0, 0.5]
    """

    def __init__(
        self,
        model: nn.Module,
        input_shape: Sequence[int] | Batch,
        *,
        limit: float = 1.0,
        logit_scale: float = 16.0,
    ) -> None:
        self.limit = check_positive("limit", limit)
        self.logit_scale = check_positive("logit_scale", logit_scale)
        self._live = LiveNetwork(model, input_shape)
        self._scales: list[Tensor | None] = []
        self._trainable: list[int] | None = None
        with self._live.up_to_date(), torch.no_grad():
            scales, layers = self._present_scales(), self._live.layers()
        loose = [
            layer.name
            for layer, scale in zip(layers, scales, strict=True)
            if scale is None and layer.detached().norm().lower > self.limit
        ]
        if loose:
            warnings.warn(
                f"The projection leaves {', '.join(loose)} above the limit: no trainable parameter "
                "scales them.",
                stacklevel=2,
            )

    def __call__(self, *, proven: bool = False) -> None:
        """Scale down each layer that is over the limit.

        Norms are estimated by warm-started power iteration. With `proven`, they are the slower
        upper bounds that `analyze` uses: do that once, after the last step.
        """
        with self._live.up_to_date(), torch.no_grad():
            scales, layers = self._present_scales(), self._live.layers()
            if proven:
                uppers = [layer.to(None, torch.float64).norm().upper for layer in layers]
                norms = torch.tensor(uppers) * (1 + 1e-5)  # Room for rounding the new weights.
            else:
                norms = self._live.norm_estimates(layers, passes=4)
            factors: dict[Tensor, Tensor] = {}
            for scale, factor in zip(scales, (self.limit / norms).clamp(max=1), strict=True):
                if scale is not None:  # A shared weight is scaled once, for its largest use.
                    factors[scale] = torch.minimum(factors.get(scale, factor), factor)
            for scale, factor in factors.items():
                scale.mul_(factor)

    def _present_scales(self) -> list[Tensor | None]:
        """The parameter that scales each layer, found anew when the trainable ones change."""
        trainable = [id(x) for x in self._live.model.parameters() if x.requires_grad]
        if trainable != self._trainable:
            with torch.enable_grad():
                self._scales = [self._scale(layer) for layer in self._live.plain_layers()]
            self._trainable = trainable
        return self._scales

    def _scale(self, layer: Affine) -> Tensor | None:
        """A trainable parameter to which the layer's weight is proportional."""
        norm = self._live.batch_norm_after(layer)
        if norm is not None and getattr(norm, "weight", None) is None:
            raise InputError(
                f"{layer.name}: the BatchNorm after it undoes any scaling and has no weight of its "
                "own. Give it affine=True, or use SpectralPenalty."
            )
        if not layer.weight.requires_grad:
            return None
        named = self._live.model.named_parameters(remove_duplicate=False)
        trainable = {name: parameter for name, parameter in named if parameter.requires_grad}
        size = layer.weight.square().sum() / 2
        for source in layer.parameters[-1:] if norm else reversed(layer.parameters):
            # A parametrised weight is made of several parameters, which are kept side by side.
            owner = source.rpartition(".")[0]
            siblings = [name for name in trainable if name.rpartition(".")[0] == owner]
            for name in sorted(siblings, key=lambda name: name != source):
                parameter = trainable[name]
                (slope,) = torch.autograd.grad(size, parameter, None, True, allow_unused=True)
                # Euler's identity holds where the weight is proportional to the parameter.
                if slope is not None and math.isclose(
                    (slope * parameter).sum().item(), 2 * size.item(), rel_tol=1e-2
                ):
                    return parameter
        return None


class PowerIteration:
    """Follows the operator norm of one layer as its weight changes."""

    def __init__(self, layer: Affine, generator: torch.Generator) -> None:
        shape = layer.input_shape[-1:] if isinstance(layer, Dense) else (1, *layer.input_shape)
        self._noise = self._right = _unit(torch.randn(shape, generator=generator))
        self._left: Tensor | None = None

    def __call__(self, layer: Affine, passes: int) -> Tensor:
        """An estimate that gradients flow through. A pass applies W or its transpose once."""
        if isinstance(layer, Diagonal):
            return layer.weight.abs().max()
        device = layer.weight.device
        self._noise, self._right = self._noise.to(device), self._right.to(device)
        if isinstance(layer, Dense):
            norms = [self._dense_pass(layer.weight) for _ in range(passes)]
        else:
            norms = [self._two_passes(layer) for _ in range(0, passes, 2)]
        return norms[-1]

    def _dense_pass(self, weight: Tensor) -> Tensor:
        """Reading a large matrix is most of a penalty's cost, so a call may read it only once."""
        left = self._left
        image = weight @ self._right if left is None else left.to(weight.device) @ weight
        norm: Tensor = torch.linalg.vector_norm(image)
        direction = (image.detach() / norm.detach()).nan_to_num_(0, 0, 0)
        if left is None:
            self._left = direction
        else:
            self._left, self._right = None, self._perturbed(direction)
        return norm

    def _two_passes(self, layer: Affine) -> Tensor:
        with torch.enable_grad():
            probe = self._right.detach().requires_grad_()
            image = replace(layer, weight=layer.weight.detach()).linear(probe)
            turned = torch.autograd.grad(image, probe, image)[0]
        self._right = self._perturbed(_unit(turned).nan_to_num_(0, 0, 0))
        norm: Tensor = torch.linalg.vector_norm(layer.linear(self._right))
        return norm

    def _perturbed(self, direction: Tensor) -> Tensor:
        """Keep every direction alive.

        Otherwise the vector dies on a zero weight, or settles in one group of a grouped
        convolution and never sees another overtake it.
        """
        return _unit(direction.add(self._noise, alpha=_PERTURBATION))


def _unit(vector: Tensor) -> Tensor:
    unit: Tensor = vector / torch.linalg.vector_norm(vector)
    return unit


class LiveNetwork:
    """Gives a model's present layers in float32, as `operator_norms` lists them.

    They come from the model's graph or, if it has none, from recording one call. Gradients flow
    from them to the model's parameters. The model is read anew in a copy, and when its parameters
    are renamed, resized, replaced or moved, as in pruning.
    """

    _source: Callable[[torch.dtype], Network] | FoundLayers
    _graph: Graph | None
    _kept: Network | None

    def __init__(self, model: nn.Module, input_shape: Any, init: nn.Module | None = None) -> None:
        """`input_shape` may also be a batch, as `find_layers` takes it."""
        if not isinstance(model, nn.Module):
            raise InputError(f"Training needs an nn.Module, not a {type(model).__name__}.")
        self.model, self._example = unwrap(model), input_shape
        self._powers: list[PowerIteration] = []
        self._shapes: list[object] = []
        self._references: Sequence[Affine | None] | None = None
        self._parameters: list[object] | None = None
        with self.up_to_date():
            if init is not None and not isinstance(self._source, FoundLayers):
                network = self.network()
                try:
                    with torch.no_grad(), not_training(init):
                        start = trace(init, network.input_shape)(torch.float32)
                except NoRuleError as error:
                    failure = f"Cannot read the layers of {argument('init')}: {error}."
                    raise InputError(failure) from error
                self._references = [x and x.detached() for x in reference_layers(network, start)]

    def __getstate__(self) -> dict[str, Any]:
        # The graph is bound to this very model, so a copy has to read its own.
        return vars(self) | dict.fromkeys(("_parameters", "_source", "_kept", "_graph"))

    @contextmanager
    def up_to_date(self) -> Iterator[None]:
        """Read the model anew if its parameters are not those of the last block.

        The other methods belong inside it. It leaves autocast, and inference mode too, so that the
        vectors of power iteration can be used again.
        """
        named = list(self.model.named_parameters())
        parameters: list[object] = [(name, id(x), x.shape, x.dtype, x.device) for name, x in named]
        wanted = torch.is_grad_enabled()
        with (
            torch.autocast(named[0][1].device.type if named else "cpu", enabled=False),
            torch.inference_mode(False),
            torch.set_grad_enabled(wanted),
        ):
            if parameters != self._parameters:
                self._source, self._graph, self._kept = self._read(), None, None
                self._parameters = parameters
            yield

    def _read(self) -> Callable[[torch.dtype], Network] | FoundLayers:
        """What builds the graph. Without one, the layers alone, and `_obstacle` says why."""
        example, self._obstacle = self._example, "it was given a batch, not the shape of one input"
        if isinstance(example, Sequence) and all(isinstance(size, Integral) for size in example):
            example = tuple(map(int, example))
            try:
                build = trace(self.model, example)
                build(torch.float32)
                return build
            except NoRuleError as error:
                self._obstacle = str(error)
        found = find_layers(self.model, example)
        if not found.sources:
            raise InputError(NO_LAYERS)
        if tables := [(x.name, "embedding") for x in found.sources if x.form is Embedding]:
            self._obstacle = str(no_rule(tables))  # The trace only saw that floats are no tokens.
        return found

    def network(self) -> Network:
        """The model as it now is. Without a graph, `InputError` names the operation in the way."""
        if isinstance(self._source, FoundLayers):
            raise InputError(
                f"This needs a Lipschitz bound, and the model has none: {self._obstacle}. "
                "SpectralProjection and the penalty 'sum' work without one."
            )
        network = self._kept or self._source(torch.float32)
        # Where nothing was folded, the layers hold the parameters themselves and stay up to date.
        tensors = (x for layer in network.layers for x in (layer.weight, layer.bias))
        if self._kept is None and all(x is None or isinstance(x, nn.Parameter) for x in tensors):
            self._kept = network
        return network

    @property
    def graph(self) -> Graph:
        """The model's graph as the theorems see it."""
        self._graph = graph = self._graph or self.network().graph()
        return graph

    def plain_layers(self) -> Sequence[Affine]:
        """The layers, with or without a graph."""
        if not isinstance(self._source, FoundLayers):
            return self.network().layers
        # In training mode, reading a weight under `spectral_norm` would update its buffers.
        with not_training(self.model):
            return self._source.layers(self.model, torch.float32)

    def batch_norm_after(self, layer: Affine) -> nn.Module | None:
        """The BatchNorm that was folded into this dense layer or convolution from behind."""
        if len(layer.parameters) < 2 or layer.unfolded is None:
            return None
        owner = dict(self.model.named_modules()).get(layer.parameters[-1].rpartition(".")[0])
        return owner if isinstance(owner, _BatchNorm) else None

    def layers(self, network: Network | None = None) -> list[Affine]:
        """The layers, with no gradient to shrink a filter that BatchNorm will scale back."""
        layers = list(self.plain_layers() if network is None else network.layers)
        for i, layer in enumerate(layers):
            norm = self.batch_norm_after(layer) if torch.is_grad_enabled() else None
            if norm is not None and norm.training and layer.unfolded is not None:
                raw = layer.unfolded.weight
                size = torch.linalg.vector_norm(raw, dim=tuple(range(1, raw.ndim)), keepdim=True)
                size = size.clamp_min(1e-12)
                layers[i] = replace(layer, weight=layer.weight * (size.detach() / size))
        return layers

    def moves(self, layers: Sequence[Affine]) -> list[Affine]:
        """Each layer minus the same layer of the initialisation."""
        references = self._references or [None] * len(layers)
        if len(references) != len(layers) or any(
            reference and reference.weight.shape != layer.weight.shape
            for layer, reference in zip(layers, references, strict=True)
        ):
            raise InputError(f"The model's layers no longer have the shapes of {argument('init')}.")
        return [
            layer.minus(reference and reference.to(layer.weight.device, None))
            for layer, reference in zip(layers, references, strict=True)
        ]

    def norm_estimates(self, layers: Sequence[Affine], passes: int) -> Tensor:
        """Each layer's operator norm, after `passes` more passes of power iteration."""
        shapes: list[object] = [(layer.weight.shape, layer.input_shape) for layer in layers]
        if shapes != self._shapes:
            generator = torch.Generator().manual_seed(0)
            self._powers = [PowerIteration(layer, generator) for layer in layers]
            self._shapes, passes = shapes, _FIRST_PASSES
        return torch.stack([self._powers[i](layer, passes) for i, layer in enumerate(layers)])


def logs(values: Tensor | Sequence[Tensor]) -> Tensor:
    """Logarithms of norms, finite with finite gradients even at zero."""
    stacked = values if isinstance(values, Tensor) else torch.stack(list(values))
    return stacked.clamp_min(_TINY).log()

"""A penalty on operator norms, and a limit on them, for any training loop."""

import math
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from genbound._base.errors import InputError, check_choice, check_count, check_positive
from genbound._network.affine import Affine
from genbound._train.live import Batch, LiveNetwork, logs
from genbound.theory._complexity import log_lipschitz, log_spectral_complexity

PENALTIES = ("sum", "log-lipschitz", "log-complexity")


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

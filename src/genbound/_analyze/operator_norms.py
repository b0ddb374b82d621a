"""`operator_norms`: each layer's norm and the Lipschitz bound, with or without a graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Unpack, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from genbound._analyze.result import Norms
from genbound._base.errors import InputError
from genbound._base.notes import Note
from genbound._base.options import ModelOptions, Options, entry_point
from genbound._data.examples import Preprocessing
from genbound._data.rows import Sample
from genbound._models.evaluation import arguments
from genbound._models.model import UserModel, check_shape, parse_shape, select
from genbound._models.opening import open_model
from genbound._models.predictor import Predictor
from genbound._models.torch.module import Arguments, TorchModule, open_device
from genbound._network.found_layers import ExampleError
from genbound._network.layers import found_records, layer_records
from genbound._network.lipschitz import Lipschitz, lipschitz_bounds
from genbound._network.margins import margins
from genbound._network.ops import NoRuleError, Shape
from genbound._network.read import checked_network, read_model


def score_margins(
    predictor: Predictor, sample: Sample, truth: NDArray[Any], call: Callable[[Arguments], Any]
) -> Iterator[Tensor]:
    """Batch by batch, the margins of the scores that `call` returns in the module's place."""
    output = predictor.feed(sample).output
    for span, argument in arguments(predictor, sample, "Margins"):
        rows = span.stop - span.start
        scores = select(call(argument), output)
        scores = scores.reshape(-1, predictor.first_feed.first[0].size)[:rows].double()
        y = torch.as_tensor(truth[span], dtype=torch.int64, device=scores.device)
        yield margins(scores - (predictor.threshold or 0), y)


def own_margins(predictor: Predictor, sample: Sample, truth: NDArray[Any]) -> NDArray[np.float64]:
    """The margin of each row, by the module as it is."""
    with predictor.model.running():
        batches = score_margins(predictor, sample, truth, predictor.model.call)
        return torch.cat(list(batches)).cpu().numpy()


@entry_point(without=("threshold", "positive"))
def operator_norms(  # type: ignore[misc]
    model: Any,
    input_shape: str | Sequence[int] | None = None,
    *,
    tight: bool = False,
    seed: int = 0,
    device: str | torch.device = "cpu",
    **options: Unpack[ModelOptions],
) -> Norms:
    """A proven upper and a witnessed lower bound on each layer's norm, at its real input size.

    BatchNorm is folded into its neighbour, and the Lipschitz bound is of the logits. A module
    with an operation that has no Lipschitz constant, such as attention, gets the norms of its
    dense, convolutional and embedding layers alone, and a warning that names the operation.

    Args:
        model: An `nn.Module`, a scikit-learn classifier or a path.
        input_shape: The shape of one example, for a model that does not record it.
        tight: Spend longer on convolutions over small maps.
        seed: Seeds the random inputs on which the graph is checked against the model.
        device: `cpu` or `cuda`.
        **options: How to open the model, such as `arch`, `weights`, `output` and `trust`.

    Raises:
        InputError: The model cannot be read, or has neither a Lipschitz bound nor such layers.
    """
    place, shapes = open_device(device), parse_shape(input_shape)
    opening = cast(Options, options)
    source = open_model(model, opening, shapes)
    try:
        found = read_model(source, shapes, opening)
    except InputError as error:
        if not shapes:
            raise
        reason = "its output is not a score for each class"
        return _without_graph(source, shapes[0], reason, error, place, tight)
    shape = found.input_shape
    check_shape(source.name, shape, input_shape)
    # The graph is checked on random rows of both signs, unless only counts will do.
    probe = 2 * torch.randn(4, *shape, generator=torch.Generator().manual_seed(seed))
    probe = probe if found.sample.first.dtype.kind == "f" else probe.abs().round().long()
    try:
        network = checked_network(found, probe).to(place)
    except NoRuleError as error:
        refusal = InputError(f"{source.name} has no Lipschitz bound: {error}.")
        return _without_graph(source, shape, str(error), refusal, place, tight)
    layers = layer_records(network, tight=tight, spectra=False)
    steps = Preprocessing() if source.backbone is None else None
    bounds = lipschitz_bounds(network, layers, steps, tight=tight)
    notes = [*source.assumptions, *(x.note for x in (*network.stages, network.ending) if x)]
    return Norms.of(source.name, layers, bounds, notes, input_shape=shape)


def _without_graph(
    model: UserModel, shape: Shape, reason: str, refusal: Exception, place: Any, tight: bool
) -> Norms:
    """The norms of a module's single layers. Where it shows none, `refusal` stands."""
    if isinstance(model, TorchModule):
        with suppress(ExampleError):
            layers, others = found_records(model, shape, place, tight=tight, spectra=False)
            note = Note("no-lipschitz-bound", f"The network has no Lipschitz bound: {reason}.")
            notes, own = [*model.assumptions, note], {"other_parameters": others}
            if layers:
                return Norms.of(model.name, layers, Lipschitz(), notes, input_shape=shape, **own)
    raise refusal

"""`operator_norms`: each layer's norm and the Lipschitz bound, with or without a graph."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Unpack, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from genbound._analyze.result import Norms
from genbound._base.errors import InputError
from genbound._base.notes import Note
from genbound._base.options import ModelOptions, Options, entry_point
from genbound._base.text import printable
from genbound._base.version import __version__
from genbound._data.rows import Sample
from genbound._data.shaping import Preprocessing
from genbound._models.evaluation import arguments
from genbound._models.kinds.module import Arguments, TorchModule
from genbound._models.model import UserModel, check_shape, parse_shape, select
from genbound._models.opening import open_model
from genbound._models.predictor import Predictor
from genbound._models.torch.devices import open_device
from genbound._network.found_layers import ExampleError
from genbound._network.layers import found_records, layer_records
from genbound._network.lipschitz import Lipschitz, lipschitz_bounds
from genbound._network.margins import margins
from genbound._network.ops import NoRuleError, Shape
from genbound._network.readers.read import ReadModel, checked_network, read_model
from genbound._results.result import Layer


def as_batch(argument: Arguments) -> Any:
    """What a module is called with, as one tensor, a tuple or a dictionary."""
    if len(argument.args) == 1 and isinstance(argument.args[0], Tensor):
        return argument.args[0]
    return argument.args or argument.kwargs


def gives_scores(predictor: Predictor) -> bool:
    """Whether the model's answers have margins, which bare labels have not."""
    return predictor.first_feed.first.ndim > 1 or predictor.threshold is not None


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
    check_shape(source.name, found.input_shape, input_shape)
    with torch.no_grad():
        try:
            network = checked_network(found, _probe(found, seed)).to(place)
        except NoRuleError as error:
            refusal = InputError(f"{source.name} has no Lipschitz bound: {error}.")
            return _without_graph(source, found.input_shape, str(error), refusal, place, tight)
        layers = layer_records(network, tight=tight, spectra=False)
    outside = [stage.note for stage in (*network.stages, network.ending) if stage]
    notes = (*source.assumptions, *outside)
    steps = Preprocessing() if source.backbone is None else None
    bounds = lipschitz_bounds(network, layers, steps, tight=tight)
    return _norms(source, found.input_shape, layers, bounds, notes)


def _probe(model: ReadModel, seed: int) -> torch.Tensor:
    """Random rows on which to check the graph: of both signs, unless only counts will do."""
    rows = 2 * torch.randn(4, *model.input_shape, generator=torch.Generator().manual_seed(seed))
    return rows if model.example.dtype.kind == "f" else rows.abs().round().long()


def _without_graph(
    source: UserModel,
    shape: Shape,
    reason: str,
    refusal: InputError,
    device: torch.device,
    tight: bool,
) -> Norms:
    """The norms of a module's single layers. Where it shows none, `refusal` stands."""
    if not isinstance(source, TorchModule):
        raise refusal
    try:
        layers, others = found_records(source, shape, device, tight=tight, spectra=False)
    except ExampleError:
        raise refusal from refusal.__cause__
    if not layers:
        raise refusal
    note = Note("no-lipschitz-bound", f"The network has no Lipschitz bound: {reason}.")
    notes = (*source.assumptions, note)
    return replace(_norms(source, shape, layers, Lipschitz(), notes), other_parameters=others)


def _norms(
    source: UserModel,
    shape: Shape,
    layers: tuple[Layer, ...],
    bounds: Lipschitz,
    notes: Sequence[Note],
) -> Norms:
    return Norms(
        genbound_version=__version__,
        model=printable(source.name),
        input_shape=shape,
        layers=layers,
        lipschitz_upper=bounds.upper,
        log10_lipschitz_upper=bounds.log10_upper,
        lipschitz_lower=bounds.lower,
        lipschitz_after_preprocessing=bounds.after_preprocessing,
        warnings=tuple(Note(note.code, printable(note.message)) for note in notes),
    )

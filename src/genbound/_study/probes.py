"""What measures are made of, for a model that has a graph and for a module that has none."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from genbound._analyze import operator_norms as graphless
from genbound._analyze.data import some_rows
from genbound._analyze.subject import Subject
from genbound._base.errors import InputError, argument, summary
from genbound._data.rows import join
from genbound._models.kinds.module import Arguments, TorchModule
from genbound._models.model import UserModel, select
from genbound._network.affine import Affine
from genbound._network.found_layers import NO_LAYERS, FoundLayers, find_layers
from genbound._network.margins import batch_rows, margins
from genbound._network.network import evaluate, rewrite
from genbound._network.ops import Activation
from genbound._study.quantities import (
    FlatnessSettings,
    Floats,
    Landscape,
    MeasuredModel,
    Parameters,
    UndefinedError,
)
from genbound.theory._profile import Profile


class GraphProbe(MeasuredModel):
    """`w` holds the layers' weights and biases, a shared layer's once."""

    def __init__(self, subject: Subject, options: FlatnessSettings) -> None:
        assert subject.network is not None
        self._subject, self._network = subject, subject.network.to(subject.device)
        self._parameters = Parameters(self._network)
        reference = [start and start.to(subject.device, None) for start in subject.reference]
        w = self._parameters.vector
        super().__init__(self._network.layers, reference, w, subject.examples.n, options)

    @property
    def profile(self) -> Profile:
        return self._subject.profile

    @property
    def spectral(self) -> Floats:
        return np.array([norms.spectral for norms in self.profile.norms])

    @property
    def margins(self) -> Floats:
        return self.profile.margins

    @cached_property
    def move(self) -> Tensor:
        return self._parameters.flatten(self.moves)

    @cached_property
    def path_norm(self) -> float:
        """The sum of the logits for an input of ones, with squared weights and no activations."""
        nodes = rewrite(
            self._parameters.network_at(self.w.square()).nodes,
            lambda _, new: new.inputs[0] if isinstance(new.op, Activation) else new,
        )
        return float(evaluate(nodes, self.w.new_ones(1, *nodes[0].shape)).sum())

    @cached_property
    def landscape(self) -> Landscape:
        inputs, labels, start = [], [], 0
        for batch in self._subject.examples.batches(256):
            keep, start = self.chosen[start : start + len(batch.y)], start + len(batch.y)
            inputs.append(torch.from_numpy(batch.x[keep]))
            labels.append(torch.from_numpy(batch.y[keep]))
        x, y = torch.cat(inputs).to(self.w), torch.cat(labels).to(self.w.device)
        size = batch_rows(max(node.size for node in self._network.nodes), x.device)
        with torch.no_grad():
            entered = [self._network.enter(rows).float() for rows in x.split(size)]

        def margins_at(vector: Tensor) -> Iterator[Tensor]:
            network = self._parameters.network_at(vector)
            return map(margins, map(network.logits, entered), y.split(size))

        return Landscape(self.w, margins_at, len(y), self.options)

    def logits(self, w: Tensor, x: Tensor) -> Tensor:
        return self._parameters.network_at(w)(x)

    def data(self) -> tuple[Tensor, Tensor]:
        x, y = map(torch.from_numpy, self._subject.examples.arrays())
        return x.to(self.w), y.to(self.w.device)


class ModuleProbe(MeasuredModel):
    """`w` holds every parameter as it is stored. Use it while the model is `running`."""

    def __init__(self, subject: Subject, options: FlatnessSettings) -> None:
        assert subject.data.train and subject.trained_on and subject.trained_on.truth is not None
        self._predictor = subject.predictor
        self._no_graph = UndefinedError(f"it needs the whole graph ({subject.obstacle})")
        self._train, self._truth = subject.data.train, subject.trained_on.truth
        self._caller = _Caller(subject.predictor.model)
        found = find_layers(self._caller.module, subject.predictor.first_feed.example())
        if not found.sources:
            raise InputError(NO_LAYERS)
        layers, w = _weights(self._caller.module, found, subject.device)
        reference: list[Affine | None] = [None] * len(layers)
        self._start = w
        if (init := subject.init) is not None:
            _check_alike(init, self._caller.module)
            with init.running():
                reference[:], self._start = _weights(init.source, found, subject.device)
        super().__init__(layers, reference, w, subject.data.train.n, options)

    @property
    def profile(self) -> NoReturn:
        raise self._no_graph

    @property
    def path_norm(self) -> NoReturn:
        raise self._no_graph

    @cached_property
    def spectral(self) -> Floats:
        return np.array([layer.norm().upper for layer in self.layers])

    @cached_property
    def margins(self) -> Floats:
        self._need_scores()
        return graphless.own_margins(self._predictor, self._train, self._truth)

    @cached_property
    def move(self) -> Tensor:
        self.need_init()
        return self.w - self._start

    @cached_property
    def landscape(self) -> Landscape:
        self._need_scores()
        rows, truth = some_rows(self._train, self.chosen), self._truth[self.chosen]

        def margins_at(vector: Tensor) -> Iterator[Tensor]:
            call = partial(self._call_at, vector)
            return graphless.score_margins(self._predictor, rows, truth, call)

        return Landscape(self.w, margins_at, rows.n, self.options)

    def logits(self, w: Tensor, x: Any) -> Tensor:
        args, kwargs = ((), x) if isinstance(x, dict) else (x if isinstance(x, tuple) else (x,), {})
        with torch.enable_grad():
            output = self._call_at(w, Arguments(args, kwargs))
        scores: Tensor = select(output, self._predictor.first_feed.output)
        return scores

    def data(self) -> tuple[Any, Tensor]:
        feed = self._predictor.feed(self._train)
        rows = join([feed.arrange(chunk, start) for start, chunk, _ in feed.picked.chunks()])
        y = torch.tensor(self._truth, dtype=torch.int64, device=self.w.device)
        return graphless.as_batch(feed.argument(rows)), y

    def _need_scores(self) -> None:
        if not graphless.gives_scores(self._predictor):
            raise UndefinedError("the model gives labels, and no scores to take margins of")

    def _call_at(self, vector: Tensor, given: Arguments) -> Any:
        """The module's output if its parameters were `vector`. Its own are not written to."""
        own = _parameters(self._caller)
        pieces = vector.split([parameter.numel() for parameter in own.values()])
        values = {
            name: piece.view(parameter.shape).to(parameter, copy=True)
            for (name, parameter), piece in zip(own.items(), pieces, strict=True)
        }
        try:
            # cuDNN has no gradient for a recurrent layer in eval mode.
            with _cudnn_unless(vector.requires_grad):
                return torch.func.functional_call(self._caller, values, (given,))
        except RuntimeError as error:
            raise UndefinedError(f"the model fails on other weights: {summary(error)}") from error


class _Caller(nn.Module):
    """Calls a module as its predictor does."""

    def __init__(self, model: UserModel) -> None:
        super().__init__()
        self.module: nn.Module = model.source
        self._call = model.call

    def forward(self, given: Arguments) -> Any:
        return self._call(given)


@contextmanager
def _cudnn_unless(off: bool) -> Iterator[None]:
    before = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = before and not off
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


def _parameters(module: nn.Module) -> dict[str, Tensor]:
    return {name: x for name, x in module.named_parameters() if x.is_floating_point()}


def _weights(
    module: nn.Module, found: FoundLayers, device: torch.device
) -> tuple[list[Affine], Tensor]:
    """A module's layers, and all its parameters as one vector."""
    layers = [layer.detached().to(device, None) for layer in found.layers(module, torch.float64)]
    flat = [x.detach().flatten().to(device, torch.float64) for x in _parameters(module).values()]
    return layers, torch.cat(flat)


def _check_alike(init: UserModel, module: nn.Module) -> None:
    def shapes(of: nn.Module) -> list[tuple[str, torch.Size]]:
        return [(name, x.shape) for name, x in _parameters(of).items()]

    if not isinstance(init, TorchModule) or shapes(init.source) != shapes(module):
        raise InputError(
            f"{argument('init')} is not this model's initialisation: it must be a module, or its "
            "weights, with the same names and shapes of parameters."
        )

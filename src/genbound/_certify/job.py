"""A job: the shuffled rows, their roles, the starting network, and the counting of errors.

`certify` and `verify` build a job in the same way, from the recipe, the data and the stored files.

Errors are counted so that another machine's rounding cannot overturn the count. A margin within a
small allowance of zero counts as an error. A row's shortfall is how far its margin is below that
allowance, in allowances: from 0 up it is an error, and from 1 up it is one on any machine. The
allowance only raises a bound. It lets `verify` accept a stated count that is no lower than its own
count without the allowance.
"""

import copy
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from genbound._base.errors import InputError, argument, reraise
from genbound._base.notes import Note, vouched
from genbound._base.options import Options
from genbound._certify import modules
from genbound._certify.modules import Rescale, bare, in_batches
from genbound._certify.predicting import StoredGraph, users_predictor
from genbound._certify.recipe import (
    RULES,
    Arch,
    CertificateRecipe,
    File,
    IncompleteError,
    Indices,
    Neighbour,
    Part,
    ResolvedSettings,
    Rules,
    roles,
    shuffle,
)
from genbound._certify.rows import LabelledRows, TableEncoding
from genbound._data.digests import of_model
from genbound._data.examples import Preprocessing
from genbound._data.rows import Sample, read_pair
from genbound._models.evaluation import BATCHED, RANDOM, evaluate
from genbound._models.onnx_model import OnnxModel
from genbound._models.predictor import Predictor, open_predictor
from genbound._models.torch import zoo
from genbound._models.torch.features import WAVELETS, build_features
from genbound._network.lipschitz import certified_radii
from genbound._network.margins import class_logits, margins
from genbound._network.onnx_writer import to_onnx
from genbound._network.read import captured, read_model
from genbound._results.result import Fingerprint
from genbound._train.loop import Settings, fit, fit_photonet, photonet_epochs
from genbound._train.losses import RobustLoss, fit_orthogonal
from genbound._train.train import usual_settings
from genbound.theory._guarantee import Ledger, Spent

LEARNED_APART = Note(
    "learned-apart",
    "The model learned only from its own training rows. verify does not repeat that training.",
)

_CHECKPOINT_ROWS = 2000
_MOST_LOGITS = 2**24
_MANY_COLUMNS = 64
_FLAG_SPREAD = 0.4
_START_EPOCHS, _START_STEPS = 10, 300


@dataclass(frozen=True)
class Assessment:
    """A bound, worked out from a job's data and files alone."""

    value: float
    n: int
    empirical_error: float
    terms: dict[str, float]
    network: nn.Module | None = None
    """The certified network, without the job's `front`. `None` if the files hold the predictor."""


@dataclass(eq=False, kw_only=True)
class Job:
    """The rows, the recipe and the files. Each method is a subclass that adds `learn` and `assess`.

    A certificate holds if its method's `assess` and `replay` are right, and its assumptions true.
    """

    method: ClassVar[str]
    stochastic: ClassVar[bool] = False
    subject: ClassVar[str]
    """The predictor, in plain words. `{predictor}` stands for where it is found."""
    checked: ClassVar[tuple[str, ...]]
    """What `verify` recomputes."""
    unchecked: ClassVar[tuple[Note, ...]] = ()
    takes: ClassVar[tuple[str, ...]] = ()
    """The arguments, and the values of `arch`, that it takes and some other method does not."""

    recipe: CertificateRecipe
    delta: float
    """The chance of failure of all tries together."""
    rows: LabelledRows
    groups: Indices | None
    label: str | None
    device: torch.device
    files: dict[str, bytes]
    options: Options
    """For opening the user's model, or a pickle among the files."""
    rules: Rules = RULES
    settings: ResolvedSettings = field(default_factory=ResolvedSettings)
    encoding: TableEncoding | None = None
    untrained: Any = None
    """The user's own architecture, or their unfitted estimator."""
    fit: Callable[[Any, Indices, int], Any] | None = None
    """The user's training function, as a map from rows, their classes and a seed to a model."""
    model: Any = None
    """The user's own model, once it is trained."""
    near: Mapping[str, Tensor] | None = None
    folder: Path | None = None
    stated: Mapping[str, float] = field(default_factory=dict)
    """The terms of the certificate under verification."""

    # What a method defines, or may replace.

    def learn(self) -> None:
        """Learn, and add what was learned to `files`. A method extends this to its own learning."""
        if self.recipe.prior_fraction and self.recipe.arch not in Arch.NO_NETWORKS:
            self._learn_start()

    def assess(self, ledger: Ledger) -> Assessment:
        """Work out the bound from the rows and the files alone, and spend the ledger on it."""
        raise NotImplementedError

    def replay(self) -> tuple[Note, ...]:
        """For `verify`: repeat `learn` where the bound needs that, and list what it assumes."""
        return (LEARNED_APART,) if self.recipe.prior_fraction else ()

    def parts(self) -> tuple[Part, ...]:
        """The split as the certificate states it."""
        return self.split

    def warnings(self) -> tuple[Note, ...]:
        """What the user should know of how the method went."""
        return ()

    def neighbour(self) -> Neighbour | None:
        """How far the certified weights are from those of `near`."""
        return None

    def predictor_file(self, found: Assessment) -> dict[str, bytes]:
        """The certified predictor as ONNX, unless it is among the files already."""
        return {} if found.network is None else {File.MODEL: self.export(found.network)}

    def test_shortfalls(self, found: Assessment, rows: LabelledRows) -> Tensor:
        """The certified predictor's shortfalls on other rows."""
        if found.network is None:
            return self.stored_shortfalls(rows)
        return self.shortfalls(found.network, self.prepared(rows.x), torch.from_numpy(rows.y))

    def supplied_weights(self) -> tuple[Mapping[str, Tensor], Mapping[str, Tensor] | None]:
        """The starting weights that the user gave, and the trained ones if they gave those too."""
        return dict(bare(self.start()).named_parameters()), self.near

    def errors_at(self, weights: Mapping[str, Tensor], rows: LabelledRows) -> int:
        """The errors of the model with these weights."""
        network = self.start()
        bare(network).load_state_dict(weights, strict=False)
        x, y = self.prepared(rows.x), torch.from_numpy(rows.y)
        return int((self.shortfalls(network.to(self.device), x, y) >= 0).sum())

    def fingerprint(self) -> Fingerprint | None:
        """What identifies the user's model, if `verify` may be given it."""
        return of_model(self.model) if self.recipe.arch == Arch.FIT else None

    # The rows and their roles.

    @cached_property
    def order(self) -> Indices:
        """The positions of the rows in the data, shuffled."""
        rows, recipe = self.rows, self.recipe
        return shuffle(rows.hashes, rows.y, recipe.classes, recipe.seed, self.rules, self.groups)

    @cached_property
    def split(self) -> tuple[Part, ...]:
        """The roles of the shuffled rows. No row's values bear on the sizes of the parts."""
        uses = self.recipe.prior_fraction, self.standardises, self.encoding is not None
        return roles(self.order, self.groups, *uses, self.settings)

    @property
    def aside(self) -> Indices:
        """The positions in the data of the rows that learn or standardise."""
        return self.order[: self.split[-1].start]

    @property
    def certifying(self) -> Indices:
        """The positions in the data of the rows that the bound counts."""
        return self.order[self.split[-1].start :]

    @cached_property
    def x(self) -> Tensor:
        """The certifying rows as the network takes them."""
        return self.prepared(self.rows.x[self.certifying])

    @cached_property
    def y(self) -> Tensor:
        """The certifying rows' classes."""
        return torch.from_numpy(self.rows.y[self.certifying]).to(self.device)

    def ledger(self, delta: float | None = None) -> tuple[Ledger, tuple[Spent, ...]]:
        """This try's part of δ, which is by default the job's, and what the other tries take."""
        tries = Ledger(delta or self.delta)
        own = Ledger(tries.spend("this try", Fraction(1, self.recipe.tries)))
        if tries.left:
            tries.spend("the other tries")
        return own, tries.items[1:]

    def bound(self, delta: float) -> tuple[Assessment, tuple[Spent, ...]]:
        """The bound that the files give at `delta`, and each item of that δ."""
        ledger, other_tries = self.ledger(delta)
        return self.assess(ledger), (*ledger.items, *other_tries)

    def checkpoint(self, name: str) -> Path | None:
        """Where a long run keeps the progress of one of its steps."""
        if self.folder is None or len(self.rows.y) < _CHECKPOINT_ROWS:
            return None
        return self.folder / File.RESUME / f"{name}.checkpoint"

    # The network, and what is fixed in front of it.

    @property
    def starts_trained(self) -> bool:
        """Whether the starting weights have learned something already."""
        return bool(self.recipe.prior_fraction) or self.recipe.supplied == "prior"

    @property
    def is_orthogonal(self) -> bool:
        """Whether the network is one that keeps distances, which a standardiser would distort."""
        return self.recipe.arch.partition(":")[0] in zoo.ORTHOGONAL

    @cached_property
    def standardises(self) -> bool:
        """Whether genbound fits a standardiser, on rows that the bound does not count."""
        recipe = self.recipe
        needless = recipe.features in WAVELETS or recipe.supplied is not None
        wanted = not needless and (recipe.preprocessing is None or recipe.arch == Arch.KERNEL)
        wanted &= recipe.arch not in (Arch.TREES, *Arch.USERS_MODELS) and not self.is_orthogonal
        return self.settings.resolve("standardise", wanted, lambda _: True)

    @property
    def preprocessing(self) -> Preprocessing:
        """What the user declared."""
        return Preprocessing.parse(**self.recipe.preprocessing or {})

    @cached_property
    def declared(self) -> nn.Module:
        """The declared preprocessing, as a module."""
        return Rescale.declared(self.preprocessing, self.recipe.input_shape)

    @cached_property
    def front(self) -> nn.Sequential:
        """The standardiser and the fixed features. No certifying row has touched either."""
        recipe, front = self.recipe, nn.Sequential()
        if self.standardises:
            aside = self.declared(torch.from_numpy(self.rows.x[self.aside]))
            front.add_module("standardise", self._standardiser(aside))
        if recipe.features is not None:
            features = build_features(recipe.features, recipe.input_shape, recipe.seed)
            front.add_module("features", features)
        return front

    def _standardiser(self, x: Tensor) -> Rescale:
        if self.encoding is None:
            many = self.settings.resolve("columns_that_share_a_spread", _MANY_COLUMNS)
            return Rescale.fitted(x, many)
        # Each number has its own spread. Flags share one, or the rare ones would be blown up.
        own = Rescale.fitted(x, len(self.encoding.flags) + 1)
        spread = self.settings.resolve("flag_spread", _FLAG_SPREAD)
        return Rescale(own.mean, own.std.masked_fill(torch.tensor(self.encoding.flags), spread))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The shape of one example as the network takes it."""
        return tuple(self.front(torch.zeros(2, *self.recipe.input_shape)).shape[1:])

    def prepared(self, x: NDArray[np.float32]) -> Tensor:
        """Stored examples after the declared preprocessing and the front, on the device."""
        fixed = copy.deepcopy(nn.Sequential(self.declared, self.front)).to(self.device)
        return in_batches(fixed, torch.from_numpy(x), self.device, "Features")

    def _fresh(self) -> nn.Module:
        """The architecture in eval mode on the CPU, initialised from the seed or as supplied."""
        recipe, arch, network = self.recipe, self.recipe.arch, self.untrained
        if arch == Arch.GRAPH:
            file = OnnxModel(Path(arch), content=self.files[arch])
            network = modules.GraphModule(captured(read_model(file, [recipe.input_shape], {})))
            if recipe.supplied:
                return cast(nn.Module, network).eval()
        elif network is None and is_code(arch):
            raise IncompleteError(
                "The files and the data match their hashes, but the architecture is the user's "
                "own code, which verify never runs unasked. Read that code, then pass the module "
                f"or its factory, as in {argument('arch', 'file.py:factory')}."
            )
        elif network is None:
            if default := zoo.DEFAULT_WIDTHS.get(arch):
                arch += ":" + ",".join(map(str, self.settings.resolve("widths", default, bool)))
            classes = len(recipe.classes)
            return zoo.build(arch, self.shape, classes, bias=recipe.bias, seed=recipe.seed).eval()
        fresh = modules.fresh_copy(network, recipe.seed, self.shape)[0]
        if modules.find_layers(fresh, self.shape).gives_probabilities:
            return modules.Logits(fresh).eval()
        return fresh

    def start(self) -> nn.Module:
        """A new copy of the network that the method starts from, in eval mode on the CPU."""
        network = self._fresh()
        inner = bare(network)
        carried = set(inner.state_dict())
        if not self.recipe.prior_fraction and not self.recipe.supplied:
            carried &= set(zoo.kept_buffers(inner)) & set(self.recipe.buffers)
        if File.START in self.files:
            with reraise(f"{File.START} does not fit the architecture"):
                state = safetensors.torch.load(self.files[File.START])
                if not set(state) <= carried:
                    raise ValueError(f"it holds {min(set(state) - carried)}")
                inner.load_state_dict(state, strict=False)
        return network

    def _learn_start(self) -> None:
        """Train the starting network on the rows set aside, and store it as the new start."""
        recipe, network, rows = self.recipe, self.start(), self.rows.take(self.aside)
        x, y, checkpoint = self.prepared(rows.x), torch.from_numpy(rows.y), self.checkpoint("start")
        # The radius in the units of `x`, roughly. The proof does not use this.
        gain = x[:2000].var(0).sum() / torch.from_numpy(rows.x[:2000]).var(0).sum()
        radius = (recipe.radius or 0) * float(gain.sqrt().nan_to_num(1))
        resolve = self.settings.resolve
        if recipe.arch.partition(":")[0] == "photonet":
            epochs = resolve("start_epochs", recipe.epochs or photonet_epochs(x))
            fit_photonet(network, x, y, epochs=epochs, seed=recipe.seed, checkpoint=checkpoint)
        elif self.is_orthogonal:
            usual = usual_settings(recipe.arch, len(y))
            usual["epochs"] = resolve("start_epochs", recipe.epochs or usual["epochs"])
            settings = Settings(**usual, seed=recipe.seed, device=str(self.device))
            fit_orthogonal(network, x, y.to(x.device), radius, settings)
        else:
            size = min(256 if len(self.shape) == 1 else 128, max(32, len(y) // 16))
            epochs = self.epochs(len(y), size, _START_STEPS, _START_EPOCHS)
            settings = Settings(
                epochs=resolve("start_epochs", epochs),
                batch_size=resolve("start_batch_size", size),
                lr=resolve("start_lr", learning_rate(network) * (0.1 if recipe.supplied else 1)),
                weight_decay=0.05,
                schedule="one-cycle",
                seed=recipe.seed,
                device=str(self.device),
            )
            if recipe.radius is None:
                loss = partial(_smoothed_cross_entropy, network)
                fit(network, x, y, settings, loss=loss, checkpoint=checkpoint)
            else:
                robust = RobustLoss(network, self.shape, radius, warmup=settings.steps(len(y)))
                fit(network, x, y, settings, loss=robust)
        self.files[File.START] = modules.packed(bare(network).state_dict())

    def epochs(self, rows: int, batch_size: int, steps: int, least: int = 1) -> int:
        """The user's number of epochs, or as many as make about `steps` steps."""
        return self.recipe.epochs or max(least, math.ceil(steps / math.ceil(rows / batch_size)))

    def export(self, network: nn.Module) -> bytes:
        """`network` behind the front and the declared preprocessing, as ONNX."""
        recipe = self.recipe
        whole = nn.Sequential(OrderedDict(self.front.named_children(), network=network))
        return to_onnx(
            whole,
            recipe.input_shape,
            preprocessing=self.preprocessing,
            classes=recipe.classes,
            columns=recipe.columns,
            backbone=recipe.backbone,
        )

    # Counting errors.

    def shortfalls(self, network: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        """`shortfall` of a network on its rows, without holding all of its logits at once."""
        step = max(32, _MOST_LOGITS // len(self.recipe.classes))
        pieces = zip(x.split(step), y.to(self.device).split(step), strict=True)
        found = [shortfall(in_batches(network, x, self.device), y, self.rules) for x, y in pieces]
        return torch.cat(found)

    def predictor(self, rows: LabelledRows) -> tuple[Predictor, Sample]:
        """The user's trained model, or else the one in model.onnx, and the rows as its sample."""
        recipe = self.recipe
        sample = read_pair(rows.x, np.array(recipe.classes)[rows.y], "the rows that test it")
        if recipe.arch in Arch.USERS_MODELS:
            sample = replace(sample, layout=recipe.layout)
            return users_predictor(self.model, sample, recipe, self.options), sample
        graph = StoredGraph(File.MODEL, self.files[File.MODEL])
        named = graph.classes, graph.input_shape, graph.model.columns, graph.model.backbone
        if named != (recipe.classes, recipe.input_shape, recipe.columns, recipe.backbone):
            raise InputError(f"{File.MODEL} names other classes or inputs than the certificate.")
        return open_predictor(graph if recipe.radius is None else graph.model, [sample]), sample

    def stored_shortfalls(self, rows: LabelledRows) -> Tensor:
        """The shortfalls of that model, which is called as `holdout` would call it.

        With a radius, a shortfall is how far the row's proven radius falls short of that one.
        """
        order = rows.short_texts_first()
        predictor, sample = self.predictor(rows.take(order))
        answers = evaluate(predictor, sample, partial(_leads, self.rules))
        if answers.one_at_a_time and (RANDOM in answers.warnings or not vouched(BATCHED.code)):
            raise InputError(modules.UNSTEADY)
        assert answers.measured is not None
        if self.recipe.radius is None:
            found = np.where(answers.wrong, 1 + answers.measured, 1 - answers.measured)
        else:
            radii = certified_radii(predictor, sample, answers).values
            found = 1 + (1 - radii / self.recipe.radius) / self.rules.allowance
        return torch.from_numpy(found[order.argsort()])


def is_code(arch: str) -> bool:
    """Whether building `arch` means running the user's code."""
    if arch in (*Arch.NO_NETWORKS, Arch.GRAPH):
        return False
    return arch == Arch.MODULE or zoo.parse(arch).family == "factory"


def learning_rate(network: nn.Module, most: float = 0.03, gain: float = 0.06) -> float:
    """Adam's step, smaller where a unit sums many inputs."""
    fan_in = max((p[0].numel() for p in network.parameters() if p.ndim > 1), default=1)
    return min(most, gain / math.sqrt(fan_in))


def _smoothed_cross_entropy(network: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return nn.functional.cross_entropy(class_logits(network(x)), y, label_smoothing=0.1)


def shortfall(logits: Tensor, y: Tensor, rules: Rules) -> Tensor:
    """How far each margin is below the allowance, in allowances. From 0 up it is an error."""
    if len(logits) > (step := max(1, _MOST_LOGITS // logits[0].numel())):
        pieces = zip(logits.split(step), y.split(step), strict=True)
        return torch.cat([shortfall(*piece, rules) for piece in pieces])
    scores = class_logits(logits)
    allowance = rules.allowance * scores.abs().amax(1).clamp_min(rules.least_logit)
    return (1 - margins(scores, y) / allowance).nan_to_num(torch.inf)


def count(shortfalls: Tensor, name: str, stated: Mapping[str, float]) -> int:
    """The errors among `shortfalls`, or the `stated` term `name` if rounding explains the gap."""
    least, own, most = (int((shortfalls >= level).sum()) for level in (1, 0, -1))
    claim = stated.get(name, own)
    return int(claim) if least <= claim <= most else own


def mark_errors(shortfalls: Tensor, stated: Mapping[str, float]) -> NDArray[np.bool_]:
    """Which rows the term `errors` counts: those with the largest shortfalls."""
    wrong = np.zeros(len(shortfalls), bool)
    worst = shortfalls.cpu().argsort(descending=True, stable=True)
    wrong[worst[: count(shortfalls, "errors", stated)].numpy()] = True
    return wrong


def _leads(rules: Rules, scores: NDArray[np.float32]) -> NDArray[np.float64]:
    """How far each row's largest score is above the next, in allowances."""
    if scores.ndim == 1:  # A label is right or wrong beyond any allowance.
        return np.full(len(scores), np.inf)
    second, first = np.partition(scores.astype(np.float64), -2, axis=1)[:, -2:].T
    size = np.abs(np.where(np.isfinite(scores), scores, 0)).max(1)
    return np.asarray((first - second) / (rules.allowance * np.maximum(size, rules.least_logit)))

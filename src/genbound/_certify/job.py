"""A job: the shuffled rows, their roles, the starting network, and what a method gives back.

`certify` and `verify` build it the same way, from the recipe, the data and the stored files.
"""

import copy
import math
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from genbound._base.errors import argument, reraise
from genbound._base.notes import Note
from genbound._base.options import Options
from genbound._certify import names
from genbound._certify.counting import in_batches, predictor_shortfalls, shortfall
from genbound._certify.encoding import TableEncoding
from genbound._certify.folder import CertificateFolder
from genbound._certify.modules import (
    GraphModule,
    Logits,
    Rescale,
    bare,
    find_layers,
    fresh_copy,
    open_onnx,
    packed,
)
from genbound._certify.names import IncompleteError
from genbound._certify.predicting import as_sample, graph_predictor, users_predictor
from genbound._certify.recipe import CertificateRecipe, Part, Rules
from genbound._certify.split import RULES, ResolvedSettings, roles, shuffle
from genbound._data.rows import Sample, take
from genbound._data.shaping import Preprocessing
from genbound._models.predictor import Predictor
from genbound._models.torch import zoo
from genbound._models.torch.features import WAVELETS, build_features, is_image
from genbound._network.margins import class_logits
from genbound._network.onnx_writer import to_onnx
from genbound._network.readers.read import captured
from genbound._train.loop import (
    Settings,
    are_photographs,
    fit,
    fit_photonet,
    photonet_epochs,
)
from genbound._train.recipe import usual_settings
from genbound._train.robust import RobustLoss, fit_orthogonal
from genbound.theory._guarantee import Ledger, Spent

T = TypeVar("T")
Trainer = Callable[[Any, NDArray[np.int64], int], Any]
"""The user's training function, as a map from rows, their classes and a seed to a model."""

LEARNED_APART = Note(
    "learned-apart",
    "The model learned only from its own training rows. verify does not repeat that training.",
)

_CHECKPOINT_ROWS = 2000
_MOST_LOGITS = 2**24
_MANY_COLUMNS = 64
_FLAG_SPREAD = 0.4


@dataclass(frozen=True)
class LabelledTensors:
    """Examples, their output indices, and a hash of each one's values."""

    x: Any
    """A tensor of what model.onnx takes, or for the user's own model the rows as they are."""
    y: Tensor
    hashes: NDArray[np.uint64]

    def take(self, positions: Tensor) -> "LabelledTensors":
        """Some of the rows."""
        return LabelledTensors(
            take(self.x, positions.numpy()), self.y[positions], self.hashes[positions.numpy()]
        )

    def short_texts_first(self) -> Tensor:
        """An order in which batches of sentences need little padding. Other rows keep theirs."""
        if not (isinstance(self.x, list) and all(isinstance(row, str) for row in self.x)):
            return torch.arange(len(self.y))
        return torch.tensor([len(row) for row in self.x]).argsort(stable=True)


@dataclass(eq=False, kw_only=True)
class CertifyJob:
    """What every method is given."""

    method: str
    recipe: CertificateRecipe
    delta: float
    """For all tries together."""
    stored: LabelledTensors
    label: str | None = None
    device: torch.device
    files: dict[str, bytes]
    rules: Rules = RULES
    settings: ResolvedSettings = field(default_factory=ResolvedSettings)
    module: nn.Module | None = None
    """The user's own architecture."""
    estimator: Any = None
    """The user's own estimator, unfitted."""
    fit: Trainer | None = None
    model: Any = None
    """The user's own model, once it is trained."""
    options: Options = field(default_factory=Options)
    """For opening that model, or a pickle among the files."""
    groups: NDArray[np.int64] | None = None
    """Each row's group."""
    near: Mapping[str, Tensor] | None = None
    folder: CertificateFolder | None = None
    stated: Mapping[str, float] = field(default_factory=dict)
    """The terms of the certificate under verification."""
    computed: dict[str, Any] = field(default_factory=dict, init=False)
    """Slow results of the final files, which a bound at another δ can share."""

    @cached_property
    def split(self) -> tuple[Part, ...]:
        """The roles of the shuffled rows. Their sizes, in rows or groups, owe nothing to values."""
        uses = self.recipe.prior_fraction, self.standardises, self.encoding is not None
        return roles(self.order, self.groups, *uses, self.settings)

    @cached_property
    def encoding(self) -> TableEncoding | None:
        """How a raw table became the rows, if it was one."""
        content = self.files.get(names.ENCODING)
        return None if content is None else TableEncoding.read(content)

    @cached_property
    def order(self) -> NDArray[np.int64]:
        """The shuffle."""
        stored, recipe = self.stored, self.recipe
        y = stored.y.numpy()
        return shuffle(stored.hashes, y, recipe.classes, recipe.seed, self.rules, self.groups)

    @cached_property
    def standardises(self) -> bool:
        """Whether genbound fits a standardiser, on rows that the bound does not count."""
        recipe = self.recipe
        needless = recipe.features in WAVELETS or recipe.supplied is not None
        wanted = not needless and (recipe.preprocessing is None or recipe.arch == names.KERNEL)
        wanted &= recipe.arch not in (names.TREES, *names.USERS_MODELS) and not self.is_orthogonal
        return self.settings.resolve("standardise", wanted, lambda _: True)

    @property
    def has_network(self) -> bool:
        """Whether the predictor is a network that starts from some weights."""
        return self.recipe.arch not in names.NO_NETWORKS

    @property
    def is_orthogonal(self) -> bool:
        """Whether the network is one that keeps distances, which a standardiser would distort."""
        return self.recipe.arch.partition(":")[0] in zoo.ORTHOGONAL

    @property
    def starts_trained(self) -> bool:
        """Whether the starting weights have learned something already."""
        return bool(self.recipe.prior_fraction) or self.recipe.supplied == "prior"

    def positions(self, part: Part) -> Tensor:
        """Where the rows of a part stand in the data."""
        return torch.from_numpy(self.order[part.start : part.stop])

    def shortfall(self, logits: Tensor, y: Tensor) -> Tensor:
        """How far each margin is below the allowance, in allowances. From 0 up it is an error."""
        return shortfall(logits, y, self.rules)

    def shortfalls(self, network: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        """`shortfall` of a network on its rows, without holding all of its logits at once."""
        step = max(32, _MOST_LOGITS // len(self.recipe.classes))
        pieces = zip(x.split(step), y.to(self.device).split(step), strict=True)
        return torch.cat(
            [self.shortfall(in_batches(network, x, self.device), y) for x, y in pieces]
        )

    def predictor(self, rows: LabelledTensors) -> tuple[Predictor, Sample]:
        """The user's trained model, or else the one in the files, and the rows as a sample."""
        x = rows.x.numpy() if isinstance(rows.x, Tensor) else rows.x
        sample = as_sample(x, rows.y.numpy(), self.recipe)
        if self.recipe.arch in names.USERS_MODELS:
            return users_predictor(self.model, sample, self.recipe, self.options), sample
        return graph_predictor(self.files[names.MODEL], sample, self.recipe), sample

    def stored_shortfalls(self, rows: LabelledTensors) -> Tensor:
        """The shortfalls of that model."""
        order = rows.short_texts_first()
        called = self.predictor(rows.take(order))
        return predictor_shortfalls(*called, self.rules, self.recipe.radius)[order.argsort()]

    def ledger(self, delta: float | None = None) -> tuple[Ledger, tuple[Spent, ...]]:
        """This try's part of δ, which is by default the job's, and what the other tries take."""
        tries = Ledger(delta or self.delta)
        own = Ledger(tries.spend("this try", Fraction(1, self.recipe.tries)))
        if tries.left:
            tries.spend("the other tries")
        return own, tries.items[1:]

    def once(self, name: str, compute: Callable[[], T]) -> T:
        """A slow result that does not depend on δ."""
        if name not in self.computed:
            self.computed[name] = compute()
        return cast(T, self.computed[name])

    def inputs(self, part: Part) -> Tensor:
        """The rows of a part as the network takes them."""
        return self.prepared(self.stored.x[self.positions(part)])

    def prepared(self, x: Tensor) -> Tensor:
        """Stored examples after the declared preprocessing and the front, on the device."""
        fixed = copy.deepcopy(nn.Sequential(self.declared, self.front)).to(self.device)
        return in_batches(fixed, x, self.device, "Features")

    @cached_property
    def x(self) -> Tensor:
        """The certifying rows as the network takes them."""
        return self.inputs(self.split[-1])

    @cached_property
    def y(self) -> Tensor:
        """The certifying rows' classes."""
        return self.stored.y[self.positions(self.split[-1])].to(self.device)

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
            aside = self.stored.x[self.positions(self.split[0])]
            front.add_module("standardise", self._standardiser(self.declared(aside)))
        if recipe.features is not None:
            features = build_features(recipe.features, recipe.input_shape, recipe.seed)
            front.add_module("features", features)
        return front

    def _standardiser(self, x: Tensor) -> Rescale:
        if self.encoding is None:
            return Rescale.fitted(
                x, self.settings.resolve("columns_that_share_a_spread", _MANY_COLUMNS)
            )
        # Each number has its own spread. Flags share one, or the rare ones would be blown up.
        flags = self.encoding.flags
        own = Rescale.fitted(x, len(flags) + 1)
        spread = self.settings.resolve("flag_spread", _FLAG_SPREAD)
        return Rescale(own.mean, own.std.masked_fill(torch.tensor(flags), spread))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """Of one example as the network takes it."""
        return tuple(self.front(torch.zeros(2, *self.recipe.input_shape)).shape[1:])

    def fresh(self) -> nn.Module:
        """The architecture in eval mode on the CPU, initialised from the seed or as supplied."""
        recipe = self.recipe
        if recipe.arch == names.GRAPH:
            model = open_onnx(names.GRAPH, self.files[names.GRAPH], recipe.input_shape)
            network: nn.Module = GraphModule(captured(model))
            if recipe.supplied:
                return network.eval()
        elif self.module is not None:
            network = self.module
        elif is_code(recipe.arch):
            raise IncompleteError(
                "The files and the data match their hashes, but the architecture is the user's "
                "own code, which verify never runs unasked. Read that code, then pass the module "
                f"or its factory, as in {argument('arch', 'file.py:factory')}."
            )
        else:
            arch, classes = self._with_widths(recipe.arch), len(recipe.classes)
            network = zoo.build(arch, self.shape, classes, bias=recipe.bias, seed=recipe.seed)
            return network.eval()
        network = fresh_copy(network, recipe.seed, self.shape).module
        return (
            Logits(network).eval()
            if find_layers(network, self.shape).gives_probabilities
            else network
        )

    def _with_widths(self, arch: str) -> str:
        if not (default := zoo.DEFAULT_WIDTHS.get(arch)):
            return arch
        widths = self.settings.resolve("widths", default, bool)
        return f"{arch}:{','.join(map(str, widths))}"

    def start(self) -> nn.Module:
        """A new copy of the network that the method starts from, in eval mode on the CPU."""
        network = self.fresh()
        inner = bare(network)
        carried = set(inner.state_dict())
        if not self.recipe.prior_fraction and not self.recipe.supplied:
            carried &= set(zoo.kept_buffers(inner)) & set(self.recipe.buffers)
        if names.START in self.files:
            with reraise(f"{names.START} does not fit the architecture"):
                state = safetensors.torch.load(self.files[names.START])
                if not set(state) <= carried:
                    raise ValueError(f"it holds {min(set(state) - carried)}")
                inner.load_state_dict(state, strict=False)
        return network

    def keep_start(self, network: nn.Module) -> None:
        """Store all of `network`'s weights as the start."""
        self.files[names.START] = packed(bare(network).state_dict())

    def epochs(self, rows: int, batch_size: int, steps: int) -> int:
        """The user's number of epochs, or as many as make about `steps` steps."""
        return self.recipe.epochs or math.ceil(steps / math.ceil(rows / batch_size))

    def checkpoint(self, name: str) -> Path | None:
        """Where a long run keeps its progress."""
        if self.folder is None or len(self.stored.y) < _CHECKPOINT_ROWS:
            return None
        return self.folder.checkpoint(name)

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


def is_code(arch: str) -> bool:
    """Whether building `arch` means running the user's code."""
    if arch in (*names.NO_NETWORKS, names.GRAPH):
        return False
    return arch == names.MODULE or zoo.parse(arch).family == "factory"


_SCATTERING_SIZE = 3969
_MOST_VALUES = 10**9


@dataclass(frozen=True, kw_only=True)
class DataSummary:
    """All that a default may depend on."""

    n: int
    shape: tuple[int, ...]
    classes: int
    learns: bool
    """Whether some rows train a start."""
    wants_network: bool
    """Whether the user gave an argument that only a network has a use for."""
    pretrained: bool = False
    """Whether the examples are a backbone's features."""


def default_network(data: DataSummary) -> tuple[str, str]:
    """The architecture and features.

    Weights that are paid for in the bound must be few. Those of a learned start cost nothing.
    """
    if data.pretrained:
        return "linear", "none"
    n, shape, image = data.n, data.shape, is_image(data.shape)
    if data.learns and image:
        fits = n * shape[0] * _SCATTERING_SIZE <= _MOST_VALUES
        return "mlp:256", "scattering" if fits else "gabor"
    if data.learns:
        return "mlp:64" if n < 10_000 and math.prod(shape) < 64 else "mlp:256,256", "none"
    return "linear", image_features(shape) or "random"


def image_features(shape: tuple[int, ...]) -> str | None:
    """The fixed features for a model that is paid for in the bound, if the examples are images."""
    return None if not is_image(shape) else "colour" if shape[0] == 3 else "gabor"


@dataclass(frozen=True, kw_only=True)
class Assessment:
    """A bound, worked out from a job's data and files alone."""

    value: float
    n: int
    empirical_error: float
    terms: dict[str, float]
    network: nn.Module | None
    """What is certified, behind the job's front. `None` if it stands in the files already."""
    sampler: nn.Module | None = None
    """A stochastic `network` in the form that is exported."""
    moved: Mapping[str, Tensor] = field(default_factory=dict)
    """For a method that takes `near`: the weights that left the start, or their means."""
    split: tuple[Part, ...] = ()
    """Finer roles among the certifying rows."""
    warnings: tuple[Note, ...] = ()
    measure: Callable[[LabelledTensors], Tensor] | None = None
    """The shortfalls on other rows, where neither `network` nor the job's own model gives them."""


@dataclass(frozen=True, kw_only=True)
class Method:
    """A way to a certificate. It holds if `assess` and `replay` are right and `unchecked` true."""

    fit: Callable[[CertifyJob], None]
    """Learns, and adds what it learned to `job.files`."""
    assess: Callable[[CertifyJob, Ledger], Assessment]
    """Works out the bound, and spends the ledger on it."""
    replay: Callable[[CertifyJob], tuple[Note, ...]] | None = None
    """For `verify`: repeats `fit` where the bound needs that, and says what it took on trust."""
    stochastic: bool = False
    subject: str
    """The predictor, in plain words. `{predictor}` stands for where it is found."""
    checked: tuple[str, ...]
    unchecked: tuple[Note, ...] = ()

    options: Collection[str] = ()
    """The arguments of `certify` that it takes, of those that some method does not."""
    learners: Collection[str] = ()
    """What it can learn besides networks, by the name of the `arch`."""
    default_model: Callable[[DataSummary], tuple[str, str]] = default_network
    """The architecture and the features."""
    learning_share: Callable[[int, str], float] = lambda n, arch: 0.0
    """The share of `n` rows that it sets aside to learn, unless the user names one."""


_EPOCHS = 10
_FEWEST_STEPS = 300
_PHOTONET_ROWS = 2000


def learning_rate(network: nn.Module, most: float = 0.03, gain: float = 0.06) -> float:
    """Adam's step, smaller where a unit sums many inputs."""
    fan_in = max((p[0].numel() for p in network.parameters() if p.ndim > 1), default=1)
    return min(most, gain / math.sqrt(fan_in))


def suited_to_photographs(job: CertifyJob) -> CertifyJob:
    """The job with a model for photographs in place of the default, if its learning rows are such.

    The split does not depend on the model, so the rows that are read here never certify.
    """
    shape = job.recipe.input_shape
    if not job.recipe.prior_fraction or not is_image(shape) or job.recipe.radius:
        return job
    rows = job.positions(job.split[0])
    if not are_photographs(job.stored.x[rows[:_PHOTONET_ROWS]]):
        return job
    # pick-to-learn trains its network again at every step, which needs a small one.
    if len(rows) >= _PHOTONET_ROWS and job.method != "pick-to-learn":
        recipe = replace(job.recipe, arch="photonet", features=None)
    else:
        recipe = replace(job.recipe, features="colour") if shape[0] == 3 else job.recipe
    return replace(job, recipe=recipe, settings=ResolvedSettings())  # Those were the default's.


def learn_start(job: CertifyJob) -> None:
    """Train the starting network on the rows that learn, and store it as the new start."""
    part, network = job.split[0], job.start()
    x, y = job.inputs(part), job.stored.y[job.positions(part)]
    if job.recipe.arch.partition(":")[0] == "photonet":
        epochs = job.settings.resolve("start_epochs", job.recipe.epochs or photonet_epochs(x))
        seed, checkpoint = job.recipe.seed, job.checkpoint("start")
        fit_photonet(network, x, y, epochs=epochs, seed=seed, checkpoint=checkpoint)
    elif job.is_orthogonal:
        usual = usual_settings(job.recipe.arch, len(y))
        usual["epochs"] = job.settings.resolve("start_epochs", job.recipe.epochs or usual["epochs"])
        settings = Settings(**usual, seed=job.recipe.seed, device=str(job.device))
        fit_orthogonal(network, x, y.to(x.device), _training_radius(job, x), settings)
    else:
        _fit_by_adam(job, network, x, y)
    job.keep_start(network)


def _training_radius(job: CertifyJob, x: Tensor) -> float:
    """The radius in the units of the learning rows `x`, roughly. The proof does not use it."""
    stored = job.stored.x[job.positions(job.split[0])]
    gain = x[:_PHOTONET_ROWS].var(0).sum() / stored[:_PHOTONET_ROWS].var(0).sum()
    return (job.recipe.radius or 0) * float(gain.sqrt().nan_to_num(1))


def _fit_by_adam(job: CertifyJob, network: nn.Module, x: Tensor, y: Tensor) -> None:
    batch_size = min(256 if len(job.shape) == 1 else 128, max(32, len(y) // 16))
    settings = Settings(
        epochs=job.recipe.epochs or max(_EPOCHS, job.epochs(len(y), batch_size, _FEWEST_STEPS)),
        batch_size=batch_size,
        lr=learning_rate(network) * (0.1 if job.recipe.supplied else 1),
        weight_decay=0.05,
        schedule="one-cycle",
        seed=job.recipe.seed,
        device=str(job.device),
    )

    for name in ("epochs", "batch_size", "lr"):
        job.settings.resolve(f"start_{name}", getattr(settings, name))

    def loss(x: Tensor, y: Tensor) -> Tensor:
        return nn.functional.cross_entropy(class_logits(network(x)), y, label_smoothing=0.1)

    if job.recipe.radius is not None:
        radius, steps = _training_radius(job, x), settings.steps(len(y))
        fit(network, x, y, settings, loss=RobustLoss(network, job.shape, radius, warmup=steps))
        return
    fit(network, x, y, settings, loss=loss, checkpoint=job.checkpoint("start"))

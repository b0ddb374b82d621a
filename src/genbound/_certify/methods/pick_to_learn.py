"""`pick-to-learn`: learn from the worst rows until few others are wrong (Paccagnan et al. 2023).

Its learners are deterministic. Of the certifying rows, they read the picks alone.
"""

import copy
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from genbound._base.errors import InputError, argument, reraise
from genbound._base.files import write_file
from genbound._base.notes import Note
from genbound._base.progress import track
from genbound._base.version import __version__
from genbound._certify import names
from genbound._certify.counting import count, in_batches
from genbound._certify.fit import train, train_after_trial
from genbound._certify.job import (
    LEARNED_APART,
    Assessment,
    CertifyJob,
    DataSummary,
    Method,
    default_network,
    image_features,
    learning_rate,
)
from genbound._certify.methods.holdout import model_files
from genbound._certify.names import ForgedError
from genbound._models.torch.devices import evaluating
from genbound._network.margins import class_logits, margins
from genbound._train.loop import Settings, cross_entropy, fit
from genbound.theory import pick_to_learn_bound
from genbound.theory._guarantee import Ledger

_RIDGE = 0.3
_MOST_PICKS = 6000
_MOST_SCORES = 500_000_000
_MOST_VALUES = 400_000_000
_MOST_START_VALUES = 25_000_000


class Learner(Protocol):
    """Learns from rows of `job.x`, a few at a time."""

    most: int
    """The most rows that it is given."""
    least_step: int
    growth: int
    """A step picks one row for every `growth` picked so far, and at least `least_step`."""

    def learn(self, rows: Tensor) -> None:
        """Take in newly picked rows."""

    def scores(self) -> Tensor:
        """The present hypothesis's scores on all rows."""

    def network(self) -> nn.Module | None:
        """The present hypothesis, unless that is the job's own `model`."""


def learner_for(job: CertifyJob) -> Learner:
    """The learner of the job's architecture."""
    n, classes = len(job.y), len(job.recipe.classes)
    if n * classes > _MOST_SCORES:
        raise InputError(
            f"pick-to-learn holds a score for each of {n:,} rows and {classes:,} classes, and its "
            f"limit is {_MOST_SCORES:,} scores. Use holdout."
        )
    if job.recipe.arch == names.FIT:
        return FitLearner(job)
    return KernelLearner(job) if job.recipe.arch == names.KERNEL else NetworkLearner(job)


def _most_picks(job: CertifyJob, affordable: int = _MOST_PICKS) -> int:
    n = len(job.y)
    default = min(n // 2, _MOST_PICKS, affordable)
    return job.settings.resolve("most_picks", default, lambda most: 0 < most <= n // 2)


def _kernel(a: Tensor, b: Tensor, b_squares: Tensor, gamma: float) -> Tensor:
    distances = a.square().sum(1, keepdim=True) - 2 * (a @ b.T) + b_squares
    return torch.exp(-gamma * distances.clamp_min(0))


class KernelMachine(nn.Module):
    """A weighted sum of Gaussian bumps for each class."""

    centres: Tensor
    squares: Tensor
    weights: Tensor

    def __init__(self, centres: Tensor, weights: Tensor, gamma: float) -> None:
        super().__init__()
        self.register_buffer("centres", centres)
        self.register_buffer("squares", centres.square().sum(1))
        self.register_buffer("weights", weights)
        self.gamma = gamma

    def forward(self, x: Tensor) -> Tensor:
        return _kernel(x.flatten(1), self.centres, self.squares, self.gamma) @ self.weights


class KernelLearner:
    """Gaussian-kernel ridge regression on one-hot labels.

    It starts from the rows that were set aside to standardise, which the bound does not count.
    Scores are updated by extending a Cholesky factor, so a pick costs one pass over the rows.
    """

    least_step, growth = 1, 48

    def __init__(self, job: CertifyJob) -> None:
        self.x, self.y, self.n = job.x.flatten(1), job.y, len(job.y)
        self.most = _most_picks(job, max(256, _MOST_VALUES // self.n))
        aside = job.split[-1].start
        affordable = min(aside, _MOST_START_VALUES // self.n)
        if start := job.settings.resolve("starting_rows", affordable, lambda x: 0 <= x <= aside):
            first = job.stored.take(job.positions(job.split[0])[:start])
            self.x = torch.cat([self.x, job.prepared(first.x).flatten(1)])
            self.y = torch.cat([self.y, first.y.to(job.device)])
        width = 0.5 if job.recipe.features in ("gabor", "scattering") else 1.0
        self.gamma = job.settings.resolve("kernel_width", width) / self.x.shape[1]
        self.ridge = job.settings.resolve("ridge", _RIDGE)
        self.squares = torch.linalg.vector_norm(self.x, dim=1).square()
        self.fitted = self.x.new_zeros(len(self.y), len(job.recipe.classes))
        self.rows, self.folded = torch.arange(self.n, len(self.y), device=job.device), 0
        self.basis = self.x.new_empty(len(self.rows) + self.most, len(self.y))

    def learn(self, rows: Tensor) -> None:
        self.rows = torch.cat([self.rows, rows])

    def scores(self) -> Tensor:
        with evaluating():
            while len(new := self.rows[self.folded :][:256]):
                known = self.basis[: self.folded]
                left = _kernel(self.x[new], self.x, self.squares, self.gamma)
                left.addmm_(known[:, new].T, known, alpha=-1)
                inverse = torch.linalg.inv(
                    torch.linalg.cholesky(self._ridged(left[:, new]))
                ).float()
                added = self.basis[self.folded : self.folded + len(new)]
                torch.mm(inverse, left, out=added)
                self.fitted.addmm_(added.T, inverse @ (self._targets(new) - self.fitted[new]))
                self.folded += len(new)
        return self.fitted[: self.n]

    def network(self) -> nn.Module:
        centres = self.x[self.rows].double()
        gram = self._ridged(_kernel(centres, centres, centres.square().sum(1), self.gamma))
        weights = torch.cholesky_solve(
            self._targets(self.rows).double(), torch.linalg.cholesky(gram)
        )
        return KernelMachine(centres.float(), weights.float().contiguous(), self.gamma)

    def _targets(self, rows: Tensor) -> Tensor:
        return self.x.new_zeros(len(rows), self.fitted.shape[1]).scatter_(1, self.y[rows, None], 1)

    def _ridged(self, gram: Tensor) -> Tensor:
        return gram.double() + self.ridge * torch.eye(len(gram), device=gram.device)


class NetworkLearner:
    """A network that trains further after each step, on all the rows picked so far.

    It trains in float64, on the CPU and in eval mode, so that a replay takes the same path.
    """

    growth = 8

    def __init__(self, job: CertifyJob) -> None:
        self.job, self.module = job, job.start().double()
        self.least_step = len(job.recipe.classes)
        self.most, resolve = _most_picks(job), job.settings.resolve
        self.rate = resolve(
            "learner_rate_factor", 0.1 if job.starts_trained else 1.0
        ) * learning_rate(
            self.module, resolve("learner_most_rate", 0.03), resolve("learner_rate_gain", 0.06)
        )
        self.batch_size = resolve("learner_batch_size", 64)
        self.least_epochs = resolve("learner_least_epochs", 4)
        self.least_steps = resolve("learner_least_steps", 30)
        self.rows = job.y[:0]

    def learn(self, rows: Tensor) -> None:
        job, self.rows = self.job, torch.cat([self.rows, rows])
        epochs = job.epochs(len(self.rows), self.batch_size, self.least_steps)
        settings = Settings(
            epochs=job.recipe.epochs or max(self.least_epochs, epochs),
            batch_size=self.batch_size,
            lr=self.rate,
            seed=job.recipe.seed,
        )
        x, y = job.x[self.rows].cpu().double(), job.y[self.rows].cpu()

        def loss(x: Tensor, y: Tensor) -> Tensor:
            return cross_entropy(self.module.eval()(x), y)

        fit(self.module, x, y, settings, loss=loss, progress=False)

    def scores(self) -> Tensor:
        return class_logits(in_batches(self.network(), self.job.x, self.job.device))

    def network(self) -> nn.Module:
        return copy.deepcopy(self.module).to(self.job.device, torch.float32)


class FitLearner:
    """The user's function, which trains anew on the learning rows and all picks so far.

    Each step is a whole training, so the steps are few and large.
    """

    growth = 2

    def __init__(self, job: CertifyJob) -> None:
        self.job, self.most = job, _most_picks(job)
        self.least_step = max(len(job.recipe.classes), len(job.y) // 200)
        self.rows, self.certifying = job.positions(job.split[0]), job.positions(job.split[-1])

    def learn(self, rows: Tensor) -> None:
        self.rows = torch.cat([self.rows, self.certifying[rows.cpu()]])

    def scores(self) -> Tensor:
        """Stand-ins, whose margins are the model's own leads over the runner-up."""
        job = self.job
        self.network()
        shortfalls = job.stored_shortfalls(job.stored.take(self.certifying)).to(job.device)
        margin = (-shortfalls).clamp(-1e30, 1e30).float()
        scores = margin.new_zeros(len(margin), len(job.recipe.classes))
        return scores.scatter_(1, job.y[:, None], margin[:, None])

    def network(self) -> None:
        job, rows = self.job, self.rows.tolist()
        if job.fit is not None and job.computed.get("trained on") != rows:
            train(job, job.stored.take(self.rows))
            job.computed["trained on"] = rows


_STOP_RATIO = 1.3
_ROWS = 4096
_NOT_REPLAYED = Note(
    "picks-not-replayed",
    "The stored picks are those that the training function led to, and the model learned from no "
    "other certifying row. Given that function, verify checks this.",
)


@dataclass(frozen=True)
class _Plan:
    """The most picks of each step, and the step counts at which a run may stop."""

    sizes: list[int]
    stops: list[int]


def _plan(job: CertifyJob, learner: Learner) -> _Plan:
    resolve = job.settings.resolve
    least = resolve("least_picks_a_step", learner.least_step)
    growth, ratio = (
        resolve("picks_for_each_new_one", learner.growth),
        resolve("stop_ratio", _STOP_RATIO),
    )
    sizes: list[int] = []
    stops, total, last = [], 0, 0
    while total < learner.most:
        sizes.append(min(max(least, total // growth), learner.most - total))
        total += sizes[-1]
        if total >= max(4, last * ratio) or total == learner.most:
            stops.append(len(sizes))
            last = total
    return _Plan(sizes, stops)


class _Run:
    """A learner, and the rows that it has not been given yet."""

    def __init__(self, job: CertifyJob) -> None:
        self.job, self.learner = job, learner_for(job)
        self.plan = _plan(job, self.learner)
        self.rest = torch.ones_like(job.y, dtype=torch.bool)
        self.positions = job.positions(job.split[-1])
        self.hashes = job.stored.hashes[self.positions.numpy()]
        self.steps: list[list[int]] = []

    def take(self, rows: list[int]) -> None:
        self.steps.append(rows)
        if rows:
            self.rest[rows] = False
            self.learner.learn(torch.tensor(rows, device=self.job.device))

    def wrong(self, scores: Tensor) -> list[int]:
        """The errors among the rest, the lowest margin first. Content breaks ties, not position."""
        y = self.job.y
        rows = ((self.job.shortfall(scores, y) >= 0) & self.rest).nonzero()[:, 0]
        margin = torch.cat([margins(scores[part], y[part]) for part in rows.split(_ROWS)])
        found = rows.cpu().numpy()
        order = np.lexsort((y[rows].cpu().numpy(), self.hashes[found], margin.cpu().numpy()))
        return list(found[order].tolist())

    def recorded(self) -> Iterator[list[int]]:
        """The stored steps, as indices among the certifying rows."""
        content = self.job.files[names.PICKS]
        index = {position: i for i, position in enumerate(self.positions.tolist())}
        with reraise(f"{names.PICKS} is damaged, or names a row that does not certify"):
            steps = [[index[row] for row in step] for step in json.loads(content)]
        picks = [row for step in steps for row in step]
        too_large = any(
            len(step) > size for step, size in zip(steps, self.plan.sizes, strict=False)
        )
        if len(steps) not in self.plan.stops or too_large or len(set(picks)) < len(picks):
            raise ForgedError(f"{names.PICKS} does not follow the plan of steps and stops.")
        return track(steps, "Replaying")


def _fit(job: CertifyJob) -> None:
    own = job.recipe.arch == names.FIT  # Nothing shows that its code is the same after a kill.
    run, checkpoint = _Run(job), None if own else job.checkpoint("picks")
    if own:
        _train_first(job)
    identity = "" if checkpoint is None else _identity(job)
    best = (len(job.y) + 1, 0)  # The least of picks plus errors left at a stop, and that stop.
    if checkpoint is not None and checkpoint.is_file():
        with reraise(f"Cannot resume from {checkpoint}; remove it to start afresh"):
            saved = json.loads(checkpoint.read_bytes())
            if saved["identity"] == identity:
                best = tuple(saved["best"])
                for rows in saved["steps"]:
                    run.take(rows)
    wrong, left = run.wrong(run.learner.scores()), {}
    for size in track(run.plan.sizes[len(run.steps) :], "Picking"):
        picked = sum(map(len, run.steps))
        if picked >= best[0]:
            break
        run.take(wrong[:size])
        if wrong:
            wrong = run.wrong(run.learner.scores())
        if len(run.steps) in run.plan.stops:
            left[len(run.steps)] = wrong
            best = min(best, (picked + len(run.steps[-1]) + len(wrong), len(run.steps)))
            if checkpoint is not None:
                state = {"identity": identity, "best": best, "steps": run.steps}
                write_file(checkpoint, json.dumps(state))
    steps = [run.positions[rows].tolist() for rows in run.steps[: best[1]]]
    job.files[names.PICKS] = json.dumps(steps).encode()
    if own:
        _train_again(job, left[best[1]])
        job.files |= model_files(job)


def _train_first(job: CertifyJob) -> None:
    train_after_trial(job)
    job.computed["trained on"] = job.positions(job.split[0]).tolist()


def _train_again(job: CertifyJob, wrong: list[int]) -> None:
    """Go back to the best stop. A function that remembers later picks would flatter its model."""
    run = _Run(job)
    for rows in run.recorded():
        run.take(rows)
    if sorted(run.wrong(run.learner.scores())) != sorted(wrong):
        raise InputError(
            "pick-to-learn needs a training function that gives the same model for the same rows, "
            "and this one does not. Build the model inside the function and seed it, or use "
            f"{argument('method', 'holdout')}."
        )


def _identity(job: CertifyJob) -> str:
    digest = hashlib.sha256(f"{__version__} {job.recipe}".encode())
    if job.module is not None:  # The recipe only names the user's code, which may have changed.
        digest.update(job.export(job.start()))
    for part in (
        job.stored.hashes.tobytes(),
        job.stored.y.numpy().tobytes(),
        *job.files.values(),
    ):
        digest.update(part)
    return digest.hexdigest()


def _assess(job: CertifyJob, ledger: Ledger) -> Assessment:
    run, n = _Run(job), len(job.y)
    for rows in run.recorded():
        run.take(rows)
    network = run.learner.network()
    if network is None:
        shortfalls = job.stored_shortfalls(job.stored.take(run.positions)).to(job.device)
    else:
        shortfalls = job.shortfalls(network, job.x, job.y)
    left = count(shortfalls[run.rest], "errors_left", job.stated)
    picks, stops = n - int(run.rest.sum()), len(run.plan.stops)
    delta = ledger.spend(f"the pick-to-learn bound, shared by {stops} stops", parts=stops)
    return Assessment(
        value=pick_to_learn_bound(picks + left, n, delta),
        n=n,
        empirical_error=(picks + left) / n,
        terms={"picks": picks, "errors_left": left, "stops": stops},
        network=network,
    )


def _replay(job: CertifyJob) -> tuple[Note, ...]:
    """Pick again. Where rounding may have reordered rows, follow the record and say so."""
    run, followed = _Run(job), 0
    if job.recipe.arch == names.FIT and job.fit is None:
        return (_NOT_REPLAYED,)
    if job.recipe.arch == names.FIT:
        _train_first(job)
    for number, rows in enumerate(run.recorded()):
        scores, size = run.learner.scores(), run.plan.sizes[number]
        if rows != run.wrong(scores)[:size]:
            if not _within_rounding(run, scores, rows, size):
                raise ForgedError(
                    f"Step {number + 1} of {names.PICKS} did not pick the worst rows."
                )
            followed += 1
        run.take(rows)
    message = (
        f"In {followed} steps, rounding may decide which of two rows is picked first. There, "
        "verify followed the stored order."
    )
    notes = [Note("near-ties", message)] if followed else []
    return (
        (*notes, LEARNED_APART) if job.has_network and job.recipe.prior_fraction else tuple(notes)
    )


def _within_rounding(run: _Run, scores: Tensor, rows: list[int], size: int) -> bool:
    margin, sizes = margins(scores, run.job.y), scores.abs().reshape(len(scores), -1).amax(1)
    slack = run.job.rules.near_tie * sizes.clamp_min(sizes.median())
    low, high = margin - slack, margin + slack
    others = run.rest.clone()
    others[rows] = False
    # No pick is better than a later one, nor than any row passed over.
    passed_over = high[others].min().clamp(max=0)
    later = torch.cat([high[rows], passed_over[None]])[1:]
    none_missed = len(rows) == size or bool(passed_over >= 0)
    return none_missed and bool(slack.all() and (later >= low[rows].cummax(0).values).all())


def _default_model(data: DataSummary) -> tuple[str, str]:
    if data.learns:
        return default_network(data)
    return names.KERNEL, image_features(data.shape) or "none"


PICK_TO_LEARN = Method(
    fit=_fit,
    assess=_assess,
    replay=_replay,
    subject="{predictor}, which learned from no certifying row but those that it "
    "picked; its sample error counts every pick as wrong",
    checked=("the errors left among the rows that were not picked",),
    learners=(names.KERNEL, names.FIT),
    learning_share=lambda n, arch: 0.2 if arch == names.FIT else 0.0,
    default_model=_default_model,
)

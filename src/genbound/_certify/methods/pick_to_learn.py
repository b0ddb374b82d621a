"""`pick-to-learn`: learn from the worst rows until few others are wrong (Paccagnan et al. 2023).

Its learners are deterministic. Of the certifying rows, they read the picks alone.
"""

import copy
import json
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from genbound._base.errors import InputError, argument, reraise
from genbound._base.notes import Note
from genbound._base.progress import track
from genbound._base.version import __version__
from genbound._certify.fit import model_files, train, train_after_trial
from genbound._certify.job import LEARNED_APART, Assessment, Job, count, learning_rate, shortfall
from genbound._certify.modules import in_batches
from genbound._certify.recipe import Arch, File
from genbound._models.torch.module import evaluating
from genbound._network.margins import class_logits, margins
from genbound._train.loop import SavedProgress, Settings, cross_entropy, fit
from genbound.theory import pick_to_learn_bound
from genbound.theory._guarantee import Ledger

_RIDGE = 0.3
_MOST_PICKS = 6000
_MOST_SCORES = 500_000_000
_MOST_VALUES = 400_000_000
_MOST_START_VALUES = 25_000_000
_STOP_RATIO = 1.3
_ROWS = 4096
_NOT_REPLAYED = Note(
    "picks-not-replayed",
    "The stored picks are those that the training function led to, and the model learned from no "
    "other certifying row. Given that function, verify checks this.",
)


class PickToLearn(Job):
    """The sample compression bound, on the picks and the errors left."""

    method = "pick-to-learn"
    subject = (
        "{predictor}, which learned from no certifying row but those that it picked; its sample "
        "error counts every pick as wrong"
    )
    checked = ("the errors left among the rows that were not picked",)
    takes = (Arch.KERNEL, Arch.FIT)

    picks_learned: list[int] | None = None
    """The picks that the user's function was last trained on, if it has been called."""

    def learner(self) -> "Learner":
        """A learner of the job's architecture that has picked nothing yet."""
        n, classes = len(self.y), len(self.recipe.classes)
        if n * classes > _MOST_SCORES:
            raise InputError(
                f"pick-to-learn holds a score for each of {n:,} rows and {classes:,} classes, "
                f"and its limit is {_MOST_SCORES:,} scores. Use holdout."
            )
        if self.recipe.arch == Arch.FIT:
            return FitLearner(self)
        return KernelLearner(self) if self.recipe.arch == Arch.KERNEL else NetworkLearner(self)

    def learn(self) -> None:
        super().learn()
        learner, own = self.learner(), self.recipe.arch == Arch.FIT
        # Nothing would show that the user's function is the same after a kill.
        file = None if own else self.checkpoint("picking")
        inputs = [f"{__version__} {self.recipe}", self.rows.hashes, self.rows.y, self.files]
        if file and self.untrained is not None:  # The recipe only names the user's code.
            inputs.append(self.export(self.start()))
        saved = SavedProgress(file, inputs)
        earlier = saved.load()
        # The least of picks plus errors left at a stop, that stop, and those errors.
        best: tuple[int, int, list[int]] = earlier.get("best", (len(self.y) + 1, 0, []))
        for rows in earlier.get("steps", []):
            learner.take(rows)
        wrong = learner.wrong(learner.scores())
        for size in track(learner.sizes[len(learner.steps) :], "Picking"):
            if len(learner.picks) >= best[0]:
                break
            learner.take(wrong[:size])
            if wrong:
                wrong = learner.wrong(learner.scores())
            if len(learner.steps) in learner.stops:
                best = min(best, (len(learner.picks) + len(wrong), len(learner.steps), wrong))
                saved.save(best=best, steps=learner.steps)
        steps = [self.certifying[rows].tolist() for rows in learner.steps[: best[1]]]
        self.files[File.PICKS] = json.dumps(steps).encode()
        if own:
            # Go back to the best stop, where a function that remembers later picks does too well.
            learner = self._at_stored_picks()
            if sorted(learner.wrong(learner.scores())) != sorted(best[2]):
                raise InputError(
                    "pick-to-learn needs a training function that gives the same model for the "
                    "same rows, and this one does not. Build the model inside the function and "
                    f"seed it, or use {argument('method', 'holdout')}."
                )
            self.files |= model_files(self, self.order)  # Any row may be among the picks.

    def _stored_steps(self, learner: "Learner") -> Iterator[list[int]]:
        """The picks of each step, as indices among the certifying rows."""
        index = {position: i for i, position in enumerate(self.certifying.tolist())}
        with reraise(f"{File.PICKS} is damaged, or names a row that does not certify"):
            steps = [[index[row] for row in step] for step in json.loads(self.files[File.PICKS])]
        picks = [row for step in steps for row in step]
        too_large = any(len(x) > size for x, size in zip(steps, learner.sizes, strict=False))
        if len(steps) not in learner.stops or too_large or len(set(picks)) < len(picks):
            raise InputError(f"{File.PICKS} does not follow the plan of steps and stops.")
        return track(steps, "Replaying")

    def _at_stored_picks(self) -> "Learner":
        learner = self.learner()
        for rows in self._stored_steps(learner):
            learner.take(rows)
        return learner

    def assess(self, ledger: Ledger) -> Assessment:
        learner, n = self._at_stored_picks(), len(self.y)
        if (network := learner.network()) is None:
            shortfalls = self.stored_shortfalls(self.rows.take(self.certifying)).to(self.device)
        else:
            shortfalls = self.shortfalls(network, self.x, self.y)
        left = count(shortfalls[learner.rest], "errors_left", self.stated)
        picks, stops = len(learner.picks), len(learner.stops)
        delta = ledger.spend(f"the pick-to-learn bound, shared by {stops} stops", parts=stops)
        value = pick_to_learn_bound(picks + left, n, delta)
        terms: dict[str, float] = {"picks": picks, "errors_left": left, "stops": stops}
        return Assessment(value, n, (picks + left) / n, terms, network)

    def replay(self) -> tuple[Note, ...]:
        """Pick again. Where rounding may have reordered rows, follow the record and say so."""
        learner, followed = self.learner(), 0
        if self.recipe.arch == Arch.FIT and self.fit is None:
            return (_NOT_REPLAYED,)
        for number, rows in enumerate(self._stored_steps(learner), 1):
            scores, size = learner.scores(), learner.sizes[number - 1]
            if rows != learner.wrong(scores)[:size]:
                if not _within_rounding(learner, scores, rows, size):
                    raise InputError(f"Step {number} of {File.PICKS} did not pick the worst rows.")
                followed += 1
            learner.take(rows)
        message = (
            f"In {followed} steps, rounding may decide which of two rows is picked first. There, "
            "verify followed the stored order."
        )
        notes = [Note("near-ties", message)] if followed else []
        if self.recipe.prior_fraction and self.recipe.arch not in Arch.NO_NETWORKS:
            notes.append(LEARNED_APART)
        return tuple(notes)


class Learner:
    """Learns from certifying rows, a few at a time, by a plan that is fixed in advance."""

    growth: int
    """A step picks one row for every `growth` picked so far."""

    def __init__(self, job: PickToLearn, least_step: int, affordable: int = _MOST_PICKS) -> None:
        half, resolve = len(job.y) // 2, job.settings.resolve
        most = resolve("most_picks", min(half, _MOST_PICKS, affordable), lambda x: 0 < x <= half)
        least = resolve("least_picks_a_step", least_step)
        growth = resolve("picks_for_each_new_one", self.growth)
        ratio = resolve("stop_ratio", _STOP_RATIO)
        self.sizes: list[int] = []
        """The most picks of each step."""
        self.stops: list[int] = []
        """The numbers of steps after which a run may stop."""
        total = last = 0
        while total < most:
            self.sizes.append(min(max(least, total // growth), most - total))
            total += self.sizes[-1]
            if total >= max(4, last * ratio) or total == most:
                self.stops.append(len(self.sizes))
                last = total
        self.job, self.rest = job, torch.ones_like(job.y, dtype=torch.bool)
        self.steps: list[list[int]] = []
        self.picks: list[int] = []

    def take(self, rows: list[int]) -> None:
        """Take one step, with these newly picked rows."""
        self.steps.append(rows)
        self.picks += rows
        self.rest[rows] = False

    def scores(self) -> Tensor:
        """The present hypothesis's scores on all certifying rows."""
        raise NotImplementedError

    def network(self) -> nn.Module | None:
        """The present hypothesis, unless that is the job's own `model`."""
        raise NotImplementedError

    def wrong(self, scores: Tensor) -> list[int]:
        """The errors among the rest, the lowest margin first. Content breaks ties, not position."""
        job = self.job
        rows = ((shortfall(scores, job.y, job.rules) >= 0) & self.rest).nonzero()[:, 0]
        margin = torch.cat([margins(scores[part], job.y[part]) for part in rows.split(_ROWS)])
        found = rows.cpu().numpy()
        at = job.certifying[found]
        order = np.lexsort((job.rows.y[at], job.rows.hashes[at], margin.cpu().numpy()))
        return list(found[order].tolist())


def _within_rounding(run: Learner, scores: Tensor, rows: list[int], size: int) -> bool:
    """Whether another machine's rounding could have made `rows` the picks of this step."""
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


class KernelLearner(Learner):
    """Gaussian-kernel ridge regression on one-hot labels.

    It starts from the rows that were set aside to standardise, which the bound does not count.
    Scores are updated by extending a Cholesky factor, so a pick costs one pass over the rows.
    """

    growth = 48

    def __init__(self, job: PickToLearn) -> None:
        self.x, self.y, self.n = job.x.flatten(1), job.y, len(job.y)
        super().__init__(job, 1, max(256, _MOST_VALUES // self.n))
        aside = len(job.aside)
        affordable = min(aside, _MOST_START_VALUES // self.n)
        if start := job.settings.resolve("starting_rows", affordable, lambda x: 0 <= x <= aside):
            first = job.rows.take(job.aside[:start])
            self.x = torch.cat([self.x, job.prepared(first.x).flatten(1)])
            self.y = torch.cat([self.y, torch.from_numpy(first.y).to(job.device)])
        width = 0.5 if job.recipe.features in ("gabor", "scattering") else 1.0
        self.gamma = job.settings.resolve("kernel_width", width) / self.x.shape[1]
        self.ridge = job.settings.resolve("ridge", _RIDGE)
        self.squares = torch.linalg.vector_norm(self.x, dim=1).square()
        self.fitted = self.x.new_zeros(len(self.y), len(job.recipe.classes))
        self.rows, self.folded = torch.arange(self.n, len(self.y), device=job.device), 0
        self.basis = self.x.new_empty(start + sum(self.sizes), len(self.y))

    def take(self, rows: list[int]) -> None:
        super().take(rows)
        self.rows = torch.cat([self.rows, self.rows.new_tensor(rows)])

    def scores(self) -> Tensor:
        with evaluating():
            while len(new := self.rows[self.folded :][:256]):
                known = self.basis[: self.folded]
                left = _kernel(self.x[new], self.x, self.squares, self.gamma)
                left.addmm_(known[:, new].T, known, alpha=-1)
                inverse = torch.linalg.inv(self._cholesky(left[:, new])).float()
                added = self.basis[self.folded : self.folded + len(new)]
                torch.mm(inverse, left, out=added)
                self.fitted.addmm_(added.T, inverse @ (self._targets(new) - self.fitted[new]))
                self.folded += len(new)
        return self.fitted[: self.n]

    def network(self) -> nn.Module:
        centres = self.x[self.rows].double()
        factor = self._cholesky(_kernel(centres, centres, centres.square().sum(1), self.gamma))
        weights = torch.cholesky_solve(self._targets(self.rows).double(), factor)
        return KernelMachine(centres.float(), weights.float().contiguous(), self.gamma)

    def _targets(self, rows: Tensor) -> Tensor:
        return self.x.new_zeros(len(rows), self.fitted.shape[1]).scatter_(1, self.y[rows, None], 1)

    def _cholesky(self, gram: Tensor) -> Tensor:
        ridge = self.ridge * torch.eye(len(gram), device=gram.device)
        factor: Tensor = torch.linalg.cholesky(gram.double() + ridge)
        return factor


class NetworkLearner(Learner):
    """A network that trains further after each step, on all the rows picked so far.

    It trains in float64, on the CPU and in eval mode, so that a replay takes the same path.
    """

    growth = 8

    def __init__(self, job: PickToLearn) -> None:
        super().__init__(job, len(job.recipe.classes))
        self.module, resolve = job.start().double(), job.settings.resolve
        factor = resolve("learner_rate_factor", 0.1 if job.starts_trained else 1.0)
        most, gain = resolve("learner_most_rate", 0.03), resolve("learner_rate_gain", 0.06)
        self.rate = factor * learning_rate(self.module, most, gain)
        self.batch_size = resolve("learner_batch_size", 64)
        self.least_epochs = resolve("learner_least_epochs", 4)
        self.least_steps = resolve("learner_least_steps", 30)

    def take(self, rows: list[int]) -> None:
        super().take(rows)
        if not rows:
            return
        job, size = self.job, self.batch_size
        x, y = job.x[self.picks].cpu().double(), job.y[self.picks].cpu()
        epochs = job.epochs(len(y), size, self.least_steps, self.least_epochs)
        settings = Settings(epochs=epochs, batch_size=size, lr=self.rate, seed=job.recipe.seed)

        def loss(x: Tensor, y: Tensor) -> Tensor:
            return cross_entropy(self.module.eval()(x), y)

        fit(self.module, x, y, settings, loss=loss)

    def scores(self) -> Tensor:
        return class_logits(in_batches(self.network(), self.job.x, self.job.device))

    def network(self) -> nn.Module:
        return copy.deepcopy(self.module).to(self.job.device, torch.float32)


class FitLearner(Learner):
    """The user's function, which trains anew on the learning rows and all picks so far.

    Each step is a whole training, so the steps are few and large.
    """

    growth = 2

    def __init__(self, job: PickToLearn) -> None:
        super().__init__(job, max(len(job.recipe.classes), len(job.y) // 200))

    def scores(self) -> Tensor:
        """Stand-ins, whose margins are the model's own leads over the runner-up."""
        job = self.job
        self.network()
        shortfalls = job.stored_shortfalls(job.rows.take(job.certifying)).to(job.device)
        margin = (-shortfalls).clamp(-1e30, 1e30).float()
        scores = margin.new_zeros(len(margin), len(job.recipe.classes))
        return scores.scatter_(1, job.y[:, None], margin[:, None])

    def network(self) -> None:
        job = self.job
        if job.fit is None:  # verify was given the trained model.
            return
        if job.picks_learned is None:
            train_after_trial(job)
        if self.picks != (job.picks_learned or []):
            train(job, np.concatenate([job.aside, job.certifying[self.picks]]))
        job.picks_learned = list(self.picks)

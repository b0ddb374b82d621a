"""Results written out by hand, so that the views are tested apart from the mathematics."""

from dataclasses import replace

import numpy as np

from genbound._analyze.result import Margins, Norms, Report
from genbound._base.notes import Note
from genbound._certify.certificate import Certificate, CertificateRecipe, Part
from genbound._results.result import Counts, Layer
from genbound._study.result import Estimate, Measures, Run, Score, Study
from genbound.theory._guarantee import Guarantee, Spent
from genbound.theory._profile import Bound, Curve

AWKWARD = (
    "<script>alert(1)</script>",
    "[red]x[/red] [/]",
    "$x_1$ $\\oops{$",
    "\\input{absent}",
    "%&_#~^|\"'`--",
    "\x1b[2J\x9b31m\r\n\u202e",
    "_crème ą ð",
    "猫 😀",
)
IID = Note("iid", "The examples are independent draws from one distribution.")


def layers(names=("fc1", "fc2", "fc3")):
    return tuple(
        Layer(name, "dense", 784, 75, 58875, 4.386643 + i, 4.386641 + i, (4.3 + i, 2.0, 1.2, 0.4))
        for i, name in enumerate(names)
    )


def margin_bound(log10, depth):
    return Bound(
        value=1.0,
        delta=0.05,
        vacuous=True,
        log10_uncapped=log10,
        log10_samples_needed=2 * log10 + 5.3,
        terms={"gamma": 9.44, "kl": None},
        assumptions=(Note("reference", "The reference weights are zero."),),
        log10_factors={"spectral norms": log10 + 0.4, "input norm": 1.2, "1/margin": -1.6},
        layer_shares=(1 / depth,) * depth,
        by_gamma=Curve((-1.0, 0.0, 1.0), (log10 + 2, log10 + 1, log10)),
        by_samples=Curve((3.0, 9.0, 15.0), (log10 + 0.9, log10 - 2.1, -0.5)),
    )


def verdict(bound, value):
    return Guarantee(metric="error", bound=bound, value=value, estimate=0.02, n=1000, delta=0.05)


def report(names=("fc1", "fc2", "fc3"), labels="0123456789", log10=3.0433, **changes):
    whole = Report(
        genbound_version="0.1.0",
        model="net.onnx",
        delta=0.05,
        classes=10,
        verdict=verdict("holdout", 0.024464),
        baseline_error=0.8865,
        train=Counts(60000, 539),
        holdout=Counts(10000, 219),
        per_class=tuple(
            replace(
                verdict(None, 0.0053 + 0.0041 * i), label=label, errors=3 * i, estimate=0.003 * i
            )
            for i, label in enumerate(labels)
        ),
        layers=layers(names),
        lipschitz_upper=58.481,
        log10_lipschitz_upper=1.76702,
        margins=Margins((-9.0, 6.0, 8.0, 9.4, 11.0, 13.0, 30.0), log10, log10 - 1),
        bounds={
            "holdout": Bound(0.024464, 0.05, False, -1.6114, 0.31),
            "vc": Bound(1.0, 0.05, True, 0.7839, 6.7),
            "pac-bayes-spectral": margin_bound(log10 + 1.3, len(names)),
            "pac-bayes-margin": margin_bound(log10 - 1.1, len(names)),
            "covering": margin_bound(log10, len(names)),
        },
        not_applicable={"frobenius": "it needs two classes; this model has 10"},
        assumptions=(IID,),
        warnings=(),
    )
    return replace(whole, **changes)


def awkward_report():
    return report(
        AWKWARD,
        AWKWARD,
        model=" ".join(AWKWARD),
        warnings=tuple(Note("odd", text) for text in AWKWARD),
        not_applicable={"frobenius": " ".join(AWKWARD)},
    )


def norms(names=("fc1", "fc2", "fc3"), **changes):
    whole = Norms(
        genbound_version="0.1.0",
        model="net.onnx",
        input_shape=(784,),
        layers=layers(names),
        lipschitz_upper=58.481,
        log10_lipschitz_upper=1.76702,
        warnings=(),
    )
    return replace(whole, **changes)


def certificate(**changes):
    whole = Certificate(
        genbound_version="0.1.0",
        method="pac-bayes",
        value=0.08341,
        delta=0.035,
        n=60000,
        predictor="stochastic",
        vacuous=False,
        statement="The certified predictor draws fresh weights for each prediction.",
        classes=10,
        baseline_error=0.8876,
        empirical_error=0.0412,
        test=Counts(10000, 398),
        terms={"kl": 893.2, "draws": 1800000.0},
        deltas=(Spent("PAC-Bayes", 0.025), Spent("Monte Carlo", 0.01)),
        split=(Part("bound", 0, 60000),),
        checked=("the errors", "the KL"),
        assumptions=(IID,),
        warnings=(),
        recipe=CertificateRecipe(
            arch="linear",
            features=None,
            bias=True,
            seed=0,
            tries=1,
            prior_fraction=0.0,
            passes=None,
            epochs=None,
            buffers=(),
            supplied=None,
            input_shape=(784,),
            classes=tuple("0123456789"),
            columns=None,
            label=None,
            layout=None,
            preprocessing={"scale": 0.5},
        ),
        data_sha256="ab" * 32,
        files_sha256={"posterior.safetensors": "cd" * 32},
    )
    return replace(whole, **changes)


def measures(**changes):
    whole = Measures(
        genbound_version="0.1.0",
        model="net.onnx",
        seed=0,
        train=Counts(100, 1),
        measures={"path_norm": 1.234e12, "distance": None},
        formulas={"path_norm": "‖f(1; w²)‖₁^½"},
        not_applicable={"distance": "it needs --init"},
        warnings=(),
    )
    return replace(whole, **changes)


def study(archs=("mlp:8", "mlp:32"), **changes):
    random = np.random.default_rng(0)
    runs = [
        Run(
            id=f"{arch}{noise}{seed}",
            settings={"arch": arch, "label_noise": noise, "seed": seed},
            status="done",
            n=100,
            train_error=0.0,
            test_error=(gap := 0.05 + noise + 0.05 * random.random()),
            gap=gap,
            measures={"path_norm": 10 ** (8 * gap + random.random())},
            bounds={"covering": 1.0},
            log10_uncapped={"covering": 3 + 4 * gap, "vc": None},
            normalized_margins=tuple(np.sort(random.normal(1 - noise, 0.2, 9)) * 1e-4),
        )
        for arch in archs
        for noise in (0.5, 0.0)
        for seed in range(3)
    ]
    failed = Run(id="x", settings={"arch": archs[0]}, status="failed", failure="it diverged")
    scores = [
        Score(
            measure=name,
            runs=len(runs),
            kendall_tau=Estimate(tau, tau - 0.2, tau + 0.1),
            granulated_tau=Estimate(tau / 2, None, None),
            tau_by_axis={},
            mutual_information=None,
            robust_sign_error=Estimate(0.5, None, None),
            mean_sign_error=None,
        )
        for name, tau in {"path_norm": 0.81, "log10_uncapped.covering": -0.2}.items()
    ]
    whole = Study(
        genbound_version="0.1.0",
        name="noise",
        delta=0.05,
        axes=("arch", "label_noise"),
        runs=(*runs, failed),
        scores=tuple(scores),
        warnings=(),
    )
    return replace(whole, **changes)

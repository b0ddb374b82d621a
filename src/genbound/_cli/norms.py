"""`genbound norms`."""

from genbound._cli import options
from genbound._cli.output import emit


def command(
    model: options.Model,
    input_shape: options.InputShape = None,
    arch: options.Arch = None,
    features: options.Features = None,
    no_bias: options.NoBias = False,
    trust: options.Trust = False,
    tight: options.Tight = False,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    json: options.Json = None,
) -> None:
    """Prove each layer's operator norm and the network's Lipschitz bound."""
    from genbound._analyze.operator_norms import operator_norms

    norms = operator_norms(
        model,
        input_shape,
        arch=arch,
        features=features,
        no_bias=no_bias,
        trust=trust,
        tight=tight,
        seed=seed,
        device=device,
    )
    emit(norms, json=json)

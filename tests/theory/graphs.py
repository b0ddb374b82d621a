"""Small graphs, written out by hand."""

from genbound.theory import Graph, LayerShape, Step


def dense(name, source, inputs, outputs, bias=True):
    shape = LayerShape(inputs, outputs, outputs, 1, 1, 1, bias, outputs * (inputs + bias))
    return Step(name, "affine", (source,), outputs, shape)


def relu(name, source, size, slope=0.0):
    lipschitz = max(1.0, abs(slope))
    return Step(
        name,
        "fixed",
        (source,),
        size,
        None,
        lipschitz,
        sign_tests=size,
        elementwise=True,
        slope=slope,
    )


def sigmoid(name, source, size):
    return Step(
        name,
        "fixed",
        (source,),
        size,
        None,
        0.25,
        size**0.5 / 2,
        sign_tests=None,
        homogeneous=False,
    )


def graph(size, *steps):
    return Graph((Step("input", "input", (), size), *steps))


RESIDUAL = graph(
    4,
    dense("stem", 0, 4, 4),
    relu("relu", 1, 4),
    dense("branch", 2, 4, 4),
    Step("add", "sum", (1, 3), 4),
    sigmoid("gate", 4, 4),
    Step("join", "concat", (5, 0), 8),
    dense("head", 6, 8, 3),
)

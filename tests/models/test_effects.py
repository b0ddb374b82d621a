"""Models whose graph would be false on rare inputs are refused before any row is tried."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from genbound._network.ops import NoRuleError
from genbound._network.torch_reader import trace
from tests.models.examples import Net


def run(code):
    """A module that runs `code` between two layers, where it may change `x`."""

    def forward(m, x):
        names = {"x": m.a(x), "m": m, "torch": torch, "F": F}
        exec(code, names)
        return m.b(names["x"])

    module = Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 2))
    module.register_buffer("count", torch.ones(4))
    return module.eval()


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("x[:, 0] = F.leaky_relu(x[:, 0], 50.0)", "write through a view"),
        ("x[:, 0] += 100 * (x[:, 1] > 9)", "write through a view"),
        ("x.view(-1).clamp_(max=9)", "write through a view"),
        ("x.chunk(2, 1)[1].clamp_(max=9)", "write through a view"),
        ("x.detach().clamp_(max=9)", "write through a view"),
        ("x.data.clamp_(max=9)", "write through a view|could not capture"),
        (
            "F.dropout(x, 0.5, False).clamp_(max=9)",
            "write through a view" if torch.__version__ < "2.14" else None,  # It keeps the write.
        ),
        ("v = x.flatten(); x.clamp_(max=9); x = v[None]", "write through a view"),
        ("torch.mul(x[:, :2].detach(), 3, out=x.detach()[:, 2:])", "write through a view"),
        ("with torch.no_grad(): x = m.a(x)", None),
        ("with torch.enable_grad(): x[:, 0].clamp_(max=9)", "write through a view"),
        ("with torch.no_grad(): x[:, 0].clamp_(max=9)", "write through a view"),
        ("c = torch.ones(4); c[0] = 1.0001; x = x * c", "write through a view"),
        ("x = x * m.count.add_(1e-9)", "changes its own weights"),
        ("x = x * (1 + 50 * (torch.rand(1) > 0.999))", "random numbers"),
        ("x = x.type_as(torch.zeros(1).long()).float()", "rounding to torch.int64"),
        ("x = x.to(torch.zeros(1).int()).float()", "rounding to torch.int32"),
        ("x = x.type(torch.bfloat16).float()", "rounding to torch.bfloat16"),
        ("x = x.type_as(torch.zeros(1).half()).float()", "rounding to torch.float16"),
        ("x = x[None].sum(0, dtype=torch.long).float()", "rounding to torch.int64"),
        ("x = x.sort(1).indices.float()", "rounding to torch.int64"),
        ("x = x.double().view(torch.float32)[:, :4]", "bits"),
        ("x = F.softplus(x, threshold=5)", "jumps"),
        ("x = torch.addmm(x, torch.ones(1, 2), torch.ones(2, 4))", "only the bias"),
        ("x.relu_(); x += m.a(x); x = x.flatten().mul_(2)[None]", None),
        ("x = x * torch.tensor([1.0, 2, 3, 4])", None),
    ],
)
def test_a_graph_is_faithful_or_refused(code, words):
    module = run(code).requires_grad_(False)
    if words:
        with pytest.raises(NoRuleError, match=words):
            trace(module, (4,))()
        assert module.count.eq(1).all()
    else:
        x = 100 * torch.randn(1, 4)
        assert torch.allclose(trace(module, (4,))()(x), module(x), atol=1e-3)

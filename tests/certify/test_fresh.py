"""Nothing that a module has learned survives into its certificate unsaid."""

import functools

import pytest
import torch
from torch import nn

import genbound
from genbound._certify.modules import fresh_copy
from tests.certify.conftest import blobs


class Net(nn.Module):
    def __init__(self, reach):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 2)
        self.embed = reach(self)

    def forward(self, x):
        return self.last(self.embed(x))


class Listed:
    def __init__(self, net):
        self.layers = [nn.Linear(4, 3)]

    def __call__(self, x):
        return self.layers[0](x)


def decorated(net):
    return functools.wraps(net.first.forward)(lambda x: net.norm(net.first.forward(x)))


def detached(net):
    weight = net.first.weight.detach().numpy().T.copy()
    return lambda x: x @ torch.from_numpy(weight)


def hooked(net):
    net.last.register_forward_pre_hook(lambda layer, x: net.norm(x[0]) if layer.training else x)
    return net.first


@pytest.mark.parametrize(
    "reach", [lambda net: lambda x: net.first(x), decorated, Listed, detached, hooked]
)
def test_a_weight_that_copying_does_not_reach_is_refused_and_left_alone(reach):
    model = Net(reach)
    with pytest.raises(genbound.InputError, match="still reads"):
        genbound.certify(model, blobs(100), epochs=1)
    assert not model.norm.running_mean.any() and model.first.weight.grad is None


def test_methods_partials_and_plain_functions_follow_the_copy():
    for reach in (lambda net: net.first.forward, lambda net: functools.partial(net.first)):
        assert fresh_copy(Net(reach), 0, (4,))[1] == ()
    assert fresh_copy(Net(lambda net: lambda x: 2 * x[:, :3]), 0, (4,))[1] == ()


def test_other_arrays_and_weights_that_reset_to_old_values_become_assumptions():
    table = torch.rand(4, 3)
    model = Net(lambda net: lambda x: x @ table)
    assert fresh_copy(model, 0, (4,))[1] == ("a 4 × 3 array that forward reads",)

    class Restoring(nn.Linear):
        def reset_parameters(self):
            self.weight.data.copy_(table.T)
            self.bias.data.zero_()

    assert fresh_copy(Restoring(4, 3), 0, (4,))[1] == ("weight",)


def test_a_frozen_batch_norm_forgets_its_statistics_and_its_other_buffers_are_named():
    model = Net(lambda net: nn.Sequential(net.first, net.norm))
    untrained = fresh_copy(model, 0, (4,))[0]
    x = 5 + torch.rand(20, 4)
    model(x)
    model.norm.track_running_stats = False
    model.norm.register_buffer("gate", torch.rand(3))
    fresh, kept = fresh_copy(model, 0, (4,))
    assert fresh(x).equal(untrained(x)) and kept == ("norm.gate",)

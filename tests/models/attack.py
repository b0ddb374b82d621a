"""A gradient attack in ℓ₂, and genbound's certified radii to hold against it."""

import torch
from torch.nn import functional

from genbound._data.sample import open_sample
from genbound._models.evaluation import evaluate
from genbound._models.predictor import open_predictor
from genbound._network.lipschitz import certified_radii


def radii_of(model, data, **options):
    sample = open_sample(data, options, name="the data")
    predictor = open_predictor(model, [sample], options)
    return certified_radii(predictor, sample, evaluate(predictor, sample)).values


def attack(logits, x, y, radii, steps=30):
    """For each row and each class, the input within its radius that most favours that class.

    It is projected gradient ascent on the class's logit less the label's, in shrinking steps.
    Returns the inputs and their rows' labels.
    """
    classes = logits(x[:1]).shape[1]
    targets = torch.arange(classes).repeat(len(x))[:, None]
    x, y, radii = (part.repeat_interleave(classes, 0) for part in (x, y, torch.as_tensor(radii)))
    radii = radii.to(x)[:, None]
    change = torch.zeros(len(x), x[0].numel(), dtype=x.dtype)
    for step in range(steps):
        scores = logits(x + change.requires_grad_().view_as(x))
        lead = (scores.gather(1, targets) - scores.gather(1, y[:, None])).sum()
        direction = functional.normalize(torch.autograd.grad(lead, change)[0], eps=1e-30)
        change = change.detach() + radii * (1 - step / steps) * direction
        change = change * (radii / change.norm(dim=1, keepdim=True)).nan_to_num(0).clamp_max(1)
    return x + change.view_as(x), y

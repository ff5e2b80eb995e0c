"""The one training loop that every network in the paper's experiments goes through."""

from itertools import pairwise

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from hcm_monitor.nn import HCMHead, HCMLoss, HCMOutput, MemberLinear, mixup

BLUE, ORANGE, GREY = "#1f66ac", "#d9731a", "#8a8f98"


class LinearLengthHead(MemberLinear):
    """The authors' head: R̂ comes straight from the layer, so it can be negative."""

    def __init__(self, in_features, dims, members):
        super().__init__(members, in_features, 1 + dims)

    def forward(self, features):
        raw = super().forward(features)
        return HCMOutput(raw[..., 0], raw[..., 1:])


def relu_layers(members, *sizes):
    """Independent networks, which train together for speed."""
    layers = []
    for inputs, outputs in pairwise(sizes):
        linear = MemberLinear(members, inputs, outputs)
        bound = inputs**-0.5
        torch.nn.init.uniform_(linear.weight, -bound, bound)  # as nn.Linear starts
        torch.nn.init.uniform_(linear.bias, -bound, bound)
        layers += [linear, torch.nn.ReLU()]
    return layers


def fit(network, criterion, x, y, *, steps, batch=128, rate=0.01, alpha=0.0, dim=0):
    """AdamW over one cycle. Examples lie along `dim`; `alpha` above 0 mixes them."""
    optimiser = torch.optim.AdamW(network.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=steps)
    for rows in torch.randint(x.shape[dim], (steps, batch)):
        inputs, target = mixup(x.index_select(dim, rows), y.index_select(dim, rows), alpha, dim)
        optimiser.zero_grad()
        criterion(network(inputs), target).backward()
        optimiser.step()
        schedule.step()
    return network.eval().requires_grad_(False)


def classifier(backbone, features, x, y, *, hcm, **settings):
    """The same backbone under an HCM head with the published loss, or under softmax."""
    head = (HCMHead if hcm else torch.nn.Linear)(features, y.shape[-1])
    return fit(torch.nn.Sequential(backbone, head), HCMLoss() if hcm else cross_entropy, x, y, **settings)


def paired(name, with_u, with_class_u, signs):
    """Two scores of the same networks, run by run. A sign is 1 where higher is better, and -1 where lower."""
    row = {"class_u less u": name}
    for column, sign in signs.items():
        change = (with_class_u[column] - with_u[column]).to_numpy()
        wins = np.sum(sign * change > 0)
        row[column] = f"{mean_and_sd(change, 3)}, better in {wins} of {len(change)}"
    return row


def mean_and_sd(values, digits=2):
    return f"{np.mean(values):.{digits}f} ± {np.std(values, ddof=1):.{digits}f}".replace("-", "−")

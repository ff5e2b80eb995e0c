"""The one training loop that every network in the paper's experiments goes through."""

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from hcm_monitor.nn import HCMHead, HCMLoss, mixup

BLUE, ORANGE, GREY = "#1f66ac", "#d9731a", "#8a8f98"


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


def mean_and_sd(values, digits=2):
    return f"{np.mean(values):.{digits}f} ± {np.std(values, ddof=1):.{digits}f}".replace("-", "−")

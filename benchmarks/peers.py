"""The alternatives to hcm-monitor, each set up as a competent user would.

`fit(x, y, lot, seed)` returns `predict(x) -> (prediction, u)`, with shapes (n, sites) and (n,).
Every peer stops early or picks its size on held-out lots, and gets nothing from the test rows.
"""

import copy
from functools import partial

import lightgbm
import numpy as np
import torch
from catboost import CatBoostRegressor
from sklearn.cross_decomposition import PLSRegression
from sklearn.decomposition import PCA
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.model_selection import GroupKFold, GroupShuffleSplit, cross_val_predict
from sklearn.preprocessing import QuantileTransformer, StandardScaler
from torch import nn
from torch.nn.functional import softplus

WIDTH = 128


def holdout(lot, seed, share=0.15):
    return next(GroupShuffleSplit(1, test_size=share, random_state=seed).split(lot, groups=lot))


def folds(lot, seed):
    return list(GroupKFold(5, shuffle=True, random_state=seed).split(lot, groups=lot))


def rms(values):
    return np.sqrt(np.mean(np.square(values), axis=1))


def _tensor(values):
    return torch.tensor(np.asarray(values), dtype=torch.float32)


def _standardiser(x):
    scaler = StandardScaler().fit(x)
    return lambda rows: _tensor(scaler.transform(rows).clip(-6, 6))


def _mean_error(out, target):
    """Stopping on the likelihood halts before the mean is learnt, so checkpoints go by its error."""
    return (out[:, : target.shape[1]] - target).square().mean()


def _network(x, y, outputs, loss, lot, seed, dropout=0.0, judge=_mean_error):
    """Two hidden layers, AdamW with a cosine schedule, and the best weights on held-out lots."""
    steps = int(np.clip(6 * len(x), 500, 4000))
    torch.manual_seed(seed)
    fit, check = (torch.tensor(rows) for rows in holdout(lot, seed))
    layers = [nn.Linear(x.shape[1], WIDTH), nn.SiLU(), nn.Dropout(dropout)]
    layers += [nn.Linear(WIDTH, WIDTH), nn.SiLU(), nn.Dropout(dropout), nn.Linear(WIDTH, outputs)]
    net = nn.Sequential(*layers)
    optimiser = torch.optim.AdamW(net.parameters(), 5e-3, weight_decay=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    best, kept = np.inf, None
    for step in range(steps):
        rows = fit[torch.randint(len(fit), (128,))]
        optimiser.zero_grad()
        loss(net(x[rows]), y[rows]).backward()
        optimiser.step()
        schedule.step()
        if step % 50 == 49 or (step < 100 and step % 5 == 0):
            with torch.no_grad():
                score = judge(net.eval()(x[check]), y[check]).item()
            net.train()
            if score < best:
                best, kept = score, copy.deepcopy(net.state_dict())
    net.load_state_dict(kept)
    return net.eval().requires_grad_(False)


def _standardised(fit):
    """Give a network peer standardised inputs and targets, with one scale for all sites."""

    def wrapped(x, y, lot, seed):
        encode, centre = _standardiser(x), y.mean(0)
        scale = (y - centre).std()
        inner = fit(encode(x), _tensor((y - centre) / scale), lot, seed)

        def predict(rows):
            mean, variance = inner(encode(rows))
            return centre + scale * mean.numpy(), scale * np.sqrt(variance.mean(1).numpy())

        return predict

    return wrapped


@_standardised
def deep_ensemble(x, y, lot, seed):
    def parts(out):
        mean, raw = out.chunk(2, -1)
        return mean, softplus(raw) + 1e-5

    def loss(out, target):
        mean, variance = parts(out)
        return (variance.log() + (target - mean) ** 2 / variance).mean()

    nets = [_network(x, y, 2 * y.shape[1], loss, lot, 5 * seed + i) for i in range(5)]

    def predict(rows):
        means, variances = (torch.stack(p) for p in zip(*(parts(net(rows)) for net in nets), strict=True))
        return means.mean(0), variances.mean(0) + means.var(0)

    return predict


@_standardised
def mc_dropout(x, y, lot, seed):
    net = _network(x, y, y.shape[1], nn.functional.mse_loss, lot, seed, dropout=0.1).train()

    def predict(rows):
        draws = torch.stack([net(rows) for _ in range(30)])
        return draws.mean(0), draws.var(0)

    return predict


@_standardised
def evidential(x, y, lot, seed):
    def parts(out):
        mean, nu, alpha, beta = out.chunk(4, -1)
        return mean, softplus(nu) + 1e-4, softplus(alpha) + 1.0001, softplus(beta) + 1e-6

    def loss(out, target):
        mean, nu, alpha, beta = parts(out)
        spread = (beta * (1 + nu) / (nu * alpha)).sqrt()
        fit = torch.distributions.StudentT(2 * alpha, mean, spread, validate_args=False).log_prob(target)
        return (0.01 * (target - mean).abs() * (2 * nu + alpha) - fit).mean()

    net = _network(x, y, 4 * y.shape[1], loss, lot, seed)

    def predict(rows):
        mean, nu, alpha, beta = parts(net(rows))
        return mean, beta * (1 + nu) / (nu * alpha)

    return predict


def published_hcm(x, y, lot, seed, origin):
    """The paper's loss with squares. The output starts at the mean target, so that it converges."""
    encode, copies = _standardiser(x), 2 if y.shape[1] == 1 else 1
    centre = y.mean(0) if origin == "mean" else 0.0
    scale = (y - y.mean(0)).std()
    target = (y - centre) / scale
    if origin == "quantile":
        options = {"n_quantiles": min(1000, len(x)), "random_state": seed}
        inputs = QuantileTransformer(output_distribution="normal", **options).fit(x)
        targets = QuantileTransformer(**options).fit(y)
        encode, target = lambda rows: _tensor(inputs.transform(rows)), targets.transform(y)
    target = _tensor(np.tile(target, copies))
    length = target.norm(dim=1).mean()
    start, gain = target.mean(0) / length, min(1.0, 1 / length)

    def parts(out):
        return (length + out[:, :1]).abs(), start + gain * out[:, 1:]

    def loss(out, wanted):
        (r_hat, d_hat), r = parts(out), wanted.norm(dim=1, keepdim=True)
        return ((r * d_hat - wanted).square().sum(1) + (r_hat - r)[:, 0] ** 2).mean()

    net = _network(encode(x), target, 1 + target.shape[1], loss, lot, seed, judge=loss)

    def predict(rows):
        r_hat, d_hat = (part.double().numpy() for part in parts(net(encode(rows))))
        mean = (r_hat * d_hat).reshape(len(rows), copies, -1).mean(1)
        u = r_hat[:, 0] * np.abs(np.linalg.norm(d_hat, axis=1) - 1)
        return targets.inverse_transform(mean) if origin == "quantile" else centre + scale * mean, u

    return predict


def _booster(seed, n, **options):
    defaults = {"learning_rate": 0.05, "colsample_bytree": 0.7, "subsample": 0.8, "subsample_freq": 1}
    defaults |= {"n_jobs": torch.get_num_threads()}
    leaf = int(np.clip(n // 20, 3, 10))
    return lightgbm.LGBMRegressor(random_state=seed, verbose=-1, min_child_samples=leaf, **defaults | options)


def stopped_booster(x, y, lot, seed, **options):
    """LightGBM with its number of trees chosen on held-out lots; not yet fitted."""
    fit, check = holdout(lot, seed)
    trial = _booster(seed, len(x), n_estimators=2000, **options)
    stop = [lightgbm.early_stopping(50, verbose=False)]
    trial.fit(x[fit], y[fit], eval_X=x[check], eval_y=y[check], callbacks=stop)
    return _booster(seed, len(x), n_estimators=max(trial.best_iteration_, 10), **options)


def lightgbm_error_model(x, error, lot, seed):
    return stopped_booster(x, error, lot, seed, num_leaves=8).fit(x, error)


def _few_targets(fit):
    """A model for each of 89 sites is slow and noisy, so past 20 sites fit 8 principal components."""

    def wrapped(x, y, lot, seed):
        if y.shape[1] <= 20:
            return fit(x, y, lot, seed)
        basis = PCA(8, random_state=seed).fit(y)
        inner = fit(x, basis.transform(y), lot, seed)

        def predict(rows):
            components, u = inner(rows)
            return basis.inverse_transform(components), u

        return predict

    return wrapped


@_few_targets
def lightgbm_pair(x, y, lot, seed):
    """One model per site, and a second model of the error that cross-fitting by lot leaves."""
    models = [stopped_booster(x, site, lot, seed) for site in y.T]
    pairs = list(zip(models, y.T, strict=True))
    unseen = np.column_stack([cross_val_predict(m, x, site, cv=folds(lot, seed)) for m, site in pairs])
    sites = [model.fit(x, site).booster_ for model, site in pairs]
    error = lightgbm_error_model(x, rms(unseen - y), lot, seed).booster_
    return lambda rows: (np.column_stack([s.predict(rows) for s in sites]), error.predict(rows).clip(1e-9))


@_few_targets
def catboost(x, y, lot, seed):
    """One RMSEWithUncertainty model per site, stopped early on held-out lots."""
    fit, check = holdout(lot, seed)
    options = {"loss_function": "RMSEWithUncertainty", "iterations": 2000, "early_stopping_rounds": 50}
    options |= {"learning_rate": 0.05, "random_seed": seed, "verbose": False, "allow_writing_files": False}
    options |= {"eval_metric": "RMSE", "thread_count": torch.get_num_threads()}
    models = [CatBoostRegressor(**options).fit(x[fit], s[fit], eval_set=(x[check], s[check])) for s in y.T]

    def predict(rows):
        out = np.stack([m.predict(rows, prediction_type="RMSEWithUncertainty") for m in models], axis=1)
        return out[..., 0], np.sqrt(out[..., 1].mean(1))

    return predict


def extra_trees(x, y, lot, seed):
    """u is the spread of the trees."""
    forest = ExtraTreesRegressor(300, random_state=seed, n_jobs=torch.get_num_threads()).fit(x, y.squeeze())

    def predict(rows):
        votes = np.stack([tree.predict(rows).reshape(len(rows), -1) for tree in forest.estimators_])
        return votes.mean(0), rms(votes.std(0))

    return predict


def pls(x, y, lot, seed):
    """Components by cross-validation; u is the standard error of prediction, from the leverage."""
    encode = _standardiser(x)
    z = encode(x).double().numpy()

    def error(components):
        return np.mean((cross_val_predict(PLSRegression(components), z, y, cv=folds(lot, seed)) - y) ** 2)

    most = min(15, np.linalg.matrix_rank(z, tol=1e-3))
    model = PLSRegression(min(range(1, most + 1), key=error)).fit(z, y)
    spread, noise = np.square(model.transform(z)).sum(0), np.std(model.predict(z) - y)

    def predict(rows):
        rows = encode(rows).double().numpy()
        return model.predict(rows), noise * np.sqrt(1 + (model.transform(rows) ** 2 / spread).sum(1))

    return predict


PEERS = {
    "HCM, origin zero": partial(published_hcm, origin="zero"),
    "HCM, origin mean": partial(published_hcm, origin="mean"),
    "HCM, quantiles": partial(published_hcm, origin="quantile"),
    "deep ensemble": deep_ensemble,
    "MC dropout": mc_dropout,
    "evidential": evidential,
    "LightGBM": lightgbm_pair,
    "CatBoost": catboost,
    "extra trees": extra_trees,
    "PLS": pls,
}

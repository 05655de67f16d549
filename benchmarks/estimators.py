"""The estimators at their defaults, against the peers that people would otherwise use."""

import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn import datasets, gaussian_process, metrics, model_selection
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, Matern, WhiteKernel
from statsmodels import datasets as classics
from statsmodels.tsa.holtwinters import ExponentialSmoothing

import pyrogp as gp
from benchmarks import peers
from benchmarks.large import gpboost_moments, log_loss, split, standardized
from benchmarks.timing import Job, Row, once


def scikit_learn(X: np.ndarray, y: np.ndarray, Xnew: np.ndarray) -> tuple[Any, Any]:
    kernel = ConstantKernel() * Matern(np.ones(X.shape[1]), nu=2.5) + WhiteKernel()
    model = gaussian_process.GaussianProcessRegressor(kernel).fit(X, y)
    mean, std = model.predict(Xnew, return_std=True)
    return mean, std**2


def botorch(X: np.ndarray, y: np.ndarray, Xnew: np.ndarray) -> tuple[Any, Any]:
    from botorch import fit_gpytorch_mll, models

    scaling = models.transforms.Normalize(X.shape[1])
    model = models.SingleTaskGP(torch.tensor(X), torch.tensor(y)[:, None], input_transform=scaling)
    fit_gpytorch_mll(peers.gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model))
    with torch.no_grad():
        posterior = model.posterior(torch.tensor(Xnew), observation_noise=True)
        return posterior.mean[:, 0], posterior.variance[:, 0]


def gpytorch_sparse(X: np.ndarray, y: np.ndarray, Xnew: np.ndarray) -> tuple[Any, Any]:
    inputs, targets = torch.tensor(X), torch.tensor(y)
    inducing = inputs[torch.randperm(len(X))[:512]]
    model = peers.gpytorch_regression(inputs, targets, "Matern52", inducing)
    evidence = peers.gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    is_warm_up = len(X) <= 1000
    for _ in range(1 if is_warm_up else 60):
        optimizer.zero_grad()
        (-evidence(model(inputs), targets)).backward()
        optimizer.step()
    with torch.no_grad():
        prediction = model.eval().likelihood(model(torch.tensor(Xnew)))
        return prediction.mean, prediction.variance


PEERS = {
    "scikit-learn": scikit_learn,
    "BoTorch": botorch,
    "GPBoost": gpboost_moments,
    "GPyTorch": gpytorch_sparse,
}


def regression_split(folder: Path, name: str, number: int) -> list[np.ndarray]:
    if name != "diabetes":
        return split(folder, name, number)
    X, y = datasets.load_diabetes(return_X_y=True, scaled=False)
    folds = model_selection.KFold(10, shuffle=True, random_state=0)
    train, test = list(folds.split(X))[number]
    return [X[train], y[train], X[test], y[test]]


def regressing(library: str, folder: Path, name: str, splits: int, rows: int | None) -> Job:
    """The mean log loss and coverage. pyrogp gets the raw columns, and the peers scaled ones."""
    problems = [regression_split(folder, name, number) for number in range(splits)]

    def score(X: np.ndarray, y: np.ndarray, Xnew: np.ndarray, ynew: np.ndarray) -> list[float]:
        if rows is not None:  # a warm-up, on about so many
            stride = len(X) // rows
            X, y = X[::stride], y[::stride]
        if library == "pyrogp":
            mean, std = gp.GPRegressor().fit(X, y).predict(Xnew, return_std=True)
        else:
            mean, variance = map(np.asarray, PEERS[library](*standardized(X, y, Xnew)))
            mean, std = y.mean() + y.std() * mean, y.std() * np.sqrt(variance)
        return [log_loss(ynew, mean, std**2), np.mean(np.abs(ynew - mean) < 1.96 * std)]

    return lambda: np.mean([score(*problem) for problem in problems], 0)


def regression_row(folder: Path, name: str, splits: int, rivals: tuple[str, ...], goal: int) -> Row:
    times, losses, coverages = {}, {}, {}
    for library in ("pyrogp", *rivals):
        make = partial(regressing, library, folder, name)
        seconds, scores = once(partial(make, splits, None), partial(make, 1, 100))
        times[library] = seconds / splits
        losses[library], coverages[library] = scores
    listed = ", ".join(f"{loss:.3f}" for loss in losses.values())
    return Row(f"{name}: log loss {listed}; {coverages['pyrogp']:.0%} covered", times, goal, "s")


def small_regression(folder: Path) -> Iterator[Row]:
    for name, splits in (("concrete", 5), ("diabetes", 10)):
        yield regression_row(folder, name, splits, ("scikit-learn", "BoTorch"), goal=3)


def large_regression(folder: Path) -> Iterator[Row]:
    for name in ("power", "soil", "naval", "kin40k"):
        yield regression_row(folder, name, 1, ("GPBoost", "GPyTorch"), goal=2)


def class_probabilities(library: str, X: np.ndarray, y: np.ndarray, Xnew: np.ndarray) -> np.ndarray:
    if library == "pyrogp":
        return gp.GPClassifier().fit(X, y).predict_proba(Xnew)
    inputs, _, new = standardized(X, y, Xnew)
    peer = gaussian_process.GaussianProcessClassifier(ConstantKernel() * RBF())
    with warnings.catch_warnings(action="ignore"):
        return peer.fit(inputs, y).predict_proba(new)


def cross_validated_loss(library: str, X: np.ndarray, y: np.ndarray) -> float:
    folds = model_selection.StratifiedKFold(5, shuffle=True, random_state=0)
    losses = [
        metrics.log_loss(y[test], class_probabilities(library, X[train], y[train], X[test]))
        for train, test in folds.split(X, y)
    ]
    return float(np.mean(losses))


def classification(folder: Path) -> Iterator[Row]:
    tables = {name: pd.read_csv(folder / f"{name}.csv").to_numpy() for name in ("pima", "banana")}
    problems = {name: (table[:, :-1], table[:, -1]) for name, table in tables.items()}
    problems["breast cancer"] = datasets.load_breast_cancer(return_X_y=True)
    problems["wine"] = datasets.load_wine(return_X_y=True)
    for name, (X, y) in problems.items():
        losses = {each: cross_validated_loss(each, X, y) for each in ("pyrogp", "scikit-learn")}
        yield Row(name, losses, 1, "log loss")


def dated_series(folder: Path) -> dict[str, tuple[pd.Series, int, int]]:
    """Each series, with the season that the peers are told and the horizon."""

    def dated(values: Any, start: str, step: str) -> pd.Series:
        return pd.Series(np.ravel(values), pd.date_range(start, periods=np.size(values), freq=step))

    electricity = pd.read_csv(folder / "vic_elec.csv.gz", parse_dates=["time"], index_col="time")
    return {
        "CO2": (dated(pd.read_csv(folder / "co2_monthly.csv")["co2"], "1959", "MS"), 12, 24),
        "vic_elec": (electricity["demand"].tz_convert("Australia/Melbourne"), 336, 336),
        "Nile": (dated(classics.nile.load().data["volume"], "1871", "YS"), 1, 10),
        "El Niño": (dated(classics.elnino.load().data.iloc[:, 1:], "1950", "MS"), 12, 12),
        "sunspots": (dated(classics.sunspots.load().data["SUNACTIVITY"], "1700", "YS"), 11, 11),
    }


def holt_winters(past: pd.Series, season: int, horizon: int) -> np.ndarray:
    seasonal = {"seasonal": "add", "seasonal_periods": season} if season > 1 else {}
    with warnings.catch_warnings(action="ignore"):
        model = ExponentialSmoothing(past.to_numpy(), trend="add", damped_trend=True, **seasonal)
        return model.fit().forecast(horizon)


def forecasting(folder: Path) -> Iterator[Row]:
    """Five origins spread over the second half of each series, with at most 8,000 past values."""
    for name, (series, season, horizon) in dated_series(folder).items():
        errors: dict[str, list[Any]] = {"pyrogp": [], "Holt–Winters": [], "seasonal naive": []}
        inside = []
        for origin in np.linspace(len(series) // 2, len(series) - horizon, 5).astype(int):
            past = series.iloc[max(0, origin - 8000) : origin]
            future = series.iloc[origin : origin + horizon].to_numpy()
            ours = gp.GPForecaster().fit(past).forecast(horizon)
            errors["pyrogp"].append(ours["mean"].to_numpy() - future)
            errors["Holt–Winters"].append(holt_winters(past, season, horizon) - future)
            errors["seasonal naive"].append(np.resize(past.iloc[-season:], horizon) - future)
            inside.append((ours["lower"] <= future) & (future <= ours["upper"]))
        rmse = {key: float(np.sqrt(np.mean(np.square(each)))) for key, each in errors.items()}
        yield Row(f"{name}: {np.mean(inside):.0%} covered", rmse, 0, "RMSE")

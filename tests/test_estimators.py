"""The estimators: scikit-learn's contract, and data as people hold them."""

import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import pyrogp as gp


@pytest.mark.filterwarnings("default")
@parametrize_with_checks([gp.GPRegressor(), gp.GPClassifier()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.fixture
def table():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "size": random.random(60).round(3),
            "count": random.integers(5, size=60),
            "flag": random.random(60) > 0.5,
            "town": random.choice(["Ås", "Bath", "$x^2$"], 60),
            "day": pd.Timestamp("2024-03-01") + pd.to_timedelta(random.integers(90, size=60), "D"),
        }
    )
    y = (
        np.sin(4 * frame["size"])
        + frame["flag"]
        + (frame["town"] == "Bath")
        + 0.1 * random.normal(size=60)
    )
    return frame, y.rename("price")


def as_polars(frame):
    return pl.DataFrame({name: column.tolist() for name, column in frame.items()})


SAME_DATA = {
    "units": lambda X: X.assign(size=1e9 + 1e6 * X["size"], count=1e-12 * X["count"]),
    "nullable": lambda X: X.convert_dtypes(),
    "objects": lambda X: X.assign(day=X["day"].dt.date).astype(object),
    "category": lambda X: X.astype({"town": "category"}),
    "zoned": lambda X: X.assign(day=X["day"].dt.tz_localize("Asia/Tokyo")),
    "Polars": as_polars,
    "Polars types": lambda X: (
        as_polars(X).cast({"town": pl.Categorical, "day": pl.Date, "count": pl.UInt8}).lazy()
    ),
    "array": lambda X: X.to_numpy(),
}


@pytest.mark.parametrize("change", SAME_DATA.values(), ids=SAME_DATA)
def test_the_form_of_the_inputs_does_not_matter(table, change):
    X, y = table
    expected = gp.GPRegressor().fit(X, y).predict(X, return_std=True)
    assert_allclose(
        gp.GPRegressor().fit(change(X), y).predict(change(X), return_std=True), expected, atol=1e-3
    )


def test_nor_does_that_of_the_rows_and_targets(table):
    X, y = table
    fitted = gp.GPRegressor().fit(X, y)
    mean, std = fitted.predict(X.iloc[:, ::-1].assign(more="ignored"), return_std=True)
    assert (
        np.std(mean - y) < 0.12 and fitted.lengthscales_["size"] < 2 < fitted.lengthscales_["count"]
    )
    gaps = pd.concat([y, y[:5] * np.nan], ignore_index=True).astype("Float64")
    for inputs, targets in [
        (X, y.to_frame()),
        (X, pl.Series(y.tolist())),
        (X, y.tolist()),
        (pd.concat([X, X]), pd.concat([y, y])),
        (pd.concat([X, X[:5]], ignore_index=True), gaps),
    ]:
        assert_allclose(
            gp.GPRegressor().fit(inputs, targets).predict(X, return_std=True),
            (mean, std),
            atol=1e-3,
        )
    assert_allclose(
        gp.GPRegressor().fit(X, 1e9 + 1e-3 * y).predict(X, return_std=True)[1],
        1e-3 * std,
        rtol=0.01,
    )
    wider = X.assign(same=7.0, word="x")
    assert_allclose(gp.GPRegressor().fit(wider, y).predict(wider), mean, atol=1e-3)
    assert_allclose(gp.GPRegressor().fit(X, 0 * y + 3.5).predict(X), 3.5)
    assert_allclose(gp.GPRegressor().fit(X[:1], y[:1]).predict(X[:1]), y[:1])


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (["1,200", "3.5", "n/a"], "'bad' holds numbers as text.*to_numeric"),
        (["$4", "$5.50", "12%"], "'bad' holds numbers as text"),
        (["03/04/2020", "05/04/2020", "01/02/2021"], "'bad' holds dates as text.*to_datetime"),
        (["3 Mar 2020", "Apr 2, 2021", "2020-01-01"], "'bad' holds dates as text"),
        ([1.0, None, 2.0], "'bad' is missing .* row 1"),
        (["a", None, "b"], "'bad' is missing"),
        ([1.0, np.inf, 2.0], "'bad' is inf"),
    ],
)
def test_what_could_be_misread_is_refused(table, column, message):
    X, y = table
    fitted = gp.GPRegressor().fit(X, y)
    before = fitted.predict(X)
    with pytest.raises(ValueError, match=message):
        fitted.fit(X.assign(bad=column * 20), y)
    assert_allclose(fitted.predict(X), before)


def test_refusals_in_prediction(table):
    X, y = table
    fitted = gp.GPRegressor().fit(X, y)
    for bad, message in [
        (X.assign(town="Rome"), "'town' has the value 'Rome'"),
        (X.drop(columns="size"), "lacks.*size"),
        (X.assign(day=1.0), "'day' held a time"),
    ]:
        with pytest.raises(ValueError, match=message):
            fitted.predict(bad)
    with pytest.raises(ValueError, match="different orders"):
        fitted.fit(X, y[::-1])


@pytest.mark.parametrize("labels", [("no", "yes"), (False, True), (-1.0, 1.0), ("a", "b", "c")])
def test_labels_of_any_type(table, labels):
    X, y = table
    truth = np.array(labels)[pd.qcut(y, len(labels), labels=False)]
    fitted = gp.GPClassifier().fit(X, pd.Series(truth).astype(object).mask(y.index < 3))
    assert list(fitted.classes_) == list(labels) and fitted.score(X, truth) > 0.8
    assert np.array_equal(fitted.predict_proba(X), fitted.predict_proba(X))


@pytest.mark.parametrize(
    ("rows", "width", "frequency", "noise", "chosen"),
    [
        (400, 1, 3, 0.2, "StateSpaceGP"),
        (3000, 2, 40, 0.05, "VecchiaGP"),
        (3000, 2, 2, 1.0, "SparseGPRegression"),
    ],
)
def test_the_choice_of_model_is_calibrated(rows, width, frequency, noise, chosen):
    X = torch.rand(rows + 1000, width)
    y = (frequency * X).sin().prod(1) + noise * torch.randn(len(X))
    state, fitted = torch.get_rng_state(), gp.GPRegressor(random_state=0).fit(X[:rows], y[:rows])
    low, high = fitted.predict_interval(X[rows:])
    assert (
        chosen in fitted.summary()
        and 0.92 < np.mean((low < y[rows:].numpy()) & (y[rows:].numpy() < high)) < 0.98
    )
    assert np.array_equal(fitted.sample_y(X[:5], 3), fitted.sample_y(X[:5], 3)) and torch.equal(
        state, torch.get_rng_state()
    )


def test_a_kernel_or_a_likelihood_of_ones_own():
    X, kernel = np.linspace(0, 9, 80)[:, None], gp.kernels.RBF(1)
    counts = np.random.default_rng(0).poisson(rate := np.exp(2 + np.sin(X[:, 0])))
    assert_allclose(
        gp.GPRegressor(likelihood=gp.likelihoods.Poisson()).fit(X, counts).predict(X),
        rate,
        rtol=0.4,
    )
    known = gp.GPRegressor(kernel, gp.likelihoods.Gaussian(400.0).fix()).fit(X, rate)
    assert_allclose(known.predict(X, return_std=True)[1], 20, rtol=0.05)
    assert (
        cross_val_score(
            make_pipeline(StandardScaler(), gp.GPRegressor(kernel)),
            X[::-1],
            rate[::-1],
            cv=40,
            scoring="neg_mean_absolute_error",
        ).mean()
        > -0.01
    )
    assert kernel.lengthscale == 1


def test_pictures_keep_names_as_text(table):
    X, y = table
    X, y = X.rename(columns={"size": r"$\nope$"}), y.rename("<b>$ per $</b>")
    one, two = gp.GPRegressor().fit(X[["day"]], y), gp.GPRegressor().fit(X.iloc[:, :2], y)
    labelled, binary = (
        gp.GPClassifier().fit(X.iloc[:, :2], X["town"].replace("Ås", r"$\bad$")),
        gp.GPClassifier().fit(X.iloc[:, :1], y > 1),
    )
    axes = [
        gp.plot.fit(one, samples=2),
        gp.plot.surface(two),
        gp.plot.surface(two, show="std"),
        gp.plot.surface(labelled),
        gp.plot.fit(binary, samples=2),
    ]
    axes += [gp.plot.calibration(each) for each in (two, labelled, binary)] + [
        gp.plot.losses(two),
        *gp.plot.components(one),
    ]
    for ax in axes:
        ax.figure.savefig(io.BytesIO(), dpi=20)
    assert axes[0].get_ylabel() == y.name and axes[1].get_xlabel() == r"$\nope$"
    assert_allclose(axes[0].lines[-1].get_ydata(), y)
    assert list(two._repr_mimebundle_()) == ["text/plain"] and r"$\nope$" in two.summary()
    plt.close("all")

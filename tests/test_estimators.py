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
from pyrogp.people.clock import read_times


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
    signal = np.sin(4 * frame["size"]) + frame["flag"] + (frame["town"] == "Bath")
    y = signal + 0.1 * random.normal(size=60)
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
    found = gp.GPRegressor().fit(change(X), y).predict(change(X), return_std=True)
    assert_allclose(found, expected, atol=1e-3)


def test_columns_are_matched_by_name(table):
    X, y = table
    fitted = gp.GPRegressor().fit(X, y)
    mean = fitted.predict(X.iloc[:, ::-1].assign(more="ignored"))
    assert_allclose(mean, fitted.predict(X))
    assert np.std(mean - y) < 0.12
    assert fitted.lengthscales_["size"] < 2 < fitted.lengthscales_["count"]


def with_missing_targets(X, y):
    targets = pd.concat([y, y[:5] * np.nan], ignore_index=True).astype("Float64")
    return pd.concat([X, X[:5]], ignore_index=True), targets


SAME_TARGETS = {
    "frame": lambda X, y: (X, y.to_frame()),
    "Polars": lambda X, y: (X, pl.Series(y.tolist())),
    "list": lambda X, y: (X, y.tolist()),
    "twice": lambda X, y: (pd.concat([X, X]), pd.concat([y, y])),
    "gaps": with_missing_targets,
}


@pytest.mark.parametrize("change", SAME_TARGETS.values(), ids=SAME_TARGETS)
def test_the_form_of_the_rows_and_targets_does_not_matter(table, change):
    X, y = table
    expected = gp.GPRegressor().fit(X, y).predict(X, return_std=True)
    found = gp.GPRegressor().fit(*change(X, y)).predict(X, return_std=True)
    assert_allclose(found, expected, atol=1e-3)


def test_the_units_of_the_targets_do_not_matter(table):
    X, y = table
    _, std = gp.GPRegressor().fit(X, y).predict(X, return_std=True)
    _, tiny = gp.GPRegressor().fit(X, 1e9 + 1e-3 * y).predict(X, return_std=True)
    assert_allclose(tiny, 1e-3 * std, rtol=0.01)


def test_constant_columns_constant_targets_and_one_row(table):
    X, y = table
    mean = gp.GPRegressor().fit(X, y).predict(X)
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
        (["1.5", "2.5", "#DIV/0!"], "such as '1.5', and also '#DIV/0!'"),
        (["1.5-", "2.5-", "3"], "'bad' holds numbers as text"),
        (["Q1 2020", "Q2 2020", "Q3 2020"], "'bad' holds dates as text"),
        (["31JAN2024", "2024-W05", "2024 Mar"], "'bad' holds dates as text"),
        ([20240101, 20240201, 20240301, 20240401, 20240501], "'bad' holds dates as numbers"),
        (["Bath", "BATH", "York"], "'bad' has both 'BATH' and 'Bath'"),
        (["Ås", "A\u030as", "York"], "'bad' has both"),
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
        fitted.fit(X.assign(bad=column * (len(X) // len(column))), y)
    assert_allclose(fitted.predict(X), before)


@pytest.mark.parametrize(
    "labels",
    [
        pd.Series(["Market 1", "Decile 2", "Junior 3"]),
        pd.Series(["Aa", "AA", "7"], dtype="category"),
    ],
)
def test_labels_that_only_look_suspect(labels):
    fitted = gp.GPRegressor().fit(labels.to_frame("label"), [1.0, 2.0, 4.0])
    assert fitted.columns_[0].categories == sorted(labels)


def test_targets_held_as_text_are_refused_by_name(table):
    X, y = table
    with pytest.raises(ValueError, match=r"'price'.* numbers as text.*to_numeric\.$"):
        gp.GPRegressor().fit(X, y.map("${:.2f}".format))


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ([20201001, 20201101, 20201201, 20210101, 20210201], 'dates as numbers.*"%Y%m%d"'),
        ([202001, 202004, 202007, 202010, 202101], 'dates as numbers.*"%Y%m"'),
        (["2024-03-01 10:00+02:00", "2024-03-01 11:00"], "with a zone.*and without"),
        (["2024-01-02", "2024-13-02"], "'2024-13-02', which is no date"),
        (["2024-01-02", "2024-01-03", "Total"], "and also 'Total'"),
    ],
)
def test_times_that_could_be_misread_are_refused(times, message):
    with pytest.raises(ValueError, match=f"Column 'when'.*{message}"):
        read_times(pd.Series(times, name="when"))


@pytest.mark.parametrize("dtype", [object, "category"])
def test_iso_dates_may_be_padded(dtype):
    times = read_times(pd.Series([" 2024-01-02", "2024-01-03 "], dtype=dtype))
    assert list(times) == list(pd.date_range("2024-01-02", periods=2))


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
    assert list(fitted.classes_) == list(labels)
    assert fitted.score(X, truth) > 0.8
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
    state = torch.get_rng_state()
    fitted = gp.GPRegressor(random_state=0).fit(X[:rows], y[:rows])
    assert chosen in fitted.summary()

    low, high = fitted.predict_interval(X[rows:])
    held_out = y[rows:].numpy()
    assert 0.92 < np.mean((low < held_out) & (held_out < high)) < 0.98
    assert np.array_equal(fitted.sample_y(X[:5], 3), fitted.sample_y(X[:5], 3))
    assert torch.equal(state, torch.get_rng_state())


def test_a_kernel_or_a_likelihood_of_ones_own():
    X = np.linspace(0, 9, 80)[:, None]
    rate = np.exp(2 + np.sin(X[:, 0]))
    counts = np.random.default_rng(0).poisson(rate)
    poisson = gp.GPRegressor(likelihood=gp.likelihoods.Poisson()).fit(X, counts)
    assert_allclose(poisson.predict(X), rate, rtol=0.4)

    kernel = gp.kernels.RBF(1)
    known = gp.GPRegressor(kernel, gp.likelihoods.Gaussian(400.0).fix()).fit(X, rate)
    assert_allclose(known.predict(X, return_std=True)[1], 20, rtol=0.05)

    pipeline = make_pipeline(StandardScaler(), gp.GPRegressor(kernel))
    scoring = "neg_mean_absolute_error"
    assert cross_val_score(pipeline, X[::-1], rate[::-1], cv=40, scoring=scoring).mean() > -0.01
    assert kernel.lengthscale == 1


def test_pictures_keep_names_as_text(table):
    X, y = table
    X = X.rename(columns={"size": r"$\nope$"})
    y = y.rename("<b>$ per $</b>")
    one = gp.GPRegressor().fit(X[["day"]], y)
    two = gp.GPRegressor().fit(X.iloc[:, :2], y)
    labelled = gp.GPClassifier().fit(X.iloc[:, :2], X["town"].replace("Ås", r"$\bad$"))
    binary = gp.GPClassifier().fit(X.iloc[:, :1], y > 1)
    curve = gp.plot.fit(one, samples=2)
    surface = gp.plot.surface(two)
    others = [
        gp.plot.surface(two, show="std"),
        gp.plot.surface(labelled),
        gp.plot.surface(labelled, data=False),
        gp.plot.fit(binary, samples=2),
        *(gp.plot.calibration(each) for each in (two, labelled, binary)),
        gp.plot.losses(two),
        *gp.plot.components(one),
    ]
    for ax in (curve, surface, *others):
        ax.figure.savefig(io.BytesIO(), dpi=20)
    assert curve.get_ylabel() == y.name
    assert surface.get_xlabel() == r"$\nope$"
    assert_allclose(curve.lines[-1].get_ydata(), y)
    assert list(two._repr_mimebundle_()) == ["text/plain"]
    assert r"$\nope$" in two.summary()
    plt.close("all")


def test_a_picture_of_one_output_or_of_another_posterior():
    X = torch.linspace(0, 5, 20)
    y = torch.stack([X.sin(), X.cos()])
    model = gp.models.GPRegression(X, y, gp.kernels.RBF(1))
    mean, *samples, dots = gp.plot.fit(model, at=X, output=1, samples=3).lines
    assert_allclose(mean.get_ydata(), model.predict(X).mean[1])
    assert_allclose(dots.get_ydata(), y[1])
    assert len(samples) == 3

    updated = model.posterior().update([2.0], [[9.0], [9.0]])
    mean, _ = gp.plot.fit(model, at=X, output=0, posterior=updated).lines
    assert_allclose(mean.get_ydata(), updated.predict(X).mean[0])
    for output, message in [(None, "choose one with output="), (2, "output is 2")]:
        with pytest.raises(ValueError, match=message):
            gp.plot.fit(model, output=output)
    plt.close("all")


@pytest.mark.parametrize("levels", [2, 3, 12])
@pytest.mark.parametrize("kind", [str, int])
def test_a_lookup_table_is_not_taken_for_copies(levels, kind):
    codes = np.arange(300) % levels
    X = pd.DataFrame({"plan": codes if kind is int else [chr(97 + code) for code in codes]})
    y = np.random.default_rng(0).normal(size=levels)[codes]
    assert gp.GPRegressor().fit(X, y).score(X, y) > 0.999


@pytest.mark.parametrize("case", ["rounded inputs", "rounded copy", "revised", "classes"])
def test_a_pasted_table_counts_once(case):
    random = np.random.default_rng(0)
    X = random.uniform(0, 5, (150, 2))
    y = copy = np.sin(X[:, 0]) + 0.5 * random.normal(size=150)
    if case == "rounded inputs":
        X = (4 * X).round() / 4
    elif case == "rounded copy":
        copy = y.round(6)
    elif case == "revised":
        copy = np.r_[y[:30] + random.normal(size=30), y[30:]]
    else:
        y = copy = y > 0
    estimator = gp.GPClassifier() if case == "classes" else gp.GPRegressor()
    rows = len(estimator.fit(np.r_[X, X], np.r_[y, copy]).model_.X)
    assert rows == 150 + 30 * (case == "revised")

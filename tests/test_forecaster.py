"""GPForecaster on simulated series whose parts are known."""

import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import pyrogp as gp
from pyrogp.people.seasons import find_seasons


def noise(size, seed=0):
    return np.random.default_rng(seed).normal(size=size)


@pytest.fixture
def sales():
    t = np.arange(120)
    values = np.exp(3 + 0.015 * t + 0.3 * np.sin(2 * np.pi * t / 12) + 0.03 * noise(120))
    return pd.Series(
        values, pd.date_range("2010", periods=120, freq="MS", name="month"), name="sales"
    )


def test_a_season_that_grows(sales):
    forecaster = gp.GPForecaster().fit(sales[:96])
    forecast, parts = forecaster.forecast("2 years"), forecaster.components()
    assert forecaster.kind_ == "multiplicative" and forecast.index.equals(sales.index[96:])
    assert_allclose(forecast["mean"], sales[96:], rtol=0.1)
    assert_allclose(parts.sum(axis=1), forecaster.predict(parts.index), rtol=0.01)
    assert_allclose(
        parts["year season"][-12:].std() / parts["year season"][:12].std(),
        np.exp(0.015 * 84),
        rtol=0.1,
    )
    for ax in (
        gp.plot.forecast(forecaster, 12),
        gp.plot.fit(forecaster),
        gp.plot.calibration(forecaster),
        *gp.plot.components(forecaster),
    ):
        ax.figure.savefig(io.BytesIO(), dpi=20)
    plt.close("all")


SAME_SERIES = {
    "apart": lambda s: (s.index, s.to_numpy()),
    "shuffled": lambda s: (s.sample(frac=1, random_state=0),),
    "twice": lambda s: (pd.concat([s, s]),),
    "periods": lambda s: (s.to_period(),),
    "frame": lambda s: (s.reset_index(),),
    "ISO text": lambda s: (list(s.index.strftime("%Y-%m-%d")), s.tolist()),
    "Polars": lambda s: (pl.DataFrame({"sales": s.tolist(), "month": list(s.index.date)}),),
}


@pytest.mark.parametrize("change", SAME_SERIES.values(), ids=SAME_SERIES)
def test_the_form_of_the_series_does_not_matter(sales, change):
    found, expected = (
        gp.GPForecaster().fit(*args).forecast(3) for args in (change(sales[:40]), (sales[:40],))
    )
    assert list(found.index) == list(expected.index)
    assert_allclose(found, expected, rtol=1e-6)


def test_a_daily_rhythm_follows_the_wall_clock():
    hours = pd.date_range("2024-03-10", "2024-04-02", freq="h", tz="Europe/Paris")
    series = pd.Series(5 * np.sin(2 * np.pi * hours.hour / 24) + 0.2 * noise(len(hours)), hours)
    forecaster = gp.GPForecaster().fit(
        series[:"2024-03-29"].sample(frac=0.7, random_state=0).reindex(hours[:480])
    )
    forecast = forecaster.forecast("3D")
    assert list(forecaster.seasons_) == ["day season"] and forecast.index.equals(hours[480:552])
    assert (forecast["mean"] - series).abs().max() < 0.9
    assert_allclose(forecaster.predict(forecast.index.tz_convert("UTC")), forecast["mean"])
    with pytest.raises(ValueError, match="tz_localize"):
        forecaster.predict(hours.tz_localize(None))


@pytest.mark.parametrize("step", ["B", "W-WED", "ME", "QS", "YS", "15min", "D", "250ms"])
@pytest.mark.parametrize("zone", [None, "America/New_York"])
def test_a_forecast_keeps_the_calendar(step, zone):
    dates = pd.date_range("2024-02-15", periods=30, freq=step, tz=zone)
    past = dates[:22].delete([5, 6])
    assert list(gp.GPForecaster(None).fit(past, np.ones(20)).forecast(8).index) == list(dates[22:])


@pytest.mark.parametrize("kind", ["counts", "binary"])
def test_counts_and_binary_data(kind):
    days, random = pd.date_range("2023", periods=400), np.random.default_rng(0)
    mean = np.where(days.day_of_week < 5, 0.15, 0.8) * (4 if kind == "counts" else 1)
    forecaster = gp.GPForecaster().fit(
        days[:386], (random.poisson(mean) if kind == "counts" else random.random(400) < mean)[:386]
    )
    forecast = forecaster.forecast(14)
    assert forecaster.kind_ == kind and forecast["lower"].min() == 0
    assert_allclose(forecast["mean"], mean[386:], atol=0.2 * mean.max())


def test_irregular_numeric_times_and_given_seasons():
    t = np.sort(200 * np.random.default_rng(0).random(300))
    y = np.sin(2 * np.pi * t / 13.7) + 0.2 * noise(300)
    assert_allclose(
        list(gp.GPForecaster().fit(1e9 + 1e3 * t, y).seasons_.values()), [13.7e3], rtol=0.005
    )
    assert_allclose(
        gp.GPForecaster(13.7).fit(t, y).predict([210.0]), np.sin(2 * np.pi * 210 / 13.7), atol=0.15
    )
    assert_allclose(gp.GPForecaster().fit([5.0], [2.0]).forecast(2)["mean"], 2)


def test_noise_seldom_has_a_season():
    t = np.arange(300.0)
    found = [
        find_seasons(t, shape(noise(300, seed)))
        for seed in range(50)
        for shape in (np.cumsum, np.asarray)
    ]
    assert sum(map(bool, found)) <= 5


@pytest.mark.parametrize(
    ("seasons", "t", "message"),
    [
        ("auto", ["01/02/2020", "03/02/2020"], "dates as text"),
        ("auto", ["2020-01-01", None], "no time in row 1"),
        (12, ["2020-01", "2020-02"], "no unit"),
        ("1h", ["2020-01", "2020-02"], "two steps"),
    ],
)
def test_refusals(seasons, t, message):
    with pytest.raises(ValueError, match=message):
        gp.GPForecaster(seasons).fit(t, [1.0, 2.0])


@pytest.mark.parametrize("step", ["BMS", "BME", "SMS", "bh", "B", pd.DateOffset(months=1, day=30)])
def test_a_forecast_keeps_a_rarer_calendar(step):
    dates = pd.date_range("2020-01-30", periods=16, freq=step)
    assert list(gp.GPForecaster(None).fit(dates[:9], np.ones(9)).forecast(7).index) == list(
        dates[9:]
    )


def test_a_time_that_daylight_saving_skips():
    dates = pd.date_range("2021-02-20 02:30", periods=20, tz="America/New_York")
    assert list(gp.GPForecaster(None).fit(dates, np.ones(20)).forecast(4).index.hour) == [
        2,
        2,
        3,
        2,
    ]


@pytest.mark.parametrize(("row", "value"), [(30, 1e4), (0, 0.0), (40, 0.0)])
def test_one_mistyped_value_does_no_harm(sales, row, value):
    sales.iloc[row] = value
    forecaster = gp.GPForecaster().fit(sales[:108])
    assert forecaster.outliers_ == [sales.index[row]]
    assert_allclose(forecaster.forecast(12)["mean"], sales[108:], rtol=0.1)


@pytest.mark.parametrize(
    ("step", "pattern", "size"),
    [("QS", [0, 10, 20, -30], 12), ("D", [0, 0, 0, 0, 0, -30, -30], 14), ("MS", [0], 48)],
)
def test_short_series(step, pattern, size):
    truth = 200.5 + np.resize(pattern, size + 7) + np.arange(size + 7)
    forecaster = gp.GPForecaster().fit(
        pd.date_range("2020", periods=size, freq=step), truth[:size] + 0.5 * noise(size)
    )
    assert len(forecaster.seasons_) == (len(pattern) > 1)
    assert_allclose(forecaster.forecast(7)["mean"], truth[size:], atol=4)


def test_dates_packed_into_numbers_are_refused():
    with pytest.raises(ValueError, match="dates as numbers"):
        gp.GPForecaster().fit([202010, 202011, 202012, 202101, 202102], noise(5))


def test_a_value_column_of_text_is_named():
    frame = pd.DataFrame({"day": pd.date_range("2020", periods=3), "sales": ["1,200", "900", "?"]})
    with pytest.raises(ValueError, match=r"'sales' \(text\).*pd.to_numeric"):
        gp.GPForecaster().fit(frame)


@pytest.mark.parametrize(("days", "each"), [(3, 200), (40, 20), (200, 2)])
@pytest.mark.parametrize("kind", ["binary", "counts", "rounded"])
def test_equal_values_at_one_time_all_count(kind, days, each):
    random, size = np.random.default_rng(0), days * each
    y = {
        "binary": random.random(size) < 0.05,
        "counts": random.poisson(0.3, size),
        "rounded": (200 + random.exponential(1, size)).round(1),
    }[kind]
    forecaster = gp.GPForecaster(None).fit(pd.date_range("2024", periods=days).repeat(each), y)
    assert len(forecaster.model_.X) + len(forecaster.outliers_) == size
    fitted = forecaster.predict(pd.date_range("2024", periods=days)).mean()
    assert abs(fitted - y.mean()) < 0.1 * y.std()


def test_counts_that_were_pasted_twice_count_once():
    series = pd.Series(np.random.default_rng(0).poisson(2, 40), pd.date_range("2024", periods=40))
    assert len(gp.GPForecaster(None).fit(pd.concat([series, series])).model_.X) == 40


@pytest.mark.parametrize("step", ["BMS", "BME", "BQE", "SMS", "SME"])
def test_a_gap_does_not_hide_a_rarer_calendar(step):
    dates = pd.date_range("2020", periods=46, freq=step)
    forecaster = gp.GPForecaster(None).fit(dates[:40].delete(5), np.ones(39))
    assert list(forecaster.forecast(6).index) == list(dates[40:])


@pytest.mark.parametrize(("step", "count"), [("B", 5), ("bh", 40)])
def test_a_duration_counts_nights_and_weekends(step, count):
    dates = pd.date_range("2024-01-01 09:00", periods=80 + count, freq=step)
    forecaster = gp.GPForecaster(None).fit(dates[:80], np.ones(80))  # which end on a Friday
    assert list(forecaster.forecast("7D").index) == list(dates[80:])
    with pytest.raises(ValueError, match="a duration that holds"):
        forecaster.forecast("1D")


def days_of(*weekdays):
    days = pd.date_range("2024-02-05", periods=140, tz="Europe/Paris")
    return days[days.day_of_week.isin(weekdays)]


def hours_of(first, last):
    hours = pd.date_range("2024-02-05", "2024-05-05", freq="h", tz="Europe/Paris")
    return hours[(hours.day_of_week < 5) & (first <= hours.hour) & (hours.hour <= last)]


@pytest.mark.parametrize(
    "dates", [days_of(0, 1, 2, 3, 4, 5), days_of(6, 0, 1, 2, 3), days_of(1, 4), hours_of(8, 17)]
)
def test_a_forecast_keeps_a_weekly_timetable(dates):
    past, future = dates[dates < "2024-03-25"].delete(3), dates[dates >= "2024-03-25"]
    forecaster = gp.GPForecaster(None).fit(past, np.ones(len(past)))
    assert list(forecaster.forecast(15).index) == list(future[:15])
    assert list(forecaster.forecast("2 weeks").index) == list(future[future < "2024-04-08"])


@pytest.mark.parametrize(("step", "yearly"), [("MS", 12), ("SMS", 24), ("SME", 24), ("QE", 4)])
def test_years_hold_whole_numbers_of_steps(step, yearly):
    forecaster = gp.GPForecaster(None).fit(
        pd.date_range("2010", periods=176, freq=step), np.ones(176)
    )
    assert [len(forecaster.forecast(f"{n} years")) / n for n in (1, 3, 5)] == [yearly] * 3


def test_rounded_decimal_years_do_not_drift():
    years = 2000 + np.arange(180) / 12
    forecaster = gp.GPForecaster(None).fit(years[:120].round(2), np.ones(120))
    assert_allclose(forecaster.forecast(60).index, years[120:], atol=0.01)


def test_a_burst_of_readings_does_not_hide_the_week():
    days = pd.date_range("2024", periods=100).repeat(3)
    times = days + pd.to_timedelta(np.tile([0, 2, 4], 100), "s")
    forecaster = gp.GPForecaster().fit(times, 3 * (days.day_of_week < 5) + noise(300))
    assert list(forecaster.seasons_) == ["week season"]


@pytest.mark.parametrize(
    ("zeros", "level"), [(slice(200), 80), (slice(60), 80), (slice(300), 500), (slice(99, 230), 20)]
)
def test_a_run_of_zeros_does_not_blow_up_the_forecast(zeros, level):
    sales = np.random.default_rng(0).poisson(level, 370)
    sales[zeros] = 0
    forecast = gp.GPForecaster().fit(pd.date_range("2022", periods=370), sales).forecast(30)
    assert_allclose(forecast["mean"], level, rtol=0.3)


def test_an_interrupt_stops_the_whole_fit(sales, monkeypatch):
    def interrupted(*_):
        yield 1.0
        raise KeyboardInterrupt

    monkeypatch.setattr("pyrogp.fitting._descend", interrupted)
    with pytest.raises(KeyboardInterrupt):
        gp.GPForecaster().fit(sales)


def test_the_picture_of_a_fit_shows_what_predict_gives():
    series = pd.Series(np.exp(noise(150)), pd.date_range("2022", periods=150))
    forecaster = gp.GPForecaster().fit(series)
    times, means = gp.plot.fit(forecaster).lines[0].get_data()
    plt.close("all")
    assert_allclose(means, forecaster.predict(times), rtol=1e-6)

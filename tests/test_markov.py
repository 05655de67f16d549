"""MarkovGuide and its parts, against dense algebra, grids and Pyro's own ELBO."""

import math
import pickle
from copy import deepcopy

import pyro
import pyro.distributions as dist
import pytest
import torch
from oracles import coin_data, coin_evidence, coin_walk
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO
from scipy.optimize import minimize
from statsmodels.datasets import nile
from torch.distributions import MultivariateNormal, constraints
from torch.testing import assert_close

import pyrogp as gp
from pyrogp.easyguide import GaussMarkov, MarkovGuide, easy_guide, skip_missing
from pyrogp.easyguide.assumptions import check_markov
from pyrogp.easyguide.chain import Chain
from pyrogp.easyguide.solution import Solution


def elbo(guide, *args, model=None, particles=2000, nesting=1):
    estimator = Trace_ELBO(particles, max_plate_nesting=nesting, vectorize_particles=True)
    with torch.no_grad():
        return -estimator.loss(model or guide.model, guide, *args)


def fitted(model, *args, **options):
    guide = MarkovGuide(model, **options)
    assert gp.fit(guide, *args).converged
    return guide


def dense_factor(A, B):
    """The factor of a chain's covariance, from the inverse of its bidiagonal system."""
    count, size, _ = A.shape
    system = torch.eye(count * size)
    for t in range(1, count):
        system[t * size : (t + 1) * size, (t - 1) * size : t * size] = -A[t]
    return system.inverse() @ torch.block_diag(*B)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("count", [1, 2, 5, 8, 13])
def test_gauss_markov_is_the_dense_gaussian(count, size):
    loc, A = torch.randn(2, count, size), 0.6 * torch.randn(count, size, size)
    B = torch.randn(count, size, size).tril(-1) + (0.5 + torch.rand(count, size)).diag_embed()
    dense = MultivariateNormal(loc.flatten(1), scale_tril=dense_factor(A, B).tril())
    fn = GaussMarkov(loc, None, A, scale_tril=B)
    if size == 1:
        fn = GaussMarkov(loc[..., 0], B[:, 0, 0], A[:, 0, 0])
    draws = fn.expand((3, 2)).rsample((2000,))
    assert_close(fn.log_prob(draws), dense.log_prob(draws.flatten(3)))
    assert_close(fn.variance.flatten(1), dense.variance)
    assert_close((fn.entropy(), fn.scale_tril), (dense.entropy(), dense.scale_tril))
    assert abs(fn.log_prob(draws).mean() + fn.entropy().mean()) < 0.2


def test_gauss_markov_is_differentiable_and_refuses_bad_input():
    def draw(*parts):
        torch.manual_seed(0)
        return GaussMarkov(*parts).rsample()

    torch.autograd.gradcheck(draw, [(0.5 + torch.rand(6)).requires_grad_() for _ in range(3)])
    for parts, message in [
        ((0.0, 1.0), "Pass loc"),
        (([0, 0], [1, 1, 1]), "broadcasts"),
        (([0], -1), "positive"),
    ]:
        with pytest.raises(ValueError, match=message):
            GaussMarkov(*parts)


@pytest.mark.parametrize("size", [1, 2])
def test_gauss_markov_in_a_group(size):
    def model():
        state = torch.zeros(size)
        with pyro.plate("series", 3):
            for t in range(4):
                state = pyro.sample(f"state_{t}", dist.Normal(state, 0.5).to_event(1))

    @easy_guide(model)
    def prior(self):
        walk = GaussMarkov(torch.zeros(4, size), scale_tril=0.5 * torch.eye(size))
        self.group().sample("path", walk)

    assert abs(elbo(prior, particles=5)) < 1e-10


A = torch.tensor([[0.9, 0.3], [-0.2, 0.8]]).double()
H = torch.tensor([1.0, -0.5]).double()


def linear(y, x):
    """Vector states, a covariate and a random intercept. Both arguments are steps × series."""
    state = torch.zeros(2)
    with pyro.plate("series", y.shape[1]):
        level = pyro.sample("level", dist.Normal(0.0, 2.0))
        for t in range(len(y)):
            state = pyro.sample(f"state_{t}", dist.Normal(state @ A.T, 0.5).to_event(1))
            pyro.sample(f"y_{t}", dist.Normal(state @ H + level + x[t], 0.3), obs=y[t])


@pytest.mark.parametrize("count", [1, 2, 3, 7, 8, 20])
def test_a_linear_model_gets_the_exact_posterior(count):
    y, x = torch.randn(2, count, 3)
    y[count // 2, 0] = y[-2:, 1] = math.nan
    L = dense_factor(A.expand(count, 2, 2), 0.5 * torch.eye(2).expand(count, 2, 2))
    K = torch.block_diag(L @ L.T, torch.tensor([[4.0]]))
    design = torch.cat([torch.block_diag(*[H] * count), torch.ones(count, 1)], 1)
    guide = fitted(linear, y, x)
    summary = guide.summary(y, x)
    states, level = summary.stack("state"), summary["level"]
    evidence = 0
    for i, seen in enumerate(~y.isnan().T):
        C, r = design[seen], (y - x)[seen, i]
        S = C @ K @ C.T + 0.09 * torch.eye(len(r))
        gain = K @ C.T @ S.inverse()
        mean = torch.cat([states.mean[:, i].flatten(), level.mean[i, None]])
        stddev = torch.cat([states.stddev[:, i].flatten(), level.stddev[i, None]])
        assert_close(mean, gain @ r)
        assert_close(stddev, (K - gain @ C @ K).diag().sqrt())
        if seen.any():
            evidence += MultivariateNormal(torch.zeros_like(r), S).log_prob(r)
    assert abs(elbo(guide, y, x, particles=3) - evidence) < 1e-6  # an exact guide has no variance


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("steps", "drift", "gap"), [(7, None, 0.5), (50, 0.38, 3)])
def test_the_bound_is_near_the_exact_evidence(steps, drift, gap, dtype):
    torch.set_default_dtype(dtype)
    args = coin_data(steps, 100, drift)
    evidence, best = coin_evidence(args[0])
    guide = fitted(coin_walk, *args)
    assert -0.2 < evidence - elbo(guide, *args, model=coin_walk) < gap
    assert abs(guide.drift / best - 1) < 0.04


def test_other_data_get_their_own_posterior():
    data, rows, size = coin_data(6, 30)
    guide = fitted(coin_walk, data, rows, size)
    drift = guide.drift.item()
    whole = guide.summary(data, rows, size).stack("state")
    for picked in (torch.randperm(30), torch.tensor([2, 0, 1]), torch.tensor([4])):
        part = guide.summary(data[:, picked], picked, size).stack("state")
        assert_close(part.mean, whole.mean[:, picked], atol=0.02, rtol=0)
    guide(data, rows, size)
    data.data.copy_(1 - data)
    flipped = guide.summary(data, rows, size).stack("state")
    assert_close(flipped.mean, -whole.mean, atol=0.02, rtol=0)
    assert guide.drift.item() == drift


@pytest.mark.parametrize("name", ["y", "state_1"])
def test_a_site_that_becomes_observed_is_not_ignored(name):
    def model(data):
        first = pyro.sample("state_0", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(first, 1.0), obs=data.get("y"))
        pyro.sample("state_1", dist.Normal(first, 1.0), obs=data.get("state_1"))

    guide = MarkovGuide(model)
    assert abs(guide.summary({})["state_0"].mean) < 1e-6
    assert abs(guide.summary({name: torch.tensor(3.0)})["state_0"].mean - 1.5) < 1e-6


@pytest.mark.parametrize("future", [None, torch.full((20,), math.nan)])
def test_a_forecast_is_a_call_with_more_steps(future):
    data, rows, size = coin_data(5, 20)
    guide = fitted(coin_walk, data, rows, size)
    now = guide.summary(data, rows, size)["state_4"]
    forecast = guide.summary([*data, future, future, future, future], rows, size)
    later = forecast["state_8"]
    assert_close(later.mean, now.mean, atol=0.02, rtol=0)
    assert_close(later.stddev**2, now.stddev**2 + 4 * guide.drift**2, atol=0, rtol=0.05)
    chance = dist.Normal(later.mean, later.stddev).sample((20_000,)).sigmoid().mean(0)
    assert_close(forecast["obs_8"].mean, chance, atol=0.05, rtol=0)
    assert_close(forecast["obs_0"].quantile(0.3), data[0])
    refitted = fitted(coin_walk, [*data, future], rows, size)
    assert_close(refitted.drift, guide.drift, atol=0.02, rtol=0)


def ragged(y, lengths=None, batch_size=None):
    state = 0.0
    drift = pyro.sample("drift", dist.LogNormal(-1.0, 0.5))
    noise = pyro.param("noise", torch.tensor(1.0), constraint=constraints.positive)
    with pyro.plate("series", y.shape[1], subsample_size=batch_size) as rows:
        for t in range(len(y)):
            with poutine.mask(mask=True if lengths is None else t < lengths[rows]):
                state = pyro.sample(f"state_{t}", dist.Normal(state, drift))
                pyro.sample(f"y_{t}", dist.Normal(state, noise), obs=y[t, rows])


def walks(steps=8, series=25):
    return 0.5 * torch.randn(steps, series).cumsum(0) + 0.3 * torch.randn(steps, series)


def test_masks_gaps_and_minibatches_give_one_fit():
    y, lengths = walks(), torch.randint(1, 9, (25,))
    gaps = y.masked_fill(torch.arange(8)[:, None] >= lengths, math.nan)
    results = []
    for args in [(gaps,), (y, lengths), (gaps, None, 10)]:
        pyro.clear_param_store()
        guide = MarkovGuide(ragged)
        report = gp.fit(guide, *args)
        result = {"loss": report.loss, "elbo": elbo(guide, *args[:2], particles=3)}
        results.append(result | {"drift": guide.drift.item(), "noise": pyro.param("noise").item()})
    with_gaps, with_masks, in_batches = results
    assert_close(with_masks, with_gaps, atol=2e-3, rtol=0)
    assert_close(in_batches, with_gaps, atol=2e-3, rtol=0)
    assert abs(with_gaps["loss"] + with_gaps["elbo"]) < 1e-3
    assert math.isfinite(elbo(guide, gaps, None, 10, particles=3))
    with pytest.raises(ValueError, match="picks series at random"):
        guide.summary(gaps, None, 10)


def test_it_is_an_ordinary_guide():
    args = coin_data(5, 40, 0.8)
    target = fitted(coin_walk, *args).drift
    guide = MarkovGuide(coin_walk)
    optimizer = pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.98})
    svi = SVI(coin_walk, guide, optimizer, Trace_ELBO(30, 1, vectorize_particles=True))
    for _ in range(100):
        svi.step(*args)
    assert abs(guide.drift / target - 1) < 0.15
    for twin, parallel in [(deepcopy(guide), True), (pickle.loads(pickle.dumps(guide)), False)]:
        draws = Predictive(coin_walk, guide=twin, num_samples=200, parallel=parallel)(*args)
        expected = guide.summary(*args)["state_4"].mean
        assert_close(draws["state_4"].mean(0), expected, atol=0.4, rtol=0)
    data, all_rows, size = args
    batches = [(data[:, rows], rows, size) for rows in all_rows.split(15)]
    assert len(gp.train(guide, batches=batches, num_steps=4)) == 4


def test_a_gaussian_over_the_globals_has_the_marginal_spread():
    def model(y):
        drift = pyro.sample("drift", dist.LogNormal(-1.0, 1.0))
        state = pyro.sample("start", dist.Normal(0.0, 3.0))
        with pyro.plate("series", y.shape[1]):
            for t in range(len(y)):
                state = pyro.sample(f"state_{t}", dist.Normal(state, drift))
                pyro.sample(f"y_{t}", dist.Normal(state, 1.0), obs=y[t])

    y = 2 + walks(8, 40) + torch.randn(8, 40)
    t = torch.arange(1.0, 9)
    # The exact joint density, on a grid of the start and the drift's logarithm u.
    u, start = torch.cartesian_prod(torch.linspace(-2, 0.5, 80), torch.linspace(1, 3, 80)).T
    K = (2 * u).exp()[:, None, None] * torch.minimum(t[:, None], t) + torch.eye(8)
    logs = MultivariateNormal(start[:, None].expand(-1, 8), K).log_prob(y.T[:, None]).sum(0)
    logs += dist.Normal(-1.0, 1.0).log_prob(u) + dist.Normal(0.0, 3.0).log_prob(start)
    guide = fitted(model, y, others="gaussian")
    summary = guide.summary(y)
    for name, values in [("drift", u.exp()), ("start", start)]:
        mean = logs.softmax(0) @ values
        spread = (logs.softmax(0) @ (values - mean) ** 2).sqrt()
        assert abs(summary[name].mean - mean) < 0.15 * spread
        assert abs(summary[name].stddev / spread - 1) < 0.1
    cell_area = 2.5 * 2 / 79**2
    evidence = logs.logsumexp(0) + math.log(cell_area)
    assert -0.1 < evidence - elbo(guide, y) < 0.5


def test_a_positive_state_is_its_logarithm_in_disguise():
    def model(y, positive):
        step = dist.LogNormal if positive else dist.Normal
        log = 0.0
        for t in range(len(y)):
            state = pyro.sample(f"state_{t}", step(log, 0.4))
            log = state.log() if positive else state
            pyro.sample(f"y_{t}", dist.Poisson(log.exp()), obs=y[t])

    y = torch.tensor([1.0, 4, 9, 3, 0, 2])
    rate = MarkovGuide(model).summary(y, True).stack("state")
    log = MarkovGuide(model).summary(y, False).stack("state")
    assert_close(rate.quantile(0.9).log(), log.quantile(0.9), atol=5e-3, rtol=0)
    assert_close(rate.mean, (log.mean + log.stddev**2 / 2).exp(), atol=0, rtol=5e-3)


def test_simplex_states_in_nested_plates():
    def model(y):
        state = torch.ones(3) / 3
        with pyro.plate("region", 2, dim=-2), pyro.plate("shop", 3, dim=-1):
            for t in range(len(y)):
                state = pyro.sample(f"state_{t}", dist.Dirichlet(1 + 30 * state))
                pyro.sample(f"y_{t}", dist.Multinomial(200, state), obs=y[t])

    y = dist.Multinomial(200, torch.tensor([0.5, 0.3, 0.2])).sample((4, 2, 3))
    assert_close(fitted(model, y).summary(y).stack("state").mean, y / 200, atol=0.04, rtol=0)


def test_sites_with_one_number_form_one_step():
    def model(y):
        level = slope = 0.0
        for t in range(len(y)):
            level = pyro.sample(f"level_{t}", dist.Normal(level + slope, 0.01))
            slope = pyro.sample(f"slope_{t}", dist.Normal(slope, 0.01 if t else 10.0))
            pyro.sample(f"y_{t}", dist.Normal(level, 0.01), obs=y[t])

    summary = MarkovGuide(model, "level|slope").summary(2 * torch.arange(9.0))
    assert_close(summary.stack("slope").mean, torch.full((9,), 2.0), atol=1e-4, rtol=0)


def one_site(y, noise, unit=1.0):
    drift = pyro.sample("drift", dist.LogNormal(math.log(unit) - 1, 1.0))
    state = pyro.sample("state", GaussMarkov(torch.zeros(len(y)), drift[..., None]))
    pyro.sample("y", noise(state).to_event(1), obs=y)


NOISES = {
    "Student-t": lambda z: dist.StudentT(2.0, z, 0.3),
    "Laplace": lambda z: dist.Laplace(z, 0.3),
    "volatility": lambda z: dist.Normal(0.0, (z / 2).exp()),
    "large counts": lambda z: dist.Poisson((z + 8).exp()),
}


@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
def test_awkward_noise_is_fitted_and_calibrated(noise):
    truth = 0.2 * torch.randn(400).cumsum(0)
    y = noise(truth).sample()
    guide = fitted(one_site, y, noise, match="state")
    low, high = guide.summary(y, noise)["state"].interval(0.9)
    assert 0.75 < ((low < truth) & (truth < high)).double().mean() < 0.98
    assert 0.14 < guide.drift < 0.27


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_units_do_not_matter(unit):
    y = walks(60, 1)[:, 0]

    def drift_in(unit):
        def noise(state):
            return dist.StudentT(4.0, state, 0.3 * unit)

        return fitted(one_site, unit * y, noise, unit, match="state").drift / unit

    assert_close(drift_in(1), drift_in(unit), atol=0, rtol=0.01)


def test_time_may_be_a_plate():
    def model(y):
        with pyro.plate("time", len(y)):
            state = pyro.sample("state", dist.Normal(0.0, 1.0).mask(False))
            pyro.sample("y", dist.Normal(state, 0.3), obs=y)
        pyro.factor("walk", GaussMarkov(0 * y, 0.5).log_prob(state)[..., None])

    y, t = walks(12, 1)[:, 0], torch.arange(1.0, 13)
    K = 0.25 * torch.minimum(t[:, None], t)
    exact = K @ (K + 0.09 * torch.eye(12)).inverse() @ y
    assert_close(MarkovGuide(model, "state").path(y).mean, exact)


def broken(y, fault):
    states, seen = [torch.zeros(4)] * 3, torch.zeros(4)
    with pyro.plate("series", 4):
        for t in range(6):
            loc = states[-1] + (fault(states, seen) if t == 4 else 0)
            states.append(pyro.sample(f"state_{t}", dist.Normal(loc, 1.0)))
            seen = pyro.sample(f"y_{t}", dist.Normal(states[-1], 1.0), obs=y[t])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda states, _: 0.1 * states[-3], "not Markov at the site 'state_4'"),
        (lambda states, _: states[-1].mean(-1, keepdim=True), "not Markov at the site 'state_4'"),
        (lambda states, _: states[-1].mean(), "not broadcast at .* 'state_4'"),
        (
            lambda states, _: float(states[-1].detach().flatten()[0]),
            "not broadcast at .* 'state_4'",
        ),
        (lambda states, _: torch.eye(4) @ states[-1], "not broadcast at .* 'y_3'"),
        (lambda _, seen: seen, "'state_4' depends on a missing observation"),
    ],
)
def test_a_broken_assumption_names_the_site(fault, message):
    y = walks(6, 4)
    y[3, 1] = math.nan
    with pytest.raises(ValueError, match=message):
        gp.fit(MarkovGuide(broken), y, fault)


@pytest.mark.parametrize("series", [1, 100_000])
def test_a_large_panel_gets_all_thirty_markov_trials(series):
    trials = []

    def model():
        with pyro.plate("series", series):
            first = pyro.sample("state_0", dist.Normal(0.0, 1.0))
            pyro.sample("state_1", dist.Normal(first, 1.0))
        trials.append(len(first) - 1)  # one particle is for comparison

    solution = Solution(Chain(MarkovGuide(model), model, {}))
    trials.clear()
    check_markov(solution.chain, {}, solution.q)
    assert sum(trials) == 30


def test_too_many_globals_for_a_gaussian_are_refused_every_time():
    def model():
        pyro.sample("weights", dist.Normal(torch.zeros(101), 1.0).to_event(1))
        pyro.sample("state_0", dist.Normal(0.0, 1.0))

    guide = MarkovGuide(model, others="gaussian")
    for _ in range(2):
        with pytest.raises(ValueError, match="hold 101 numbers"):
            guide()


def test_other_refusals():
    with pytest.raises(ValueError, match=r"matched no model sites.*drift"):
        MarkovGuide(coin_walk, "z_")(*coin_data(3, 4))
    with pytest.raises(ValueError, match=r"'y_0' .* not finite"):
        gp.fit(MarkovGuide(ragged), torch.full((3, 2), math.inf))
    with pytest.raises(ValueError, match="cannot be traced or compiled"):
        gp.train(MarkovGuide(coin_walk), batches=[coin_data(3, 4)], compile=True)


def test_an_improper_posterior_is_reported():
    def model():
        pyro.sample("state_0", dist.Normal(0.0, 1.0).mask(False))
        pyro.sample("state_1", dist.Normal(0.0, 1.0))

    with pytest.warns(RuntimeWarning, match="did not settle"):
        assert not gp.fit(MarkovGuide(model)).converged


def test_skip_missing_with_vectors():
    def model(fn, y):
        pyro.sample("y", fn, obs=y)

    y = torch.tensor([1.0, math.nan])
    independent = dist.Normal(0.0, 1.0).expand([2]).to_event(1)
    trace = poutine.trace(skip_missing(model)).get_trace(independent, y)
    assert_close(trace.log_prob_sum(), dist.Normal(0, 1).log_prob(y[0]))
    with pytest.raises(ValueError, match="lacks only part"):
        skip_missing(model)(dist.MultivariateNormal(torch.zeros(2), torch.eye(2)), y)


def local_level(y, prior, level):
    drift, noise = pyro.sample("drift", prior), pyro.sample("noise", prior)
    level = pyro.sample("level", level) if level else pyro.param("level", torch.tensor(0.0))
    state = pyro.sample("state", GaussMarkov(torch.zeros(len(y)), drift[..., None]))
    pyro.sample("y", dist.Normal(level[..., None] + state, noise[..., None]).to_event(1), obs=y)


@pytest.mark.parametrize("others", ["point", "gaussian"])
@pytest.mark.parametrize("level", [dist.Normal(0.0, 1e6), None])
@pytest.mark.parametrize(
    "prior", [dist.HalfNormal(200.0), dist.LogNormal(0.0, 2.0), dist.InverseGamma(0.001, 0.001)]
)
def test_raw_units_and_vague_priors(prior, level, others):
    y = torch.tensor(nile.load().data["volume"].to_numpy())
    t = torch.arange(1.0, 101)

    def exact_loss(x):
        drift, noise = torch.tensor(x[:2]).exp()
        mean = torch.tensor(100 * x[2])
        K = drift**2 * torch.minimum(t[:, None], t) + noise**2 * torch.eye(100)
        priors = prior.log_prob(drift) + prior.log_prob(noise)
        if level:
            priors += level.log_prob(mean)
        return -(MultivariateNormal(mean.expand(100), K).log_prob(y) + priors).item()

    best = minimize(exact_loss, [3.5, 4.8, 11.0])
    guide = MarkovGuide(local_level, "state", others)
    report = gp.fit(guide, y, prior, level=level)
    assert report.converged
    if others == "point":
        assert abs(report.loss - best.fun) < 0.02
    elif level:
        laplace_stddev = 100 * best.hess_inv[2, 2] ** 0.5
        assert 0.7 < guide.summary(y, prior, level)["level"].stddev / laplace_stddev < 1.4


def test_summaries_of_sites_that_do_not_broadcast():
    def model(y):
        state = pyro.sample("state", GaussMarkov(torch.zeros(4), 1.0))
        pyro.deterministic("turned", state.movedim(-1, 0))
        pyro.deterministic("peak", state.max())
        with pyro.plate("time", 4):
            pyro.sample("y", dist.Normal(state, 0.1), obs=y)

    summary = MarkovGuide(model, "state").summary(torch.tensor([0.0, 5.0, math.nan, 1.0]))
    assert_close(summary["turned"].mean, summary["state"].mean, atol=0.1, rtol=0)
    assert_close(summary["y"].mean[2], summary["state"].mean[2], atol=0.1, rtol=0)
    assert 0.08 < summary["peak"].stddev < 0.13


def test_a_later_call_that_is_not_markov_is_refused():
    guide, y = MarkovGuide(broken), walks(6, 4)
    gp.fit(guide, y, lambda states, _: 0)
    with pytest.raises(ValueError, match="not Markov at the site 'state_4'"):
        guide(y, lambda states, _: 0.5 * states[-3])

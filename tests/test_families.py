from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats
from sklearn.metrics import mean_tweedie_deviance
from support import FAMILIES, close, mean_agrees, trees_close

import bvjax as bv

each_family = pytest.mark.parametrize("family", FAMILIES, ids=repr)
means = st.floats(0.01, 0.99)


@pytest.mark.thorough
@each_family
@given(y=means, mu=means)
def test_deviance_is_the_integral_of_the_variance_function(family, y, mu):
    nodes, weights = np.polynomial.legendre.leggauss(200)
    t = mu + (y - mu) * (nodes + 1) / 2
    close(family.deviance(y, mu), (y - mu) * weights @ ((y - t) / family.variance(t)), 1e-8, 1e-25)


@pytest.mark.parametrize("power", [1, 1.2, 1.9, 2])
def test_deviance_equals_scikit_learns(power):
    y, mu = np.random.default_rng(0).lognormal(0, 4, (2, 200))
    close(bv.Tweedie(power).deviance(y, mu).mean(), mean_tweedie_deviance(y, mu, power=power))


@pytest.mark.parametrize(
    ("power", "expected"), [(1, 3.227411), (1.000001, 3.227408), (1.5, 2), (2, 1.272589)]
)
def test_tweedie_deviance_is_continuous_in_the_power(power, expected, precision):
    close(bv.Tweedie(power).deviance(1, 4), expected, 5e-7)


def test_poisson_deviance_at_zero_has_a_gradient():
    close(jax.value_and_grad(lambda mu: bv.Poisson().deviance(0, mu))(2.0), (4, 2))


@pytest.mark.parametrize("mu", [1000.5, 1000.0625, 1280, 1290, 2.0**-90, 2.0**90])
def test_deviance_keeps_its_digits(mu, precision):
    exact = 2 * (1000 * (1000 / Decimal(mu)).ln() - 1000 + Decimal(mu))
    close(bv.Poisson().deviance(1000, mu), float(exact), precision / 30)


@each_family
@given(st.lists(means, min_size=5, max_size=5), means)
def test_the_centroid_splits_the_deviance(family, predictions, truth):
    centroid = family.centroid(predictions)
    parts = family.deviance(truth, centroid) + family.deviance(centroid, predictions).mean()
    close(family.deviance(truth, predictions).mean(), parts, atol=1e-14)


def test_centroids_are_the_classical_means():
    g = np.random.default_rng(0).uniform(0.01, 0.99, (4, 6))
    close(bv.Gaussian().centroid(g), g.mean(axis=0))
    close(bv.Poisson().centroid(g, axis=1), stats.gmean(g, axis=1))
    close(bv.Gamma().centroid(g), stats.hmean(g))
    close(bv.Tweedie(1.3).centroid(g), stats.pmean(g, -0.3))
    close(bv.Binomial().centroid(g), special.expit(special.logit(g).mean(axis=0)))


def expected_count_deviance(family, counts, mu, scale):
    k = np.arange(counts.ppf(1e-15), counts.ppf(1 - 1e-15) + 20)
    k = k[counts.pmf(k) > 0]
    with jax.enable_x64(True):
        return counts.pmf(k) @ np.asarray(family.deviance(k * scale, mu))


@pytest.mark.parametrize("mu", [1e-7, 0.05, 1.9, 2.1, 40, 1e4])
def test_count_noise_equals_the_sum_over_outcomes(mu, precision):
    cases = {
        bv.Poisson(): stats.poisson(2 * mu),
        bv.NegativeBinomial(3): stats.nbinom(6, 3 / (3 + mu)),
    }
    for family, counts in cases.items():
        expected = expected_count_deviance(family, counts, mu, 0.5)
        close(family.noise(mu, 2, 4), expected, 10 * precision)


@pytest.mark.parametrize("trials", [1, 4, 1024])
@pytest.mark.parametrize("mu", [1e-5, 0.3, 0.99])
def test_binomial_noise_equals_the_sum_over_outcomes(mu, trials, precision):
    expected = expected_count_deviance(bv.Binomial(), stats.binom(trials, mu), mu, 1 / trials)
    close(bv.Binomial().noise(mu, weight=trials), expected, 10 * precision)


@pytest.mark.parametrize("power", [1.01, 1.5, 1.98])
@pytest.mark.parametrize(("mu", "dispersion"), [(0.1, 300), (4, 2), (200, 0.05)])
def test_tweedie_noise_equals_the_sum_over_claim_counts(power, mu, dispersion, precision):
    a, n = 2 - power, np.arange(1, 20_000)
    shape, scale = n * a / (power - 1), dispersion * (power - 1) * mu ** (power - 1)
    claims = stats.poisson(mu**a / (dispersion * a))
    moment = claims.pmf(n) @ (special.poch(shape, a) * scale**a - mu**a) - claims.pmf(0) * mu**a
    expected = 2 * moment / ((1 - power) * a)
    close(bv.Tweedie(power).noise(mu, dispersion), expected, max(precision, 1e-7))


@pytest.mark.parametrize("dispersion", [1e-3, 0.09, 0.11, 2])
def test_gamma_noise_equals_the_integral(dispersion, precision):
    law = stats.gamma(1 / dispersion, scale=dispersion)
    expected = integrate.quad(lambda u: 2 * (law.ppf(u) - 1 - np.log(law.ppf(u))), 0, 1)[0]
    close(bv.Gamma().noise(7, dispersion), expected, max(precision, 1e-7))


@pytest.mark.thorough
@each_family
def test_draws_have_the_stated_mean_variance_and_noise(family, key, precision):
    mu, weight = np.array([0.02, 0.4, 0.9]), np.array([2, 6, 1000])
    y = family.sample(key, np.tile(mu, (100_000, 1)), 2, weight)
    mean_agrees(y, mu)
    mean_agrees((np.asarray(y) - np.asarray(mu)) ** 2, 2 * family.variance(mu) / weight)
    mean_agrees(family.deviance(y, mu), family.noise(mu, 2, weight))


def test_families_compare_by_value():
    assert bv.Tweedie(1.5) == bv.Tweedie(1.5) != bv.Tweedie(1.6)
    assert len({bv.Poisson(), bv.Poisson(), bv.Gamma()}) == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda key: bv.Tweedie(2.5), "`power` must be between 1 and 2"),
        (lambda key: bv.NegativeBinomial(0), "`theta` must be"),
        (lambda key: bv.Gamma().deviance([1, 0], 1), r"`y` must be .* row 1 \(0\)"),
        (lambda key: bv.Poisson().deviance([1, 2], [1, 2, 3]), "do not broadcast"),
        (lambda key: bv.Poisson().sample(key, -1), "`mu` must be"),
        (lambda key: bv.Poisson().sample(0, 1), "`key` must be"),
        (lambda key: bv.Binomial().sample(key, 0.5, weight=2.5), "must be whole"),
        (lambda key: bv.Gaussian().noise(0, weight=-1), "`weight` must be"),
    ],
)
def test_bad_input_is_named(call, message, key):
    with pytest.raises(ValueError, match=message):
        call(key)


@each_family
def test_numpy_arrays_stay_on_the_host_and_agree(family, precision):
    anchor = np.array([1e-9, 0.3, 0.3, 0.3, 0.999], jnp.zeros(()).dtype)
    mu = anchor * np.array([1e6, 1, 1 + 1e-6, 1e-7, 0.9], anchor.dtype)

    def mathematics(mu, anchor):
        back = family.from_natural_gap(family.natural_gap(mu, anchor)[1:], anchor[1:])
        return family.unit_deviance(anchor, mu), family.natural_gap(mu, anchor), back

    on_host = mathematics(mu, anchor)
    assert all(isinstance(own, np.ndarray) and own.dtype == mu.dtype for own in on_host)
    trees_close(on_host[:2], jax.jit(mathematics)(mu, anchor)[:2], precision, atol=0)
    close(on_host[2], mu[1:], precision, atol=precision)

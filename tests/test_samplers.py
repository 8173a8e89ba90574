import jax
import numpy as np
import pytest
from scipy import stats
from support import close, mean_agrees

import bvjax as bv
from bvjax._families.samplers import multinomial

DRAWS = 300_000
SIGNIFICANCE = 1e-4


def fits_counts(draws, law):
    edges = np.unique(law.ppf(stats.norm.cdf(np.linspace(-3.7, 3.7, 60))))
    edges = edges[law.sf(edges) > 1e-5]
    observed = np.bincount(np.searchsorted(edges, np.round(draws)), minlength=len(edges) + 1)
    expected = np.diff(np.r_[0, law.cdf(edges), 1]) * len(draws)
    return stats.chisquare(observed, expected).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("mean", [1e-3, 0.9, 1, 9, 15.9, 16.1, 700, 1e6])
def test_poisson_draws_follow_the_law(mean, key, precision):
    assert fits_counts(bv.Poisson().sample(key, np.full(DRAWS, mean)), stats.poisson(mean))


@pytest.mark.parametrize("family", [bv.Poisson(), bv.Tweedie(1.5)], ids=repr)
def test_a_draw_depends_on_no_other_entry(family, key):
    means = np.random.default_rng(0).uniform(1, 90, (2, DRAWS))
    means[1, ::3] = means[0, ::3]
    close(*(family.sample(key, own, 0.5)[::3] for own in means))


def test_poisson_variance_is_right_at_huge_means(key, precision):
    mean_agrees((np.asarray(bv.Poisson().sample(key, np.full(DRAWS, 1e8)), float) - 1e8) ** 2, 1e8)


@pytest.mark.parametrize(
    ("trials", "chance"), [(1, 0.3), (7, 0.9), (32, 0.5), (33, 0.5), (170, 0.1), (9e4, 0.98)]
)
def test_binomial_draws_follow_the_law(trials, chance, key, precision):
    draws = bv.Binomial().sample(key, np.full(DRAWS, chance), weight=trials)
    assert fits_counts(draws * trials, stats.binom(trials, chance))


def test_negative_binomial_draws_follow_the_law(key, precision):
    draws = bv.NegativeBinomial(0.7).sample(key, np.full(DRAWS, 30.0))
    assert fits_counts(draws, stats.nbinom(0.7, 0.7 / 30.7))


@pytest.mark.thorough
@pytest.mark.parametrize("dispersion", [1e-4, 0.7, 1, 8])
def test_continuous_draws_follow_the_law(dispersion, key, precision):
    laws = {
        bv.Gamma(): stats.gamma(1 / dispersion, scale=3 * dispersion),
        bv.InverseGaussian(): stats.invgauss(3 * dispersion, scale=1 / dispersion),
    }
    for family, law in laws.items():
        draws = np.asarray(family.sample(key, np.full(DRAWS, 3.0), dispersion), float)
        assert stats.kstest(draws, law.cdf).pvalue > SIGNIFICANCE


def test_tweedie_draws_have_their_mass_at_zero(key, precision):
    y = bv.Tweedie(1.5).sample(key, np.full(DRAWS, 4.0), 2)
    mean_agrees(np.stack([y, (y - 4) ** 2, y == 0], axis=1), [4, 16, 0.135335])


def test_gamma_draws_never_reach_zero(key, precision):
    assert bv.Gamma().sample(key, np.full(DRAWS, 1e-6), 500).min() > 0


def test_gamma_draws_are_differentiable(key):
    second_moment = jax.jacfwd(lambda phi: bv.Gamma().sample(key, np.full(DRAWS, 2.0), phi) ** 2)
    mean_agrees(second_moment(0.5), 4)


def test_counts_refuse_a_gradient(key):
    with pytest.raises(ValueError, match="discrete"):
        jax.grad(lambda mu: bv.Poisson().sample(key, mu))(2.0)


@pytest.mark.thorough
@pytest.mark.parametrize(("cells", "size"), [(1, 1), (5, 8), (300, 300), (10_001, 10_001)])
def test_resampling_counts_are_multinomial(cells, size, key, precision):
    keys = jax.random.split(key, DRAWS // size)
    counts = np.asarray(jax.jit(jax.vmap(lambda key: multinomial(key, cells, size)))(keys), int)
    close(counts[:, :cells].sum(axis=1), cells)
    assert not counts[:, cells:].any()
    if cells > 1:
        assert fits_counts(counts[:, :cells].ravel(), stats.binom(cells, 1 / cells))
        half = counts[:, : cells // 2].sum(axis=1) - cells // 2
        mean_agrees(half**2, stats.binom(cells, cells // 2 / cells).var())

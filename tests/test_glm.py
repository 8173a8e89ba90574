import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from sklearn.linear_model import PoissonRegressor
from support import close, regression

import bvjax as bv

F, L = sm.families, sm.families.links
POISSON = bv.GLM(bv.Poisson())


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:The .* link function does not respect")
@pytest.mark.parametrize(
    ("family", "link", "peer"),
    [
        (bv.Poisson(), None, F.Poisson()),
        (bv.Gamma(), "identity", F.Gamma(L.Identity())),
        (bv.Binomial(), "log", F.Binomial(L.Log())),
        (bv.Tweedie(1.5), None, F.Tweedie(var_power=1.5)),
        (bv.Gaussian(), None, F.Gaussian()),
        (bv.Gaussian(), "log", F.Gaussian(L.Log())),
        (bv.Gaussian(), "inverse", F.Gaussian(L.InversePower())),
        (bv.Poisson(), "identity", F.Poisson(L.Identity())),
        (bv.Gamma(), None, F.Gamma(L.Log())),
        (bv.Gamma(), "inverse", F.Gamma()),
        (bv.InverseGaussian(), None, F.InverseGaussian(L.Log())),
        (bv.InverseGaussian(), "inverse", F.InverseGaussian(L.InversePower())),
        (bv.NegativeBinomial(2), "identity", F.NegativeBinomial(L.Identity(), alpha=0.5)),
        (bv.Binomial(), None, F.Binomial()),
        (bv.Binomial(), "probit", F.Binomial(L.Probit())),
        (bv.Binomial(), "cloglog", F.Binomial(L.CLogLog())),
        (bv.NegativeBinomial(2), None, F.NegativeBinomial(alpha=0.5)),
    ],
    ids=lambda value: str(value) if not isinstance(value, F.Family) else "",
)
def test_fits_equal_statsmodels(family, link, peer):
    x, _, y, weight = regression(family)
    offset = 0.05 * np.sin(7 * x[:, 0])
    learner, data = bv.GLM(family, link=link), bv.Data(x, y, weight, offset)
    summary = learner.fit(data).summary(data)
    expected = sm.GLM(y, sm.add_constant(x), peer, offset=offset, var_weights=weight).fit(
        start_params=[peer.link(0.5), 0, 0, 0], tol=1e-12, tol_criterion="params"
    )
    close(summary.coef, expected.params, 1e-8)
    close(summary.std_error, expected.bse, 1e-7)
    close([summary.dispersion, summary.df_residual], [expected.scale, expected.df_resid], 1e-8)

    outcomes = np.stack([y, *(np.roll(y, shift) for shift in range(1, 8))])
    batch = jax.vmap(lambda y: learner.fit(bv.Data(x, y, weight, offset)))(outcomes)
    close(batch.coef[0], expected.params[1:], 1e-6, 1e-8)


def test_the_penalty_is_scikit_learns_times_the_weight():
    x, _, y, weight = regression(bv.Poisson())
    peer = PoissonRegressor(alpha=7 / weight.sum(), solver="newton-cholesky", tol=1e-12)
    close(
        POISSON.replace(penalty=7).fit(bv.Data(x, y, weight)).coef,
        peer.fit(x, y, weight).coef_,
        1e-7,
    )


def test_weight_zero_spends_no_degree_of_freedom(precision):
    data = bv.Data(np.zeros((3, 0)), [1, 3, np.nan], [1, 1, 0])
    summary = bv.GLM(bv.Gaussian()).fit(data).summary(data)
    close([summary.coef[0], summary.df_residual, summary.dispersion], [2, 1, 2], precision)


@pytest.mark.thorough
def test_a_level_without_claims_is_separated(precision):
    data = bv.Data.from_frame(pd.DataFrame({"n": [2, 4, 0, 0], "f": list("AABB")}), "n ~ f")
    with pytest.raises(bv.FitError, match=r"SEPARATED.*f\[T.B\].*penalty"):
        POISSON.fit(data)
    close(POISSON.replace(penalty=1).fit(data).coef, -1.292540, 1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_a_slope_can_separate(link):
    with pytest.raises(bv.FitError, match="SEPARATED"):
        bv.GLM(bv.Binomial(), link=link).fit(bv.Data([1, 2, 3, 3, 4, 5], [0, 0, 0, 1, 1, 1]))


def test_gamma_converges_where_irls_cycles(precision):
    model = bv.GLM(bv.Gamma()).fit(bv.Data(np.arange(5), [1000, 1, 1, 1, 500]))
    close([model.intercept, model.coef[0]], [5.993482, -0.173225], 1e-5)


@pytest.mark.thorough
def test_the_later_collinear_column_is_aliased(precision):
    x = np.array([[0, 0], [1, 2], [2, 4]])
    model = POISSON.fit(bv.Data(x, [1, 2, 4]))
    close(model.predict(x), [1, 2, 4], precision)
    assert model.aliased.tolist() == [False, True]
    assert model.coef[1] == 0


@pytest.mark.thorough
def test_aliasing_beside_a_penalized_column(precision):
    x, _, y, _ = regression(bv.Poisson())
    model = POISSON.replace(penalty=[500, 0, 0]).fit(bv.Data(x[:, [0, 1, 1]], y))
    assert model.aliased.tolist() == [False, False, True]


def test_a_penalized_level_of_little_weight_is_not_separated(precision):
    data = bv.Data([0, 0, 1], [2, 4, 0], weight=[1e8, 1e8, 1e3])
    coef = float(POISSON.replace(penalty=1).fit(data).coef[0])
    close(3e3 * np.exp(coef), -coef, 1e-3)


@pytest.mark.thorough
def test_gradients_use_the_observed_hessian(precision):
    def coef(penalty):
        learner = bv.GLM(bv.Gamma(), penalty=penalty, intercept=False)
        return learner.fit(bv.Data([1], [2 * np.e])).coef[0]

    close(jax.value_and_grad(coef)(1.0), (1, -1 / 3), precision)


@pytest.mark.thorough
def test_a_separated_replicate_spoils_no_gradient(precision):
    def means(y):
        return jax.vmap(
            lambda y: POISSON.fit(bv.Data(np.zeros((2, 0)), y)).predict(np.zeros((1, 0)))
        )(y)

    y = jnp.array([[1.0, 3], [0, 0], [4, 8]])
    close(means(y)[:, 0], [2, np.nan, 6], precision)
    close(jax.grad(lambda y: jnp.nansum(means(y)))(y), [[0.5, 0.5], [0, 0], [0.5, 0.5]], precision)


@pytest.mark.thorough
@pytest.mark.parametrize("penalty", [0, 1e-6])
def test_resamples_that_lose_or_separate_a_level_equal_single_fits(penalty, key):
    rng = np.random.default_rng(0)
    level = np.repeat(np.arange(4), [2, 150, 145, 3])
    x = np.c_[np.eye(4)[level][:, 1:], rng.normal(size=300)]
    y = np.r_[1, 3, rng.poisson(1, 295), 0, 0, 5]
    learner, data = POISSON.replace(penalty=penalty), bv.Data(x, y)
    models, weights = bv.replicate(
        learner, bv.Bootstrap(data, data), keep=model_and_weight, key=key, replicates=150
    )
    alone = jax.lax.map(lambda weight: learner.fit(bv.Data(x, y, weight)), weights)
    assert (weights[:, -3:].sum(axis=1) == 0).any()
    assert (alone.status == bv.Status.SEPARATED).any() == (penalty == 0)
    close(models.status, alone.status)
    close(models.aliased, alone.aliased)
    close(models.predict(x), alone.predict(x), 1e-6)


def model_and_weight(model, data):
    return model, data.weight


@pytest.mark.thorough
def test_a_batch_of_unlike_replicates_equals_single_fits(precision):
    x, _, y, _ = regression(bv.Gamma())
    outcomes = np.outer(10.0 ** np.arange(-8, 9), y)
    batch = jax.vmap(lambda y: POISSON.fit(bv.Data(x, y)))(outcomes)
    close(batch.coef, np.tile(POISSON.fit(bv.Data(x, y)).coef, (17, 1)), atol=10 * precision)


@pytest.mark.thorough
def test_large_batches_go_in_blocks():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(301, 400, 3)), rng.poisson(2, (301, 400))
    own = jax.vmap(lambda x, y: POISSON.fit(bv.Data(x, y)))(x, y)
    shared = jax.vmap(lambda y: POISSON.fit(bv.Data(x[0], y)))(y)
    for i in (0, 150, 300):
        close(own.coef[i], POISSON.fit(bv.Data(x[i], y[i])).coef)
        close(shared.coef[i], POISSON.fit(bv.Data(x[0], y[i])).coef, atol=1e-9)


@pytest.mark.thorough
def test_the_callers_vmap_shares_the_design():
    x, _, y, _ = regression(bv.Poisson(), rows=2000, columns=30)

    def scratch(replicates):
        fit = jax.jit(jax.vmap(lambda y: POISSON.fit(bv.Data(x, y)).coef))
        return fit.lower(np.tile(y, (replicates, 1))).compile().memory_analysis().temp_size_in_bytes

    assert scratch(100) < 100 * x.nbytes / 4


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"at least 0 under Poisson\(\).* row 1 \(-2\)"):
        POISSON.fit(bv.Data([1, 2], [1, -2]))
    with pytest.raises(ValueError, match="Did you mean 'logit'"):
        bv.GLM(bv.Binomial(), link="logti")
    with pytest.raises(ValueError, match="must be a family"):
        bv.GLM(bv.Poisson)
    with pytest.raises(ValueError, match="`penalty` must be"):
        POISSON.replace(penalty=-1)
    with pytest.raises(ValueError, match=r"`penalty` has shape \(2,\)"):
        POISSON.replace(penalty=[1, 2]).fit(bv.Data([1, 2], [1, 2]))
    with pytest.raises(ValueError, match="Pass the same columns"):
        POISSON.fit(bv.Data([1, 2], [1, 2])).predict(np.ones((2, 2)))

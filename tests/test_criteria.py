"""`LeaveOneOut`, `REML` and `Tuned`."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from sklearn.linear_model import RidgeCV
from support import cases, close, regression
from test_curves import book, roughness, splines

import bvjax as bv


def rows(count, columns, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, columns))
    return x, x @ rng.normal(0, 0.4, columns) + rng.normal(size=count), rng.uniform(1, 2, count)


def refitted(penalty, x, y, weight):
    """The mean squared error of ridge fits that each leave out a row."""

    def error(row):
        own = jnp.where(jnp.arange(len(y)) == row, 0, weight)
        z = jnp.c_[jnp.ones(len(y)), x]
        matrix = z.T @ (own[:, None] * z) + jnp.diag(penalty * (jnp.arange(z.shape[1]) > 0))
        return (y - z @ jnp.linalg.solve(matrix, z.T @ (own * y)))[row] ** 2

    return weight @ jax.lax.map(error, jnp.arange(len(y))) / weight.sum()


def test_leaving_one_out_of_a_mean(key):
    source = bv.LeaveOneOut(bv.Data(np.zeros((3, 0)), [1, 2, 6]))
    result = bv.decompose(bv.GLM(bv.Gaussian()), source, key=key)
    close([result.total, result.replicates, result.train_error], [10.5, 3, 14 / 3])
    close(result.pointwise.total, [9, 2.25, 20.25])
    close(bv.replicate(bv.Ridge(), source, key=key).intercept, [4, 3.5, 1.5])


@pytest.mark.parametrize(
    ("make", "columns"),
    cases(
        [(bv.Ridge, 30)],
        thorough=[(bv.Ridge, 4), (lambda penalty: bv.GLM(bv.Gaussian(), penalty=penalty), 4)],
    ),
)
def test_least_squares_equals_refits_in_value_and_gradient(make, columns, key):
    def ours(penalty, *arrays):
        return bv.risk(make(penalty), bv.LeaveOneOut(bv.Data(*arrays)), key=key)

    arguments = 2.0, *rows(20, columns)
    found, expected = (
        jax.jit(jax.value_and_grad(own, (0, 1, 2, 3)))(*arguments) for own in (ours, refitted)
    )
    jax.tree.map(lambda a, b: close(a, b, 1e-7, 1e-12), found, expected)


@pytest.mark.thorough
def test_second_derivatives_of_the_criteria(key):
    x, _, y, weight = regression(bv.Gamma(), rows=40)
    for source in bv.LeaveOneOut, bv.REML:

        def risk(penalty, source=source):
            return bv.risk(
                bv.GLM(bv.Gamma(), penalty=penalty), source(bv.Data(x, y, weight)), key=key
            )

        both = jax.jit(lambda at, risk=risk: jax.jvp(jax.value_and_grad(risk), (at,), (1.0,)))
        low, high = (np.array(both(3 + h)[0]) for h in (-1e-4, 1e-4))
        close(both(3.0)[1], (high - low) / 2e-4, 1e-6)


def test_a_sweep_of_degrees_equals_a_fold_for_each_row(key):
    x, y, weight = rows(12, 1)
    data = bv.Data(x, y, weight)
    ours, folds = (
        bv.sweep(bv.Polynomial(), source, {"degree": [0, 3]}, key=key)
        for source in (bv.LeaveOneOut(data), bv.KFold(data, 12))
    )
    close(ours.pointwise.total, folds.pointwise.total, 1e-7)


def test_a_row_with_a_level_to_itself_fails(key):
    data = bv.Data.from_frame(pd.DataFrame({"g": list("aabbc"), "y": [1, 2, 3, 5, 9]}), "y ~ g")
    with pytest.warns(match="1 of 5 replicates failed"):
        result = bv.decompose(bv.GLM(bv.Gaussian()), bv.LeaveOneOut(data), key=key)
    close(result.drop_failed().total, 2.5)


@pytest.mark.thorough
@pytest.mark.parametrize("family", [bv.Poisson(), bv.Gamma(), bv.Binomial()], ids=str)
def test_one_newton_step_finds_about_the_k_of_refits(family, key):
    rng = np.random.default_rng(0)
    level, effects = np.arange(420) % 70, rng.normal(0, 0.4, 70)
    y = family.sample(key, 1 / (1 + np.exp(-effects[level])), 1, 4)
    frame = pd.DataFrame({"g": level, "y": np.asarray(y), "w": 4})
    data, learner = bv.Data.from_frame(frame, "y ~ cred(g)", weight="w"), bv.GLM(family)
    found = bv.tune(learner, bv.LeaveOneOut(data), "k", key=key)
    grid = float(found.learner.k["g"]) * np.array([0.8, 1, 1.25])
    refits = bv.sweep(learner, bv.KFold(data, 420), {"k": grid}, key=key)
    assert refits.best == 1
    close(found.risk, refits.total[1], 0.01)
    close(pickle.loads(pickle.dumps(found)).se, refits.se.total[1], 0.03)
    assert "bv.Tuned" in str(found)


def test_reml_is_the_marginal_likelihood_of_a_mixed_model(key):
    x, y, weight = rows(25, 4)
    covariance = np.diag(1 / weight) + x @ x.T / 3

    def negative_log_likelihood(log_dispersion):  # with a wide prior on the intercept
        prior = stats.multivariate_normal(cov=np.exp(log_dispersion) * covariance + 1e7)
        return -prior.logpdf(y) - np.log(2 * np.pi * 1e7) / 2

    expected = optimize.minimize_scalar(negative_log_likelihood, (-1, 1)).fun / weight.sum()
    close(bv.risk(bv.Ridge(3), bv.REML(bv.Data(x, y, weight)), key=key), expected, 1e-6)


@pytest.mark.parametrize(
    ("family", "density"),
    [
        (bv.Poisson(), lambda y: stats.poisson.logpmf(20 * y, 20 * y)),
        (bv.Binomial(), lambda y: stats.binom.logpmf(20 * y, 20, y)),
        (bv.Gamma(), lambda y: stats.gamma.logpdf(y, 20, scale=y / 20)),
        (bv.InverseGaussian(), lambda y: stats.invgauss.logpdf(y, y / 20, scale=20)),
        (bv.NegativeBinomial(2), lambda y: stats.nbinom.logpmf(20 * y, 40, 2 / (2 + y))),
    ],
)
def test_saturated_likelihoods(family, density):
    y = np.array([0.25, 0.75])
    close(family.saturated_log_likelihood(jnp.asarray(y), jnp.full(2, 0.05)), density(y))


@pytest.mark.thorough
def test_reml_of_a_smooth_equals_mgcv(data_folder, key, precision):
    frame = pd.read_csv(data_folder / "mcycle.csv")
    data = bv.Data.from_frame(frame, "accel ~ smooth(times)")
    found = bv.tune(bv.GLM(bv.Gaussian()), bv.REML(data), "k", key=key)
    assert found.converged and found.se is None
    summary = (model := found.learner.fit(data)).summary(data)
    figures = found.learner.k["times"], summary.dispersion, 133 - summary.df_residual
    close(figures, [0.222898, 512.648, 12.0368], 1e-3)
    close(np.asarray(model.predict(frame))[[0, 59, 132]], [-0.80744, -115.702, 8.89454], 1e-3)


@pytest.mark.thorough
@pytest.mark.parametrize("is_severity", [False, True])
def test_reml_of_credibility_equals_mgcv(is_severity, data_folder, key):
    frame = pd.read_parquet(data_folder / "dataCar.parquet")
    if is_severity:
        formula, family = "claimcst0 ~ gender + cred(area) + cred(agecat)", bv.Gamma()
        data = bv.Data.from_frame(frame[frame.numclaims > 0], formula, exposure="numclaims")
        expected = {"area": 83.27, "agecat": 84.65}
    else:
        formula = "numclaims ~ veh_value + cred(veh_body) + cred(area) + cred(agecat)"
        data, family = bv.Data.from_frame(frame, formula, exposure="exposure"), bv.Poisson()
        expected = {"veh_body": 66.44, "area": 532.0, "agecat": 32.71}
    k = bv.tune(bv.GLM(family), bv.REML(data), "k", key=key).learner.k
    close([k[name] for name in expected], list(expected.values()), 0.005)


@pytest.mark.thorough
def test_a_matrix_is_tuned_as_its_smooth(key):
    frame, learner = book(), bv.GLM(bv.Gaussian(), penalty=7 * roughness(20))
    found = bv.tune(learner, bv.REML(bv.Data(splines(frame.x, 20), frame.y)), key=key)
    data = bv.Data.from_frame(frame, "y ~ smooth(x)")
    k = bv.Tuned(bv.GLM(bv.Gaussian()), "k", by="reml").fit(data).settings["k"]["x"]
    close(found.learner.penalty, k * roughness(20), 2e-3)


@pytest.mark.parametrize("shape", cases([((60, 8),)], thorough=[((30, 50),)]))
def test_tuned_ridge_chooses_as_ridgecv(shape, precision):
    (shape,), grid = np.reshape(shape, (1, 2)), np.geomspace(1e-2, 1e4, 3000)
    x, y, weight = map(np.array, zip(*(rows(*shape, seed) for seed in range(4)), strict=True))
    models = jax.vmap(lambda *arrays: bv.Tuned(bv.Ridge()).fit(bv.Data(*arrays)))(x, y, weight)
    theirs = [RidgeCV(grid).fit(*own) for own in zip(x, y, weight, strict=True)]
    close(models.settings["penalty"].clip(grid[0]), [own.alpha_ for own in theirs], 0.006)
    close(models.coef, [own.coef_ for own in theirs], 0, 3e-3)


@pytest.mark.thorough
@pytest.mark.parametrize("by", ["reml", 3])
def test_tuned_has_first_derivatives(by, key):
    x, y, weight = rows(40, 6)

    def fitted(shift):
        model = bv.Tuned(bv.Ridge(), by=by).fit(bv.Data(x, y + shift * x[:, 0], weight), key)
        return model.predict(x[:1])[0] + model.settings["penalty"]

    both = jax.jit(jax.value_and_grad(fitted))
    close(both(0.0)[1], (both(1e-4)[0] - both(-1e-4)[0]) / 2e-4, 1e-4)
    with pytest.raises(ValueError, match="first derivatives only"):
        jax.eval_shape(jax.hessian(fitted), 0.0)


@pytest.mark.thorough
def test_tuned_on_a_resample_leaves_copies_out_together(key):
    x, _, y, weight = regression(bv.Poisson(), rows=200)
    data, learner = bv.Data(x, y, weight), bv.GLM(bv.Poisson())

    def keep(model, drawn):
        return model.settings["penalty"], drawn.weight

    chosen, drawn = bv.replicate(
        bv.Tuned(learner), bv.Bootstrap(data, data), keep, key=key, replicates=2
    )
    found = bv.tune(learner, bv.LeaveOneOut(bv.Data(x, y, drawn[1])), key=key)
    close(chosen[1], found.learner.penalty, 1e-3)


@pytest.mark.thorough
def test_nested_cross_validation_does_not_flatter(key):
    rng = np.random.default_rng(0)
    data = bv.Data(rng.normal(size=(100, 30)), y := rng.normal(size=100))
    learner, folds = bv.GLM(bv.Gaussian(), penalty=np.ones(30)), bv.KFold(data)
    assert bv.tune(learner, folds, key=key).risk < 0.95 * y.var()
    assert bv.decompose(bv.Tuned(learner), folds, key=key).total > y.var()


@pytest.mark.thorough
def test_tuned_does_as_well_as_tune_where_strengths_differ_widely(key, float32):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": np.arange(600) % 10, "b": rng.permutation(600) % 40})
    frame["y"] = 30 * rng.normal(size=10)[frame.a] + rng.normal(size=600)
    data, learner = bv.Data.from_frame(frame, "y ~ cred(a) + cred(b)"), bv.GLM(bv.Gaussian())
    chosen = learner.replace(**bv.Tuned(learner, "k").fit(data).settings)
    found = bv.tune(learner, bv.LeaveOneOut(data), "k", key=key)
    close(bv.risk(chosen, bv.LeaveOneOut(data), key=key), found.risk, 1e-3)


def test_tuned_descends_though_its_grid_reaches_far(key, precision):
    x = np.linspace(1, 2, 20)
    learner = bv.Custom(lambda data, key, slope: slope, jax.numpy.multiply, slope=1.0)
    close(bv.Tuned(learner, "slope", by=2).fit(bv.Data(x, 3 * x), key).settings["slope"], 3, 1e-3)


@pytest.mark.thorough
def test_tuned_takes_a_share_by_folds(key):
    rng = np.random.default_rng(0)
    level = np.arange(600) % 50
    data = bv.Data(level, rng.normal(0, 0.3, 50)[level] + rng.normal(size=600))
    model = bv.Tuned(bv.Credibility(50), "z", by=5).fit(data, key)
    found = bv.tune(bv.Credibility(50), bv.KFold(data), "z", key=key)
    close(model.settings["z"], found.learner.z, 1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d, key: bv.risk(bv.Tree(), bv.LeaveOneOut(d), key=key), "bv.KFold"),
        (lambda d, key: bv.risk(bv.GLM(bv.Gaussian(), l1=1), bv.REML(d), key=key), "must be 0"),
        (lambda d, key: bv.LeaveOneOut(bv.Data(d.x, d.y, groups=np.arange(9) // 3)), "bv.KFold"),
        (lambda d, key: bv.decompose(bv.Ridge(), bv.REML(d), key=key), "`risk` and `tune` alone"),
        (lambda d, key: bv.risk(bv.Polynomial(), bv.REML(d), key=key), "has none"),
        (lambda d, key: bv.Tuned(bv.Loess(), "span").fit(d), "a number of folds"),
        (lambda d, key: bv.Tuned(bv.Ridge()).fit(bv.Data(d.x, d.y, groups=d.y > 0)), "of folds"),
        (lambda d, key: bv.Tuned(bv.Ridge(), by="gcv"), '"loo", "reml"'),
        (lambda d, key: bv.Tuned(bv.Polynomial(), "degree").fit(d), "no gradient"),
    ],
)
def test_what_one_fit_cannot_do_is_refused(call, message, key):
    with pytest.raises(ValueError, match=message):
        call(bv.Data(*rows(9, 1)), key)


@pytest.mark.thorough
def test_curves_and_a_map_beat_the_linear_model(data_folder, key):
    frame = pd.read_parquet(data_folder / "beMTPL97.parquet")
    curves = "smooth(ageph) + smooth(long, lat) + ordered(bm) + cred(postcode)"
    deviances = []
    for terms in "ageph + long + lat + bm", curves:
        data = bv.Data.from_frame(frame, f"nclaims ~ {terms}", exposure="expo")
        (train, test), learner = data.split(key), bv.GLM(bv.Poisson())
        if terms == curves:
            learner = bv.tune(learner, bv.REML(train), "k", key=key).learner
        deviances.append(
            test.weight * bv.Poisson().deviance(test.y, learner.fit(train).predict(test.x))
        )
    assert stats.ttest_rel(*deviances).statistic > 3

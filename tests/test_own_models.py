"""`Custom`, `Sklearn` and `seeds`."""

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sklearn
from sklearn import ensemble, linear_model, model_selection, neighbors, pipeline, preprocessing
from support import agrees, close, figures, mean_agrees, regression, trees_close

import bvjax as bv

X, MEAN, Y, WEIGHT = regression(bv.Gaussian(), rows=30)
DATA = bv.Data(X, Y, WEIGHT)
WORLD = bv.Simulation(lambda x: x[:, 0], X)
SOURCES = {"simulation": WORLD, "bootstrap": bv.Bootstrap(DATA, DATA), "kfold": bv.KFold(DATA, 4)}


def constant(level, x):
    return jnp.full(len(x), level)


def noisy_mean(data, key, spread):
    return data.y.mean() + spread * jax.random.normal(key)


@pytest.mark.thorough
@pytest.mark.parametrize("name", SOURCES)
def test_scikit_learns_ridge_equals_ours(name, key, precision):
    source = jax.tree.map(lambda v: jnp.asarray(np.asarray(v)), SOURCES[name])
    theirs, ours = (
        bv.decompose(learner, source, key=key, replicates=12)
        for learner in (bv.Sklearn(linear_model.Ridge(3)), bv.Ridge(3))
    )
    trees_close(figures(theirs), figures(ours), 10 * precision, 10 * precision)


@pytest.mark.thorough
def test_processes_pipelines_and_parameters(key):
    steps = pipeline.make_pipeline(preprocessing.FunctionTransformer(), linear_model.Ridge())
    options = {"key": key, "replicates": 12}
    curve = bv.sweep(
        bv.Sklearn(steps, n_jobs=2), SOURCES["bootstrap"], {"ridge__alpha": [9]}, **options
    )
    close(curve.variance, bv.decompose(bv.Ridge(9), SOURCES["bootstrap"], **options).variance)
    assert steps[-1].alpha == 1


def test_a_forgotten_fit_is_made_again_from_its_key(key):
    learner = bv.Sklearn(ensemble.ExtraTreesRegressor(2, max_depth=2))
    model = learner.fit(DATA, key)
    first = model.predict(X)
    others = [learner.fit(DATA, other).predict(X) for other in jax.random.split(key, 40)]
    assert (others[0] != first).any()
    close(model.predict(X), first)
    close(model.estimator.predict(X), first)


@pytest.mark.filterwarnings("ignore:The estimator raised")
def test_what_scikit_learn_cannot_do_is_named(key):
    learner = bv.Sklearn(linear_model.Ridge())
    with pytest.raises(ValueError, match="no gradient"):
        jax.grad(lambda phi: bv.risk(learner, WORLD.replace(dispersion=phi), key=key))(1.0)
    with pytest.raises(ValueError, match="`alpha` has no gradient"):
        bv.tune(learner, WORLD, "alpha", key=key)
    with pytest.raises(bv.FitError, match="KNeighborsRegressor takes no weights"):
        bv.Sklearn(neighbors.KNeighborsRegressor()).fit(DATA)


@pytest.mark.thorough
def test_code_that_ignores_weights_gets_the_drawn_rows(key):
    y = np.r_[np.nan, 2.0 ** np.arange(12)]
    data = bv.Data(y, y, np.r_[0, np.ones(12)])
    plain = bv.Custom(lambda data, key: data.y.mean(), constant)
    close(plain.fit(data).trained, np.nanmean(y))
    for source in [bv.Bootstrap(data, data), bv.KFold(data, 4)]:
        ours, theirs = (
            bv.replicate(learner, source, key=key, replicates=9).predict([0])
            for learner in (plain, bv.Polynomial(0))
        )
        close(ours, theirs)


@pytest.mark.thorough
def test_padding_repeats_training_rows_at_weight_zero(key):
    data = bv.Data(np.arange(11), np.arange(11), groups=np.arange(11) ** 2 // 20)
    spy = bv.Custom(lambda data, key: (data.x, data.weight), lambda _, x: x)
    for source in [bv.KFold(data, 3), bv.Bootstrap(data, data)]:
        models, counts = bv.replicate(
            spy, source, lambda m, d: (m, d.weight), key=key, replicates=20
        )
        for x, weight, count in zip(*models.trained, counts, strict=True):
            close(np.bincount(x.astype(int), weight, 11), count)
            assert (count[x.astype(int)] > 0).all()


def test_a_model_may_hold_functions(key):
    def train(data, key, width):
        return equinox.nn.MLP(3, "scalar", width, 1, key=key)

    learner = bv.Custom(train, lambda net, x: jax.vmap(net)(x), width=4)
    result = bv.decompose(learner, WORLD, seeds=4, key=key, replicates=200)
    agrees(result, "variance_data", 0)
    assert result.variance_seed > 20 * result.se.variance_seed


@pytest.mark.thorough
def test_seeds_part_the_variance(key):
    learner = bv.Custom(noisy_mean, constant, spread=0.5)
    result = bv.decompose(learner, WORLD, seeds=3, key=key, replicates=4000)
    for name, value in {
        "variance_seed": 0.25,
        "variance_data": 1 / 30,
        "bias2": X[:, 0].var(),
    }.items():
        agrees(result, name, value)
    close(result.variance_seed + result.variance_data, result.variance)
    assert "variance from seed" in repr(result)
    assert bv.decompose(learner, WORLD, key=key).variance_seed is None


@pytest.mark.thorough
def test_with_seeds_the_terms_still_add_up_under_a_deviance(key):
    def train(data, key):
        return data.y.mean() * jnp.exp(0.3 * jax.random.normal(key))

    world = bv.Simulation(lambda x: 2 + 0 * x, np.zeros(5), family=bv.Gamma(), dispersion=0.5)
    result = bv.decompose(bv.Custom(train, constant), world, 4, key=key, replicates=20_000)
    # With a Gamma mean g of shape 10: E d(2, g·e^z) = 2(E log g/2 + E 2/g·E e^-z − 1).
    agrees(
        result,
        "explainable",
        2 * (jax.scipy.special.digamma(10.0) - np.log(10) + np.exp(0.045) / 0.9 - 1),
    )
    close(result.variance_seed, 0.09, 0.03)


def test_a_new_value_of_a_setting_compiles_nothing(key, compiles_nothing):
    learner = bv.Custom(noisy_mean, constant, spread=0.5)
    before = learner.fit(DATA, key).trained
    with compiles_nothing():
        after = learner.replace(spread=1).fit(DATA, key).trained
    close(after - Y.mean(), 2 * (before - Y.mean()))


def test_a_wrong_shape_or_nan_is_named(key):
    with pytest.raises(ValueError, match=r"3 numbers for each row.*`apply`"):
        bv.decompose(bv.Custom(lambda data, key: 1.0, jnp.multiply), WORLD, key=key)
    with pytest.raises(ValueError, match="one mean for each row"):
        bv.Custom(lambda data, key: 1.0, jnp.multiply).fit(DATA)
    broken = bv.Custom(lambda data, key: jnp.log(-jnp.ones(())), constant)
    with pytest.raises(bv.FitError, match="`apply` gave NaN"):
        broken.fit(DATA)
    with pytest.warns(RuntimeWarning, match="must not raise or give NaN"):
        bv.decompose(broken, WORLD, key=key)


@pytest.mark.thorough
def test_a_bootstraps_total_averages_over_seeds(key):
    zeros = bv.Data(X, 0 * Y)
    learner, source = bv.Custom(noisy_mean, constant, spread=1.0), bv.Bootstrap(zeros, zeros)
    results = jax.vmap(lambda key: bv.decompose(learner, source, key=key, replicates=64))(
        jax.random.split(key, 400)
    )
    mean_agrees(results.total, 1)
    mean_agrees(results.se.total**2, 2 / 32)
    close(
        bv.risk(learner, source, key=jax.random.split(key, 400)[0], replicates=64), results.total[0]
    )


@pytest.mark.thorough
def test_bagging_uneven_groups_keeps_every_weight(key):
    data = bv.Data(X, Y, WEIGHT, groups=np.maximum(np.arange(30), 25))
    mean = bv.Custom(lambda data, key: jnp.average(data.y, weights=data.weight), constant)
    learners = mean, bv.Ridge(1e20)
    close(*(bv.Bagging(learner, 50).fit(data, key).predict(X) for learner in learners))


@pytest.mark.filterwarnings("ignore:The estimator raised")
def test_an_error_in_predicting_is_a_failed_replicate(key):
    learner, source = bv.Sklearn(neighbors.KNeighborsRegressor()), bv.KFold(bv.Data(X, Y), 3)
    with pytest.warns(RuntimeWarning, match="3 of 6 replicates failed"):
        assert bv.sweep(learner, source, {"n_neighbors": [25, 1]}, key=key).best == 1


def test_weights_pass_through_a_search():
    search = model_selection.GridSearchCV(linear_model.Ridge(), {"alpha": [50]})
    close(*(learner.fit(DATA).predict(X) for learner in (bv.Sklearn(search), bv.Ridge(50))))


@pytest.mark.parametrize("is_routed", [False, True])
def test_weights_reach_a_pipeline_inside_a_search(is_routed):
    x, weight = X, WEIGHT
    with sklearn.config_context(enable_metadata_routing=is_routed):
        inner = linear_model.Ridge()
        if is_routed:
            inner.set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        search = model_selection.GridSearchCV(
            pipeline.make_pipeline(inner), {"ridge__alpha": [2]}, cv=2
        )
        found = bv.Sklearn(search).fit(bv.Data(x, Y, weight)).predict(x)
    close(found, bv.Ridge(2).fit(bv.Data(x, Y, weight)).predict(x))


@pytest.mark.filterwarnings("ignore:The estimator raised")
def test_a_searchs_error_starts_with_its_cause():
    search = model_selection.GridSearchCV(linear_model.Ridge(), {"alpha": [-1]})
    with pytest.raises(bv.FitError, match=r"^[^\n]{0,200}'alpha' parameter"):
        bv.Sklearn(search).fit(DATA)


@pytest.mark.thorough
def test_a_python_float_in_your_own_learner_is_tuned(key):
    class Shrunk(bv.Learner):
        penalty: float

        def solve(self, data, key, head_start=None):
            return bv.Ridge(self.penalty).solve(data, key)

    found = [bv.tune(own, WORLD, key=key, replicates=20) for own in (Shrunk(0.5), bv.Ridge())]
    close(found[0].learner.penalty, found[1].learner.penalty, 0.01)

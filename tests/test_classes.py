"""Vector outcomes, classifiers, and their losses."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from mlxtend.evaluate import bias_variance_decomp
from scipy import stats
from sklearn import linear_model, svm, tree
from support import agrees, close, mean_agrees

import bvjax as bv


def labelled(rows=150, classes=3, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 3))
    return x, (x[:, :1] * np.arange(classes) + rng.gumbel(size=(rows, classes))).argmax(axis=1)


def test_the_centroid_of_probabilities():
    predictions = [[[0.9, 0.1]], [[0.5, 0.5]]]
    result = bv.decompose_predictions(
        predictions, truth=[[0.5, 0.5]], loss=bv.Categorical(2), ddof=0
    )
    close(result.pointwise.centroid, [[0.75, 0.25]])
    close([result.bias2, result.variance], [0.287682, 0.223144], 1e-5)
    close(bv.Categorical(2).centroid(predictions), [[0.75, 0.25]])
    close(bv.Categorical(2).deviance([1], [[0.9, 0.1]]), [-2 * np.log(0.1)])


def test_the_terms_of_classes_add_up_to_the_mean_deviance():
    rng, family = np.random.default_rng(0), bv.Categorical(4)
    predictions, y = rng.dirichlet(np.ones(4), (50, 9)), rng.integers(4, size=9)
    result = bv.decompose_predictions(predictions, y=y, loss=family)
    close(result.pointwise.total, -2 * np.log(predictions[:, np.arange(9), y]).mean(axis=0))


def test_draws_and_noise_are_multinomial(key):
    family, chances = bv.Categorical(4), np.array([0.2, 0, 0.7, 0.1])
    draws = family.sample(key, np.tile(chances, (20_000, 1)), weight=5)
    close(draws.sum(axis=1), 1)
    mean_agrees(draws[:, 0] * draws[:, 2], 0.8 * 0.2 * 0.7)
    mean_agrees(family.deviance(draws, chances[None]), family.noise(chances, weight=5))
    close(family.noise(chances), 2 * stats.entropy(chances))


def test_zero_one_loss_of_labels():
    result = bv.decompose_predictions([[0, 0], [0, 0], [1, 1]], y=[0, 1], loss=bv.ZeroOne())
    figures = result.bias2_plus_noise, result.total, result.variance, result.disagreement
    close(figures, [1 / 2, 1 / 2, 0, 1 / 3], 0, 1e-12)
    tie = bv.decompose_predictions([[2], [1], [1], [2], [0]], y=[1], loss=bv.ZeroOne())
    assert tie.bias2_plus_noise == 0
    assert "0-1 loss" in str(result)


def test_zero_one_loss_equals_mlxtend():
    seen = []

    class Recorded(tree.DecisionTreeClassifier):
        def predict(self, x):
            seen.append(super().predict(x))
            return seen[-1]

    (x, y), (test_x, test_y) = labelled(), labelled(60, seed=1)
    theirs = bias_variance_decomp(Recorded(), x, y, test_x, test_y, num_rounds=20, random_seed=0)
    ours = bv.decompose_predictions(seen, y=test_y, loss=bv.ZeroOne())
    close([ours.total, ours.bias2_plus_noise, ours.disagreement], theirs)


def test_softmax_regression_equals_scikit_learn(precision):
    (x, y), weight = labelled(classes=4), 1 + np.arange(150) % 3
    model = bv.GLM(bv.Categorical(4), penalty=2).fit(bv.Data(x, y, weight))
    theirs = linear_model.LogisticRegression(C=1 / 2, solver="newton-cholesky", tol=1e-12)
    theirs.fit(x, y, weight)
    close(model.coef, theirs.coef_, 0, 10 * precision)
    close(model.intercept, theirs.intercept_ - theirs.intercept_.mean(), 0, 10 * precision)
    close(model.predict(x), theirs.predict_proba(x), 0, 10 * precision)


@pytest.mark.thorough
def test_two_classes_are_binomial_under_every_verb(key):
    x, y = labelled(classes=2)
    frame = pd.DataFrame({"x": x[:, 0], "g": np.arange(150) % 4, "y": y})
    source = bv.Bootstrap(*bv.Data.from_frame(frame, "y ~ x + cred(g)").split(key))
    run = {"key": key, "replicates": 40}
    ours, theirs = (
        bv.decompose(bv.GLM(family, penalty=3 * times, k=5 * times), source, **run)
        for family, times in [(bv.Categorical(2), 2), (bv.Binomial(), 1)]
    )
    for name in "total", "variance", "train_error":
        close(getattr(ours, name), getattr(theirs, name), 1e-6)
    close(ours.pointwise.centroid[:, 1], theirs.pointwise.centroid, 1e-6)

    def slope(family, times):
        def risk(penalty):
            learner = bv.GLM(family, penalty=penalty * times, k=5 * times)
            return bv.risk(learner, bv.KFold(source.data), key=key)

        return jax.grad(risk)(3.0)

    close(slope(bv.Categorical(2), 2), slope(bv.Binomial(), 1), 1e-5)


def test_classes_that_separate_or_are_absent_fail(precision):
    x, y = labelled()
    x[:, 2] = (np.arange(150) < 40) & (y != 1)
    with pytest.raises(bv.FitError, match="SEPARATED"):
        bv.GLM(bv.Categorical(3)).fit(bv.Data(x, y))
    with pytest.raises(bv.FitError, match="has no rows"):
        bv.GLM(bv.Categorical(3), penalty=1).fit(bv.Data(x, 2 * (y > 0)))
    x[:, 2] = x[:, 0] - x[:, 1]
    assert bv.GLM(bv.Categorical(3)).fit(bv.Data(x.astype("f8"), y)).aliased.tolist() == [0, 0, 1]
    with pytest.raises(ValueError, match="no link for an offset"):
        bv.GLM(bv.Categorical(3)).fit(bv.Data(x.astype("f8"), y)).predict(x, offset=1)


@pytest.mark.thorough
def test_a_simulation_of_classes_adds_up(key):
    x = labelled(120)[0]
    world = bv.Simulation(lambda x: jax.nn.softmax(x), x, family=bv.Categorical(3))
    learner, run = bv.GLM(bv.Categorical(3), penalty=4), {"key": key, "replicates": 60}
    truth, fits = jax.nn.softmax(x), bv.replicate(learner, world, **run).predict(x)
    result = bv.decompose(learner, world, **run)
    close(result.total, -2 * (truth[None] * jnp.log(fits)).sum(axis=2).mean(), 1e-7)
    close(result.noise, 2 * stats.entropy(truth, axis=1).mean())
    mistakes = bv.decompose(learner, world, loss=bv.ZeroOne(), **run)
    close(mistakes.total, 1 - np.asarray(truth)[np.arange(120), fits.argmax(axis=2)].mean())
    close(mistakes.noise + mistakes.bias2 + mistakes.variance, mistakes.total)
    with pytest.raises(ValueError, match="no gradient"):
        bv.tune(learner, world, loss=bv.ZeroOne(), **run)


@pytest.mark.parametrize(
    "estimator", [tree.DecisionTreeClassifier(random_state=0), svm.LinearSVC(random_state=0)]
)
def test_scikit_learn_classifiers(estimator, key):
    source = bv.Bootstrap(bv.Data(*labelled()), bv.Data(*labelled(40, seed=1)))
    learner = bv.Sklearn(estimator)
    result = bv.decompose(learner, source, loss=bv.ZeroOne(), key=key, replicates=6)
    counts = bv.replicate(learner, source, lambda _, rows: rows.copies, key=key, replicates=6)
    x, y = labelled()
    guesses = [
        estimator.fit(x.repeat(own, 0), y.repeat(own)).predict(source.test.x)
        for own in np.asarray(counts)
    ]
    close(result.total, np.mean(np.array(guesses) != np.asarray(source.test.y)))


def test_outputs_are_summed(key):
    x, slopes = labelled(30)[0], np.array([[1.0, 0], [2, 1], [0, 3]])
    world = bv.Simulation(lambda x: x @ slopes, x)
    result = bv.decompose(bv.Ridge(5), world, key=key)
    parts = [
        bv.exact(bv.Ridge(5), bv.Simulation(lambda x, own=own: x @ own, x)) for own in slopes.T
    ]
    for name in "bias2", "variance", "total", "train_error":
        agrees(result, name, sum(getattr(part, name) for part in parts))
    assert result.pointwise.bias.shape == (30, 2)
    for learner in bv.Ridge(5), bv.Sklearn(linear_model.Ridge(5)):
        theirs = linear_model.Ridge(5).fit(x, x @ slopes)
        close(learner.fit(bv.Data(x, x @ slopes)).predict(x), theirs.predict(x))


def test_a_confident_classifier_is_scored_on_the_link_scale(key, float32):
    def train(data, key):
        return 20 + jax.random.normal(key)

    x = np.linspace(-6, 6, 12)
    source = bv.Generator(lambda key: bv.Data(x, x > 0), bv.Data(x, x > 1), family=bv.Binomial())
    learner = bv.Custom(train, lambda slope, x: slope * x, link="logit")
    result = bv.decompose(learner, source, key=key, replicates=50)
    slopes = np.asarray(bv.replicate(learner, source, key=key, replicates=50).trained, float)
    close(result.total, 2 * np.logaddexp(0, -np.outer(slopes, x * np.sign(x - 1))).mean(), 1e-5)


def test_a_link_takes_an_offset_and_integers_stay_integers(key):
    def train(data, key):
        return jnp.log(
            jnp.zeros(3).at[data.x].add(data.y) / jnp.zeros(3).at[data.x].add(jnp.exp(data.offset))
        )

    learner = bv.Custom(train, lambda table, x: table[x], link="log")
    data = bv.Data([0, 1, 2, 2], [1, 4, 3, 9], offset=np.log([1, 2, 1, 3]))
    close(learner.fit(data).predict([2, 1], offset=np.log([2, 1])), [6, 2])
    world = bv.Simulation(lambda x: 20 + x, lambda key, n: jnp.arange(n) % 3, n=9, offset=0.5)
    assert bv.decompose(learner, world, key=key, replicates=4).failed == 0
    line = bv.Custom(lambda data, key: 2.0, lambda slope, x: slope * x).fit(bv.Data([1, 2], [2, 4]))
    close(line.predict([0.25]), [0.5])
    bag = bv.Bagging(bv.Custom(lambda data, key: 2.0, lambda slope, x: slope * x), 2)
    close(bag.fit(bv.Data([1, 2], [2, 4]), key).predict([0.25]), [0.5])
    close(learner.fit(data).predict(data.x, offset=0), [1, 2, 3, 3])


def constant(shape, **keywords):
    return bv.Custom(lambda data, key: 0, lambda _, x: jnp.full((len(x), *shape), 0.4), **keywords)


@pytest.mark.parametrize(
    ("learner", "loss", "message"),
    [
        (bv.GLM(bv.Categorical(2)), None, r"between 0 and 1"),
        (constant([2], link="softmax"), None, r"between 0 and 1"),
        (constant([4], link="softmax"), bv.Categorical(3), r"shape \(20, 4\)"),
        (constant([], link="softmax"), None, r"`apply` gave shape \(20,\)"),
        (constant([3]), None, "3 numbers for each row"),
        (constant([3], link="softmax"), bv.Poisson(), "scores one number"),
    ],
)
def test_wrong_shapes_and_labels_are_named(learner, loss, message, key):
    data = bv.Data(*labelled(20))
    with pytest.raises(ValueError, match=message):
        bv.decompose(learner, bv.Bootstrap(data, data), loss=loss, key=key, replicates=2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bv.GLM(bv.Categorical(3)).fit(bv.Data([1, 2], [0, 3])), r"0 to 2 .* row 1 \(3\)"),
        (lambda: bv.GLM(bv.Categorical(2)).fit(bv.Data([1], [[0.5, 0.7]])), r"sum to 1 in row 0"),
        (lambda: bv.decompose_predictions(np.ones((2, 1, 2)), loss=bv.ZeroOne()), "sum to 1"),
        (lambda: bv.decompose_predictions([[0.5], [1]], loss=bv.ZeroOne()), "whole labels"),
        (lambda: bv.Tree().fit(bv.Data([1, 2], np.eye(2))), "one outcome for each row"),
        (lambda: bv.Tree(family=bv.Categorical(2)), "cannot be"),
        (lambda: bv.GLM(bv.ZeroOne()), "only a `loss`"),
        (lambda: bv.GLM(bv.Categorical(3), l1=1), "no `l1`"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_classifiers_scale_is_a_setting_like_any_other(key):
    data = bv.Data(x := np.linspace(-1, 1, 8), (x > 0) ^ (np.arange(8) == 6))
    learner = bv.Custom(lambda data, key, scale: scale, jnp.multiply, link="logit", scale=1.0)
    found = bv.tune(learner, bv.KFold(data, 2), "scale", key=key)
    peer = linear_model.LogisticRegression(C=np.inf, fit_intercept=False, tol=1e-9)
    close(found.learner.settings["scale"], peer.fit(x[:, None], data.y).coef_[0, 0], 1e-3)

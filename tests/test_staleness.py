"""A bare call answers for a user's function as it is now."""

import dataclasses

import jax
import jax.experimental.ode
import jax.numpy as jnp
import numpy as np
import pytest
import sklearn.linear_model
import sklearn.pipeline
import sklearn.preprocessing
from support import close

import bvjax as bv

X = np.linspace(1, 2, 12)
DATA = bv.Data(X, X**2)
WORLD = bv.Simulation(jnp.square, X, dispersion=0)


def learner_reading(role, power):
    """A learner that reads `power[0]` in one of its functions, and fits x² only if that is 2."""

    def basis(x):
        return x ** power[0]

    def train(data, key):
        return power[0] if role == "train" else jnp.zeros(())

    def apply(trained, x):
        return x ** (trained if role == "train" else power[0])

    transformer = sklearn.preprocessing.FunctionTransformer(basis)
    return {
        "basis": lambda: bv.Ridge(0, basis=basis),
        "member": lambda: bv.Bagging(bv.Ridge(0, basis=basis), 2),
        "estimator": lambda: bv.Sklearn(
            sklearn.pipeline.make_pipeline(transformer, sklearn.linear_model.LinearRegression())
        ),
    }.get(role, lambda: bv.Custom(train, apply))()


@pytest.mark.thorough
@pytest.mark.parametrize("role", ["basis", "member", "train", "apply", "estimator"])
def test_a_learner_sees_a_changed_variable(role, key, compiles_nothing):
    learner = learner_reading(role, power := np.array([-1.0]))

    def errors():
        fitted = learner.fit(DATA, key).predict(X)
        total = bv.decompose(learner, WORLD, key=key, replicates=4).total
        return np.array([np.mean((np.asarray(fitted) - X**2) ** 2), total])

    assert (errors() > 1e-3).all()
    power[0] = 2
    close(errors(), 0, atol=1e-12)
    with compiles_nothing():
        errors()


@pytest.mark.thorough
def test_every_verb_sees_it(key):
    learner = learner_reading("basis", power := [-1])

    def errors():
        predictions = bv.replicate(learner, WORLD, key=key, replicates=2).predict(X)
        found = bv.risk(learner, WORLD, key=key, replicates=2), bv.exact(learner, WORLD).total
        return np.array([*found, np.var(np.asarray(predictions) - X**2)])

    assert (errors() > 1e-3).all()
    power[0] = 2
    close(errors(), 0, atol=1e-12)


def test_keep_and_predict_see_it(key):
    def keep(model, data):
        return model.predict(np.array([at]))

    for at in (1.0, 2.0):
        close(bv.replicate(bv.Polynomial(2), WORLD, keep, key=key, replicates=2), at**2)
    model = learner_reading("apply", power := [1]).fit(DATA)
    for power[0] in (1, 3):
        close(model.predict(X), X ** power[0])


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_truths_that_differ_only_in_a_derivative_rule(kind, key):
    def slope(factor):
        if kind == "jvp":
            same = jax.custom_jvp(lambda level: level)
            same.defjvps(lambda change, *_: factor * change)
        else:
            same = jax.custom_vjp(lambda level: level)
            same.defvjp(lambda level: (level, None), lambda _, change: (factor * change,))

        def mean(level):
            world = bv.Simulation(lambda x: same(level) + 0 * x, jax.random.normal, n=4)
            return bv.risk(bv.Ridge(1e30, intercept=False), world, key=key, replicates=2)

        return jax.grad(mean)(1.0)

    close([slope(1.0), slope(3.0)], [2, 6])


def test_a_change_that_shows_only_in_longer_data():
    learner = bv.Custom(lambda data, key: data.y[:most].mean(), lambda level, x: level + 0 * x)
    for most in (6, 9):
        learner.fit(DATA.take(np.arange(4)))
        close(learner.fit(DATA).trained, np.mean(X[:most] ** 2))


def test_a_model_does_not_pair_its_coefficients_with_another_basis():
    model = learner_reading("basis", power := [2]).fit(DATA)
    power[0] = 3
    with pytest.raises(ValueError, match="changed since"):
        model.predict(X)
    power[0] = 2
    close(model.predict(X), X**2)


@dataclasses.dataclass
class Unhashable:
    def __call__(self, x):
        return x**2


@pytest.mark.parametrize(
    "basis",
    [
        Unhashable(),
        lambda x: jax.pure_callback(lambda v: v**2, x, x),
        lambda x: jax.experimental.ode.odeint(lambda z, t: x**2, 0 * x, jnp.arange(2.0))[1],
    ],
    ids=["unhashable", "callback", "odeint"],
)
def test_any_function_compiles_once(basis, compiles_nothing):
    close(bv.Ridge(0, basis=basis).fit(DATA).predict(X), X**2, 1e-6)
    with compiles_nothing():
        bv.Ridge(0, basis=basis).fit(DATA).predict(X)


def test_an_earlier_scikit_learn_model_keeps_its_fit_or_refuses():
    class Shifted(sklearn.linear_model.LinearRegression):
        def fit(self, x, y):
            return super().fit(x, y + shift)

    learner, models = bv.Sklearn(Shifted()), []
    for shift in range(40):
        models.append(learner.fit(bv.Data(X, X)))
        if shift == 1:
            close(models[0].predict(X), X)
    close(models[-1].predict(X), X + 39)
    with pytest.warns(match="has changed"), pytest.raises(ValueError, match="has changed"):
        models[0].predict(X)

    model = learner_reading("estimator", power := [2]).fit(DATA)
    power[0] = 3
    with pytest.warns(match="has changed"), pytest.raises(ValueError, match="has changed"):
        model.predict(X)

"""Factors as tables and codes, and batches of fits to them, against one dense fit at a time."""

import jax
import numpy as np
import pandas as pd
import pytest
from support import close

import bvjax as bv
from bvjax._engine import shards
from bvjax._learners import features

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("by_cell")]

SIZES = {"a": 40, "b": 30, "c": 3, "d": 2, "town": 150, "make": 90}


@pytest.fixture(scope="module")
def frame():
    rng, rows = np.random.default_rng(0), 6000
    frame = pd.DataFrame({name: rng.integers(size, size=rows) for name, size in SIZES.items()})
    frame = frame.assign(age=rng.normal(40, 9, rows), years=rng.uniform(0.5, 3, rows))
    rate = np.exp(np.sin(frame.town) / 3 + np.cos(frame.a) / 4 + frame.age / 90)
    return frame.assign(n=rng.poisson(frame.years * rate))


def data_of(frame, terms):
    return bv.Data.from_frame(frame, f"n ~ age + {terms}", exposure="years")


def assert_refits_alone(learner, data, source, key, tolerance):
    def keep(model, drawn):
        return model, drawn.weight

    models, weights = bv.replicate(learner, source, keep, key=key, replicates=5)
    for found, weight in zip(models.predict(data.x), weights, strict=True):
        close(found, learner.fit(bv.Data(data.x, data.y, weight)).predict(data.x), tolerance)
    return models


@pytest.mark.parametrize("terms", ["C(a) + C(b) + C(c):C(d)", "C(c) + cred(b) + cred(town)"])
def test_a_fit_by_codes_equals_one_by_dummies(frame, terms, precision):
    data = data_of(frame, terms)
    dummies = [np.eye(SIZES[name])[frame[name]] for name in ("b", "town") if "cred" in terms]
    x = np.column_stack([data.x, *dummies])
    penalty = 9.0 * (np.arange(x.shape[1]) >= data.x.shape[1])
    expected = bv.GLM(bv.Poisson(), penalty=penalty).fit(dense := bv.Data(x, data.y, data.weight))
    model = bv.GLM(bv.Poisson(), k=9 if dummies else None).fit(data)
    close(model.predict(frame), expected.predict(x), precision)
    errors = model.summary(data).std_error
    close(errors, expected.summary(dense).std_error[: len(errors)], 100 * precision)


@pytest.mark.parametrize(
    ("terms", "settings"),
    [
        ("C(a) + C(b) + C(c) + C(d)", {}),
        ("C(a) + C(c)", {"l1": 20}),
        ("C(c) + cred(b) + cred(town) + cred(make)", {"k": 30}),
    ],
    ids=["wide", "lasso", "several"],
)
def test_a_batch_needs_no_newton_and_equals_it(frame, terms, settings, key, precision, monkeypatch):
    monkeypatch.setattr(features, "_MOST_LEVELS_TO_EXPAND", 64)
    learner, data = bv.GLM(bv.Poisson(), **settings), data_of(frame, terms)
    models = assert_refits_alone(learner, data, bv.Bootstrap(data, data), key, max(precision, 1e-6))
    assert len(set(models.iterations.tolist())) == 1  # the count of passes that they shared


def test_a_wide_batch_finds_missing_and_separated_levels(frame, key):
    frame = frame.assign(a=np.r_[40, 41, 41, 41, frame.a[4:]], n=np.r_[1, 1, 0, 0, frame.n[4:]])
    learner, data = bv.GLM(bv.Poisson()), data_of(frame, "C(a) + C(b)")

    def keep(model, drawn):
        return model.status, model.aliased.any(), drawn.weight[:4] > 0

    status, aliased, drawn = bv.replicate(
        learner, bv.Bootstrap(data, data), keep, key=key, replicates=40
    )
    is_separated = ~drawn[:, 1] & drawn[:, 2:].any(axis=1)
    assert 3 < is_separated.sum() < 30
    close(status, np.where(is_separated, bv.Status.SEPARATED, bv.Status.OK))
    close(aliased, ~drawn[:, 0] | ~drawn[:, 1:].any(axis=1))


@pytest.mark.parametrize("name", ["l1", "penalty"])
def test_penalties_that_share_a_pass_equal_their_own_runs(frame, name, key, monkeypatch):
    monkeypatch.setattr(shards, "_LEAST_FLOATS_TO_SPLIT", 1)  # among cores too
    folds, values = bv.KFold(data_of(frame, "C(a) + C(c)"), 3), np.geomspace(300, 0.3, 11)
    learner = bv.GLM(bv.Poisson())

    def total(values):
        return bv.sweep(learner, folds, {name: values}, key=key).total

    def risk(value):
        return bv.risk(learner.replace(**{name: value}), folds, key=key)

    close(total(values), [risk(value) for value in values], 1e-8)
    close(jax.grad(lambda own: total(own)[1])(values[3:6])[1], jax.grad(risk)(values[4]), 1e-5)

"""Credibility factors, against the same model written with a dummy for every level."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from support import close

import bvjax as bv
from bvjax._learners import features

pytestmark = pytest.mark.filterwarnings("ignore:.*gets the complement")

K = {"zone": 4.0, "town": 9.0, "make": 2.0, "zone:make": 15.0}
# Small factors become columns, the largest is eliminated, and any others take conjugate gradients.
FACTORS = {"small": ["zone"], "large": ["zone", "town"], "several": list(K)}


@pytest.fixture(autouse=True)
def _few_levels_expand(monkeypatch):
    monkeypatch.setattr(features, "_MOST_LEVELS_TO_EXPAND", 64)


@pytest.fixture(scope="module")
def frame():
    rng, rows = np.random.default_rng(0), 900
    town, make = rng.integers(100, size=rows), rng.integers(70, size=rows)
    frame = pd.DataFrame({"town": town, "zone": np.array(list("abc"))[town % 3], "make": make})
    frame = frame.assign(age=rng.normal(40, 9, rows), years=rng.uniform(0.5, 3, rows))
    return frame.assign(n=rng.poisson(frame.years * np.exp(np.sin(town) / 2 + frame.age / 90)))


def both(frame, factors, **settings):
    """A learner and data with `cred` terms, and the pair that says the same with dummies."""
    terms = " + ".join(f"cred({name.replace(':', ', ')})" for name in factors)
    data = bv.Data.from_frame(frame, f"n ~ age + {terms}", exposure="years")
    cells = {name: frame.groupby(name.split(":")).ngroup().to_numpy() for name in factors}
    dummies = {name: np.eye(codes.max() + 1)[codes] for name, codes in cells.items()}
    penalty = np.concatenate([[0], *(np.full(d.shape[1], K[name]) for name, d in dummies.items())])
    l1 = np.r_[settings.get("l1", 0), 0 * penalty[1:]]
    dense = bv.Data(np.column_stack([frame.age, *dummies.values()]), data.y, data.weight)
    learner = bv.GLM(bv.Poisson(), k={name: K[name] for name in factors}, **settings)
    return learner, data, bv.GLM(bv.Poisson(), penalty=penalty, l1=l1), dense


@pytest.mark.thorough
@pytest.mark.parametrize("kind", FACTORS)
@pytest.mark.parametrize("precision", ["float64", "float32"], indirect=True)
def test_fits_equal_penalized_dummies(frame, kind, precision):
    for l1 in (0, 30, 1e5):
        learner, data, peer, dense = both(frame, FACTORS[kind], l1=l1)
        model, expected = learner.fit(data), peer.fit(dense)
        found = np.concatenate([model.coef, *(model.effects[name] for name in FACTORS[kind])])
        close(found, expected.coef, atol=10 * precision)
        close(model.predict(frame), expected.predict(dense.x), 10 * precision)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", FACTORS)
def test_summaries_equal_penalized_dummies(frame, kind):
    learner, data, peer, dense = both(frame, FACTORS[kind])
    model = learner.fit(data)
    summary, expected = model.summary(data), peer.fit(dense).summary(dense)
    close(summary.std_error, expected.std_error[:2], 1e-6)
    close(summary.df_residual, expected.df_residual, 3e-3 if kind == "several" else 1e-9)
    fisher = (frame.years * np.asarray(model.predict(frame))).groupby(frame.zone).sum()
    if kind == "small":  # otherwise the zones are parents of the towns
        close(summary.z["zone"], fisher / (fisher + 4))
    assert model.levels["zone"] == ("a", "b", "c")
    assert "cred zone: 3 levels" in repr(summary)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["large", "several"])
def test_bootstraps_and_their_gradients_equal_penalized_dummies(frame, kind, key):
    learner, data, peer, dense = both(frame, FACTORS[kind])

    def with_slope(learner, name, data):
        def variance(setting, data):
            own, source = learner.replace(**{name: setting}), bv.Bootstrap(data, data)
            return bv.decompose(own, source, key=key, replicates=6).variance

        return jax.jit(jax.value_and_grad(variance))(learner.setting(name), data)

    value, slope = with_slope(learner, "k", data)
    expected, by_column = with_slope(peer, "penalty", dense)
    close(value, expected, 1e-6)
    for name, own in slope.items():
        close(own, by_column[peer.penalty == K[name]].sum(), 1e-5)


def test_an_unseen_level_gets_the_complement(precision):
    frame = pd.DataFrame({"f": list("AABB"), "y": [1, 3, 5, 7]})
    model = bv.GLM(bv.Gaussian(), k=2).fit(bv.Data.from_frame(frame, "y ~ cred(f)"))
    close(model.predict(pl.DataFrame({"f": list("ABC")})), [3, 5, 4], precision)


def test_an_unseen_pair_of_seen_levels_gets_the_complement(frame):
    data = bv.Data.from_frame(frame, "n ~ cred(zone, town)", exposure="years")
    model = bv.GLM(bv.Poisson(), k=3).fit(data)
    assert model.levels["zone:town"][:2] == (("a", 0), ("a", 3))
    new = pd.DataFrame({"zone": ["a", "a", "z", "a"], "town": [3.0, 1, 3, 500]})
    close(
        np.log(model.predict(new)) - model.intercept,
        [model.effects["zone:town"][1], 0, 0, 0],
        atol=1e-12,
    )


@pytest.mark.thorough
@pytest.mark.parametrize("levels", [5, 300])
@pytest.mark.parametrize("k", [1e-3, 1e3, 1e12])
def test_any_k_beside_large_weights_in_float32(levels, k, float32):
    rng = np.random.default_rng(0)
    level = np.r_[np.arange(levels), np.zeros(20_000, int)]
    frame = pd.DataFrame({"f": level, "y": rng.normal(level % 3), "w": 100.0})
    model = bv.GLM(bv.Gaussian(), k=k).fit(bv.Data.from_frame(frame, "y ~ cred(f)", weight="w"))
    weight, mean = frame.groupby("f").w.sum(), frame.groupby("f").y.mean()
    z = weight / (weight + k)
    collective = np.average(mean, weights=z)
    new = pd.DataFrame({"f": np.arange(levels + 1)})
    close(model.predict(new), np.r_[z * mean + (1 - z) * collective, collective], atol=2e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("levels", [8, 200])
def test_a_tiny_k_leaves_the_complement_right_in_float32(levels, float32, key):
    level = np.arange(3000) % levels
    frame = pd.DataFrame({"f": level, "y": np.random.default_rng(0).normal(np.sin(level))})
    source = bv.KFold(bv.Data.from_frame(frame, "y ~ cred(f)"))
    models = bv.replicate(bv.GLM(bv.Gaussian(), k=1e-5), source, key=key)
    close(models.intercept, models.predict(frame[:levels]).mean(axis=1), atol=1e-5)


@pytest.mark.thorough
def test_twenty_thousand_levels_take_little_memory():
    rng, rows = np.random.default_rng(0), 400_000
    frame = pd.DataFrame({"t": rng.integers(20_000, size=rows), "x": rng.normal(size=rows)})
    frame["n"] = rng.poisson(np.exp(np.sin(frame.t) / 2))
    data, learner = bv.Data.from_frame(frame, "n ~ x + cred(t)"), bv.GLM(bv.Poisson(), k=8)
    program = jax.jit(bv.GLM.fit).lower(learner, data).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2e8
    model = program(learner, data)
    residual = (frame.n - np.asarray(model.predict(frame))).groupby(frame.t).sum()
    close(residual, 8 * model.effects["t"], atol=1e-8)


def test_terms_pick_factors(frame):
    data = bv.Data.from_frame(frame, "n ~ age + cred(zone) + cred(make)")
    learner = bv.GLM(bv.Poisson(), k={"zone": 2, "make": 5}, terms=["cred(make)"])
    alone = bv.GLM(bv.Poisson(), k=5).fit(bv.Data.from_frame(frame, "n ~ cred(make)"))
    close(learner.fit(data).predict(frame), alone.predict(frame))


def test_bad_use_is_named(frame):
    data = bv.Data.from_frame(frame, "n ~ cred(zone) + cred(town)")
    learner = bv.GLM(bv.Poisson(), k=1)
    faults = {
        r"no `k` for cred\(zone\), cred\(town\).*tune": lambda: learner.replace(k=None).fit(data),
        r"no `k` for cred\(town\)": lambda: learner.replace(k={"zone": 1}).fit(data),
        "Did you mean 'zone'": lambda: learner.replace(k={"zones": 1}).fit(data),
        "`k` must be finite and above 0": lambda: learner.replace(k=0),
        r"Ridge cannot fit cred\(zone\)": lambda: bv.Ridge().fit(data),
        "stands alone": lambda: bv.Data.from_frame(frame, "n ~ age:cred(zone)"),
        "takes column names": lambda: bv.Data.from_frame(frame, "n ~ cred(town // 2)"),
        "'zone' has no value": lambda: bv.Data.from_frame(
            frame.assign(zone=None), "n ~ cred(zone)"
        ),
        "held numbers": lambda: learner.fit(data).predict(frame.astype({"town": str})),
        "must be a frame": lambda: learner.fit(data).predict(jnp.zeros((3, 0))),
    }
    for message, fault in faults.items():
        with pytest.raises(ValueError, match=message):
            fault()


def test_a_warning_points_at_the_callers_line():
    frame = pd.DataFrame({"a": ["p", "q"] * 10, "y": np.arange(20.0)})
    model = bv.GLM(bv.Gaussian(), k=1).fit(bv.Data.from_frame(frame, "y ~ cred(a)"))
    with pytest.warns(UserWarning, match="1 new level") as caught:
        model.predict(pd.DataFrame({"a": ["r"]}))
    assert [own.filename for own in caught] == [__file__]

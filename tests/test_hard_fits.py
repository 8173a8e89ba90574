"""Fits on data that defeats the usual solvers: right, or else a status that says so."""

import collections

import hard
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import close

import bvjax as bv

POISSON = bv.GLM(bv.Poisson())
LEAST_SQUARES = {"glm": bv.GLM(bv.Gaussian()), "ridge": bv.Ridge(0)}


@jax.jit
def fit(learner, x, y, weight):
    model = learner.fit(bv.Data(x, y, weight))
    return model.status, model.intercept, model.coef, model.aliased


@pytest.mark.thorough
@pytest.mark.parametrize("name", hard.MODELS)
def test_a_fit_is_optimal_or_says_that_it_is_not(name, precision):
    seen = collections.Counter()
    for kind in hard.KINDS:
        for seed in range(60):
            *arrays, l2, l1 = problem = hard.problem(seed, kind, name)
            learner = hard.MODELS[name][0].replace(penalty=l2, l1=l1)
            status, *found = map(np.asarray, fit(learner, *arrays))
            seen[bv.Status(status)] += 1
            if status == bv.Status.OK:
                distance = hard.distance_from_optimum(name, *found, *problem)
                assert distance < (1e-7 if precision < 1e-6 else 2e-3), (kind, seed)
            if status == bv.Status.SEPARATED:
                assert hard.is_separable(name, *problem), (kind, seed)
    assert seen[bv.Status.OK] + seen[bv.Status.SEPARATED] >= (238 if precision < 1e-6 else 220)


@pytest.mark.parametrize("name", ["gaussian", "poisson", "gamma", "logit"])
@given(seed=st.integers(0, 10**6))
def test_order_scale_repeats_and_empty_rows_change_nothing(name, seed):
    x, y, _, l2, l1 = hard.problem(seed, "near-collinear", name)
    rng = np.random.default_rng(seed)
    x[:, 3], l2 = rng.normal(size=len(x)), l2 + 0.1 * x.var(axis=0)
    learner, scale = hard.MODELS[name][0], 10.0 ** rng.integers(-12, 13, hard.COLUMNS)
    copies = np.bincount(rng.integers(hard.ROWS, size=hard.ROWS), minlength=hard.ROWS)
    rows = rng.permutation(np.repeat(np.arange(hard.ROWS), copies))
    x[copies == 0], y[copies == 0] = np.nan, -1e30

    weighted = fit(learner.replace(penalty=l2, l1=l1), x, y, copies.astype(float))
    rescaled = learner.replace(penalty=l2 * scale**2, l1=l1 * scale)
    repeated = fit(rescaled, x[rows] * scale, y[rows], np.ones(hard.ROWS))
    assert weighted[0] == repeated[0] == bv.Status.OK
    close(np.r_[repeated[1], repeated[2] * scale], np.r_[weighted[1], weighted[2]], 1e-7, 1e-12)


@pytest.mark.thorough
@pytest.mark.parametrize("rare", ["a", "b", "c"])
def test_a_tiny_rate_is_not_separation(rare, precision):
    rate = 1e-20 if precision < 1e-6 else 1e-8
    frame = pd.DataFrame({"f": list("aabbcc"), "y": [2.0, 4, 1, 3, 5, 3]})
    frame.loc[frame.f == rare, "y"] = [0, 2 * rate]
    model = POISSON.fit(bv.Data.from_frame(frame, "y ~ f"))
    close(model.predict(frame), frame.groupby("f").y.transform("mean"), 10 * precision)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("empty", "named"),
    [("a", r"f\[a\] \(the base level\)"), ("b", r"f\[T.b\]"), ("bd", r"f\[T.b\], f\[T.d\]")],
)
def test_the_separated_levels_are_named(empty, named, precision):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"f": rng.choice(list("abcd"), 200), "x": rng.normal(50, 9, 200)})
    frame["y"] = rng.poisson(2, 200) * ~frame.f.isin(list(empty))
    with pytest.raises(bv.FitError, match=rf"SEPARATED.*Columns: {named}\. .*cred\(\)"):
        POISSON.fit(bv.Data.from_frame(frame, "y ~ x + f"))


@pytest.mark.thorough
@pytest.mark.parametrize("rows", [5, 40_000])
@pytest.mark.parametrize("name", LEAST_SQUARES)
def test_a_quadratic_in_calendar_years(name, rows, precision):
    learner, year = LEAST_SQUARES[name], 2020.0 + np.arange(rows) % 5
    frame = pd.DataFrame({"year": year, "y": (year - 2022) ** 2})
    model = learner.fit(bv.Data.from_frame(frame, "y ~ year + I(year**2)"))
    close(model.predict(pd.DataFrame({"year": [2025]})), 9, 5 * precision)
    raw = learner.fit(bv.Data(np.c_[year, year**2], frame.y))
    close(raw.predict([[2025, 2025**2]]), 9, 5 * precision)
    collinear = learner.fit(bv.Data(np.c_[year, 3 * year], year))
    close(collinear.coef @ np.array([1, 3]), 1, precision)


@pytest.mark.thorough
@pytest.mark.parametrize("name", LEAST_SQUARES)
def test_what_float32_cannot_resolve_is_refused(name, float32):
    rng = np.random.default_rng(0)
    latitude, y = rng.uniform(45, 45.1, 500), rng.normal(size=500)
    with pytest.raises(bv.FitError, match=r"ILL_CONDITIONED.*x1.*float64"):
        LEAST_SQUARES[name].fit(bv.Data(np.c_[latitude, latitude**2], y))
    year = rng.integers(2005, 2021, 500).astype(float)
    with pytest.raises(bv.FitError, match="ILL_CONDITIONED"):
        LEAST_SQUARES[name].fit(bv.Data(np.c_[year, year**2, year**3], y))
    frame = pd.DataFrame({"t": 2020 + np.arange(500) % 5, "stamp": 1.7e9 + np.arange(500), "y": y})
    with pytest.raises(ValueError, match=r"t \*\* 3.*float32 cannot tell"):
        bv.Data.from_frame(frame, "y ~ t + I(t**2) + I(t**3)")
    with pytest.raises(ValueError, match=r"'stamp' varies too little.*center"):
        LEAST_SQUARES[name].replace(basis=jnp.log).fit(bv.Data.from_frame(frame, "y ~ stamp"))


@pytest.mark.thorough
@pytest.mark.parametrize("shape", [(200, 40), (30, 60), (9000, 40)], ids=["small", "wide", "tall"])
def test_ridge_stands_columns_of_any_size_in_float32(shape, float32):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=shape) * 10 ** rng.uniform(-4, 5, shape[1])).astype(np.float32)
    y, centred = rng.normal(size=len(x)), x - x.mean(axis=0, dtype=float)
    norms = np.sqrt((centred**2).sum(axis=0) + 2)
    rows, target = np.r_[centred, 2**0.5 * np.eye(shape[1])], np.r_[y, np.zeros(shape[1])]
    expected = centred @ (np.linalg.lstsq(rows / norms, target)[0] / norms) + y.mean()
    close(bv.Ridge(2).fit(bv.Data(x, y)).predict(x), expected, atol=2e-4)


@pytest.mark.parametrize("penalty", [1e-2, 1e-6])
def test_a_small_penalty_shares_a_repeated_column_evenly_in_float32(penalty, float32):
    x = np.random.default_rng(0).normal(size=(400, 2))
    y = np.random.default_rng(1).poisson(np.exp(0.3 * x[:, 0]))
    half = POISSON.fit(bv.Data(x, y)).coef[0] / 2
    close(POISSON.replace(penalty=penalty).fit(bv.Data(x[:, [0, 0, 1]], y)).coef[:2], half, 5e-3)


def test_many_columns_are_factorized_in_panels():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(400, 203)), rng.normal(size=400)
    x[:, 150] = x[:, 3] - x[:, 120]
    model = LEAST_SQUARES["glm"].fit(bv.Data(x, y))
    assert np.flatnonzero(model.aliased).tolist() == [150]
    kept = np.c_[np.ones(400), np.delete(x, 150, axis=1)]
    close(np.delete(model.coef, 150), np.linalg.lstsq(kept, y)[0][1:], atol=1e-11)


@pytest.mark.thorough
@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_a_row_far_on_the_wrong_side_still_counts_in_float32(link):
    learner = bv.GLM(bv.Binomial(), link=link)
    rows = [-1, 1, 3 if link == "cloglog" else 12], [0.1, 0.9, 0], [1e4, 1e4, 1]
    expected = learner.fit(bv.Data(*rows)).coef
    assert abs(expected / learner.fit(bv.Data(*(a[:2] for a in rows))).coef - 1) > 1e-3
    with jax.enable_x64(False):
        close(learner.replace().fit(bv.Data(*rows)).coef, expected, 1e-5)


def test_an_optimum_on_the_edge_of_the_range_is_not_converged():
    with pytest.raises(bv.FitError, match="default link"):
        POISSON.replace(link="identity").fit(bv.Data([0, 1, 2, 3], [0, 0, 1, 9]))


@pytest.mark.thorough
def test_nearly_collinear_columns_in_a_batch(precision):
    rng = np.random.default_rng(0)
    year = 2000.0 + rng.integers(0, 25, 300)
    x, outcomes = np.c_[year, year**2], rng.poisson(3 + np.sin(year / 4), (20, 300))
    batch = jax.vmap(lambda y: POISSON.fit(bv.Data(x, y)))(outcomes)
    easy = np.c_[year - 2012, (year - 2012) ** 2]
    alone = [POISSON.fit(bv.Data(easy, y)).predict(easy) for y in outcomes]
    close(batch.predict(x), alone, max(precision, 1e-7))

"""`smooth` and `ordered` terms, and penalties that are matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.interpolate import BSpline
from support import close

import bvjax as bv

GAUSSIAN = bv.GLM(bv.Gaussian())


def book(rows=300):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.uniform(0, 10, rows), "z": rng.integers(9, size=rows) ** 2})
    frame["a"], frame["g"] = 2 * rng.integers(6, size=rows), rng.choice(list("pqr"), rows)
    return frame.assign(y=np.sin(frame.x) + (frame.a > 4) + rng.normal(0, 0.3, rows))


def splines(x, df, like=None):
    like = x if like is None else like
    knots = like.min() + np.ptp(like) * np.arange(-3, df + 1) / (df - 3)
    return BSpline(knots, np.eye(df), 3)(x)


def roughness(df, order=2):
    return (differences := np.diff(np.eye(df), order, axis=0)).T @ differences


def penalized_fit(columns, penalty, y):
    return np.linalg.solve(columns.T @ columns + penalty, columns.T @ np.asarray(y))


@pytest.mark.parametrize("rows", [300, 2000])  # as a table, and as columns
def test_a_smooth_is_a_p_spline_that_goes_on_straight(rows, precision):
    frame, new = book(rows), pd.DataFrame({"x": [1.234, -6, -3, 0, 5.5]})
    model = GAUSSIAN.replace(k=3).fit(bv.Data.from_frame(frame, "y ~ smooth(x, df=12)"))
    coef = penalized_fit(splines(frame.x, 12), 3 * roughness(12), frame.y)
    close(model.predict(frame), splines(frame.x, 12) @ coef, 0, precision)
    found = np.asarray(model.predict(new))
    close(found[[0, 4]], splines(new.x[[0, 4]], 12, frame.x) @ coef, 0, precision)
    edge = splines(frame.x.min() + np.array([0, 1e-6]), 12, frame.x) @ coef
    close(found[1:4], edge[0] + np.diff(edge) * 1e6 * (new.x[1:4] - frame.x.min()), 0, 2e-4)


def test_a_map_is_a_tensor_product():
    frame = book()
    data = bv.Data.from_frame(frame, "y ~ smooth(x, z, df=6)")
    columns = np.einsum("ni,nj->nij", splines(frame.x, 6), splines(frame.z, 6)).reshape(-1, 36)
    penalty = 2 * (np.kron(roughness(6), np.eye(6)) + np.kron(np.eye(6), roughness(6)))
    model = GAUSSIAN.replace(k={"x:z": 2}).fit(data)
    close(model.predict(frame), columns @ penalized_fit(columns, penalty, frame.y), 0, 1e-9)
    close(np.asarray(data.x) @ model.coef + model.intercept, model.predict(data.x), 0, 1e-9)
    hat = columns @ np.linalg.solve(columns.T @ columns + penalty, columns.T)
    close(model.summary(data).df["smooth(x, z, df=6)"] + 1, np.trace(hat))


def test_ordered_levels_are_drawn_to_their_neighbours():
    frame = book()
    model = GAUSSIAN.replace(k=40).fit(bv.Data.from_frame(frame, "y ~ ordered(a)"))
    means = penalized_fit(np.eye(6)[frame.a // 2], 40 * roughness(6, 1), frame.y)
    assert model.levels == {"a": (0, 2, 4, 6, 8, 10)}
    close(model.intercept + model.effects["a"], means)
    close(model.predict(pd.DataFrame({"a": [-9, 2.9, 3.1, 99]})), means[[0, 1, 2, 5]])

    names = ["one", "two", "three", "four", "five", "six"]
    frame["a"] = pd.Categorical.from_codes(frame.a // 2, names)
    model = GAUSSIAN.replace(k=40).fit(bv.Data.from_frame(frame, "y ~ ordered(a)"))
    close(model.predict(pd.DataFrame({"a": names})), means)
    with pytest.raises(ValueError, match="new level"):
        model.predict(pd.DataFrame({"a": ["seven"]}))


def test_l1_fuses_levels_into_bands():
    frame = book()
    model = GAUSSIAN.replace(l1={"a": 25}).fit(bv.Data.from_frame(frame, "y ~ ordered(a)"))
    assert np.flatnonzero(np.diff(model.effects["a"])).tolist() == [2]
    low, high = (frame.y[own] for own in (frame.a <= 4, frame.a > 4))
    close(model.effects["a"][-1], high.mean() - 25 / len(high) - low.mean() - 25 / len(low))


def test_extreme_strengths_few_values_and_an_aliased_line(precision):
    frame = book()

    def fitted(formula, k):
        return GAUSSIAN.replace(k=k).fit(bv.Data.from_frame(frame, formula)).predict(frame)

    line = np.polyval(np.polyfit(frame.a, frame.y, 1), frame.a)
    close(fitted("y ~ smooth(a)", 1e15), line, 0, 100 * precision)
    close(fitted("y ~ smooth(a)", 1e-3), frame.groupby("a").y.transform("mean"), 0, 1e-4)
    close(fitted("y ~ a + smooth(a)", 5), fitted("y ~ smooth(a)", 5), 0, precision)


@pytest.mark.thorough
def test_curves_mix_with_other_terms_in_a_batch(key, by_cell):
    frame = book(1400).assign(y=lambda own: np.round(np.exp(own.y)), x=lambda own: own.x.round(1))
    data = bv.Data.from_frame(frame, "y ~ z + smooth(x) + ordered(a) + cred(g)")
    learner = bv.GLM(bv.Poisson(), penalty=9e4, k={"x": 2, "a": 30, "g": 7})
    models, weights = bv.replicate(
        learner, bv.Bootstrap(data, data), lambda m, d: (m, d.weight), key=key, replicates=3
    )
    x = np.c_[np.asarray(data.x), np.eye(3)[frame.g.factorize(sort=True)[0]]]
    penalty = np.r_[9e4, 2 * np.linalg.eigvalsh(roughness(20))[1:].clip(0), [30] * 5, [7] * 3]
    dense = bv.GLM(bv.Poisson(), penalty=penalty).fit(bv.Data(x, frame.y, weights[2]))
    close(models.predict(data.x)[2], dense.predict(x), 1e-6)
    fewer = bv.compare(
        {"one": bv.GLM(bv.Poisson(), k=2, terms=["smooth( x )"])}, bv.KFold(data), key=key
    )
    alone = bv.KFold(bv.Data.from_frame(frame, "y ~ smooth(x)"))
    close(fewer.total[0], bv.decompose(bv.GLM(bv.Poisson(), k=2), alone, key=key).total, 1e-7)


def test_rows_of_weight_zero_do_not_shape_a_curve():
    frame = book().assign(w=1.0)
    junk = pd.DataFrame({"x": [np.nan, 1e30, 50], "a": [1, np.nan, 7], "y": 0.0, "w": 0.0})
    first, second = (
        GAUSSIAN.replace(k=2).fit(bv.Data.from_frame(own, "y ~ smooth(x) + ordered(a)", weight="w"))
        for own in (frame, pd.concat([frame, junk]))
    )
    close(second.predict(frame), first.predict(frame))


@pytest.mark.parametrize(
    ("terms", "settings", "message"),
    [
        ("smooth(x) + ordered(x)", {}, "only one k"),
        ("smooth(x, z) + cred(z, x)", {}, "only one k"),
        ("a + ordered(a)", {}, "already holds"),
        ("smooth(x, df=3)", {}, "at least 4"),
        ("smooth(np.log(x))", {}, "takes column names"),
        ("smooth(x):g", {}, "stands alone"),
        ("smooth(one)", {}, "constant"),
        ("ordered(one)", {}, "constant"),
        ("smooth(g)", {}, "must hold numbers"),
        ("ordered(g)", {}, "does not say its order"),
        ("smooth(x, z, df=99)", {}, "limits"),
        ("smooth(x)", {"k": None}, r"no `k` for smooth\(x\)"),
        ("smooth(x)", {"k": 0}, "above 0"),
        ("smooth(x)", {"k": np.inf}, "finite"),
        ("smooth(x)", {"penalty": 1}, "only plain columns"),
        ("smooth(x)", {"l1": {"x": 1}}, "no ordinary term"),
        ("smooth(x)", {"intercept": False}, "needs the intercept"),
        ("x + z", {"k": None, "penalty": np.eye(2)}, "for raw arrays"),
        ("x", {"penalty": [[1, 1], [0, 1]]}, "not symmetric"),
        ("x", {"penalty": [[1, 2], [2, 1]]}, "not positive semi-definite"),
        ("x", {"penalty": [[1, 2]]}, "square"),
        ("x", {"penalty": np.eye(2), "l1": 1}, "cannot go with `l1`"),
    ],
)
def test_mistakes_are_named(terms, settings, message):
    with pytest.raises(ValueError, match=message):
        data = bv.Data.from_frame(book().assign(one=1), f"y ~ {terms}")
        GAUSSIAN.replace(**{"k": 1} | settings).fit(data)


@pytest.mark.parametrize("multiple", [0.5, 1e9])
def test_a_matrix_on_splines_beside_the_intercept(multiple, precision):
    frame = book()
    x = np.c_[1e3 * frame.z, splines(frame.x, 15)]
    penalty = np.pad(multiple * roughness(15), (1, 0))
    model = GAUSSIAN.replace(penalty=penalty).fit(bv.Data(x, frame.y))
    expected = x @ penalized_fit(x, penalty, frame.y)
    close(model.predict(x), expected, 0, max(3 * precision, 1e-14 * multiple))
    close(x @ model.coef + model.intercept, expected, 0, max(3 * precision, 1e-14 * multiple))
    assert np.flatnonzero(model.aliased).tolist() == [15]


@pytest.mark.thorough
def test_gradients_reach_a_matrix_and_a_traced_fault_is_invalid():
    frame = book(60)
    x, y = splines(frame.x, 6), frame.y.to_numpy()

    def ours(penalty):
        model = bv.GLM(bv.Gaussian(), penalty=penalty, intercept=False).fit(bv.Data(x, y))
        return jnp.sum(model.coef**3), model.status

    def closed(penalty):
        return jnp.sum(jnp.linalg.solve(x.T @ x + (penalty + penalty.T) / 2, x.T @ y) ** 3)

    slope, penalty = jax.jit(jax.grad(ours, has_aux=True)), roughness(6)
    close(slope(penalty)[0], jax.grad(closed)(penalty), 1e-7)
    bent = jax.jit(jax.hessian(lambda t: ours(penalty + t * np.eye(6))[0]))(0.0)
    close(bent, jax.hessian(lambda t: closed(penalty + t * np.eye(6)))(0.0), 1e-7)
    assert slope(-penalty)[1] == slope(np.triu(penalty))[1] == bv.Status.INVALID

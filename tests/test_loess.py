import jax
import numpy as np
import pandas as pd
import pytest
from support import close
from test_reference import entries

import bvjax as bv


@pytest.mark.thorough
@pytest.mark.parametrize("number", range(11))
def test_fits_equal_rs(data_folder, number, precision):
    entry = entries(data_folder, "loess")[number]
    frame = pd.read_csv(data_folder / entry["data_file"])
    y, x = (frame[name] for name in entry["formula"].split(" ~ "))
    learner = bv.Loess(entry["span"], degree=entry["degree"], robust=entry["family"] == "symmetric")
    found = learner.fit(bv.Data(x, y)).predict(np.r_[x, entry["grid"]])
    close(
        found, entry["fitted"] + entry["grid_fit"], *[(1e-7, 1e-9), (1e-4, 5e-3)][precision > 1e-6]
    )


@pytest.mark.thorough
@pytest.mark.parametrize("span", [0.02, 0.3, 4])
def test_narrow_and_wide_windows_equal_weighted_least_squares(span, precision):
    rng = np.random.default_rng(0)
    x = rng.lognormal(size=400).astype(np.float32).astype(float)
    y, weight = np.sin(x) + rng.normal(size=400), rng.uniform(1, 9, 400)

    def local(point):
        radius = (
            np.sort(np.abs(x - point))[min(int(400 * span + 1e-5), 400) - 1] * max(span, 1) ** 0.5
        )
        near = weight * np.maximum(1 - np.abs((x - point) / radius) ** 3, 0) ** 3
        return np.polyfit(x - point, y, 2, w=np.sqrt(near))[-1]

    found = bv.Loess(span).fit(bv.Data(x, y, weight)).predict(x[:60])
    close(found, [local(point) for point in x[:60]], atol=10 * precision)


@pytest.mark.thorough
@pytest.mark.parametrize("span", [0.03, 0.5])
def test_a_batch_of_outcomes_shares_its_windows(span, precision):
    rng = np.random.default_rng(0)
    x, outcomes = rng.uniform(size=300), rng.normal(size=(5, 300))

    def fitted(y):
        return bv.Loess(span).fit(bv.Data(x, y)).predict(x)

    close(jax.vmap(fitted)(outcomes), [fitted(y) for y in outcomes], atol=10 * precision)


@pytest.mark.thorough
@pytest.mark.parametrize("span", [0.03, 1.5])
def test_gradients_equal_finite_differences(span):
    (x, y, dx, dy) = np.random.default_rng(0).normal(size=(4, 300))

    def along(step):
        model = bv.Loess(span + step / 100).fit(bv.Data(x + step * dx, y + step * dy))
        return (model.predict(x[:50] + step) ** 2).sum()

    close(jax.grad(along)(0.0), (along(1e-7) - along(-1e-7)) / 2e-7, 1e-5)


@pytest.mark.thorough
def test_a_window_of_no_width_averages_its_ties(precision):
    x, y = np.array([0, 0, 0, 1, 2, 3]), np.array([1, 2, 6, 4, 5, 6])
    for seed in range(4):
        order = np.random.default_rng(seed).permutation(6)
        close(bv.Loess(0.5).fit(bv.Data(x[order], y[order])).predict([0]), 3, precision)


@pytest.mark.thorough
def test_exact_has_the_variance_of_the_smoother():
    x = np.linspace(0, 1, 25) ** 2
    smoother = jax.vmap(lambda y: bv.Loess(0.4).fit(bv.Data(x, y)).predict(x))(np.eye(25))
    close(bv.exact(bv.Loess(0.4), bv.Simulation(abs, x)).pointwise.variance, (smoother**2).sum(0))


def test_bad_use_is_named(key):
    data = bv.Data(np.arange(9), np.arange(9))
    with pytest.raises(ValueError, match="holds none of 9 rows"):
        bv.Loess(0.1).fit(data)
    with pytest.raises(ValueError, match="0, 1 or 2"):
        bv.Loess(degree=3)
    with pytest.raises(ValueError, match=r"`span` has no gradient.*sweep"):
        bv.tune(bv.Loess(), bv.KFold(data), "span", key=key)

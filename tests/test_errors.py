"""Each ± covers the truth, and no impossible figure is given."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import sklearn.linear_model
from support import close

import bvjax as bv
from benchmarks import coverage

TRIALS = 200


def covers(share, least):
    assert share >= least - 3 * np.sqrt(least * (1 - least) / TRIALS)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("world", "noise", "least"), [("200 × 10", "normal", 0.93), ("mean of 500", "skewed", 0.78)]
)
def test_a_bootstraps_errors_cover(world, noise, least):
    found = coverage.bootstrap(coverage.WORLDS[world], coverage.NOISES[noise], TRIALS)
    for name in ("variance", "bias2_plus_noise", "total", "train_error"):
        covers(found[name], max(least, 0.85 * (name == "variance")))


@pytest.mark.thorough
def test_those_of_folds_cover():
    for share in coverage.folds(coverage.WORLDS["200 × 10"], coverage.normal, TRIALS).values():
        covers(share, 0.93)


@pytest.mark.thorough
def test_those_of_a_design_whose_rows_depend_on_each_other_cover():
    covers(coverage.simulation(coverage.autoregressive, coverage.normal, TRIALS)["total"], 0.93)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["Poisson", "Poisson, k too large", "Credibility"])
def test_the_intervals_of_levels_cover(kind):
    assert 0.88 < coverage.intervals(kind, coverage.skewed, 80)["a level's interval"] < 0.99


def wide(columns):
    x = (rng := np.random.default_rng(0)).normal(size=(2, 100, columns))
    return bv.Bootstrap(*(bv.Data(own, rng.normal(size=100)) for own in x))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("learner", "columns"),
    [(bv.GLM(bv.Gaussian()), 40), (bv.Sklearn(sklearn.linear_model.LinearRegression()), 50)],
    ids=["counted", "impossible"],
)
def test_a_bootstrap_of_too_many_parameters_gives_only_the_total(learner, columns, key):
    with pytest.warns(RuntimeWarning, match="from_model"):
        result = bv.decompose(learner, source := wide(columns), key=key, replicates=50)
    assert np.isnan([result.variance, result.bias2_plus_noise, result.se.variance]).all()
    fitted = learner.fit(source.data).predict(source.test.x)
    close(result.total, np.mean((fitted - source.test.y) ** 2))
    assert "from_model" in repr(result)


@pytest.mark.thorough
def test_parameters_count_as_far_as_they_are_free(key):
    with pytest.warns(RuntimeWarning, match="from_model"):
        curve = bv.sweep(bv.Ridge(), wide(50), {"penalty": [1, 500]}, key=key, replicates=50)
    assert np.isnan(curve.variance).tolist() == [True, False]


@pytest.mark.thorough
@pytest.mark.parametrize("child", ["cred(a, b)", "cred(ab)"])
def test_a_parent_is_as_credible_as_its_children_allow(child):
    cell = np.arange(4 * 3 * 12) // 12
    frame = pd.DataFrame({"a": cell // 3, "b": cell % 3, "ab": cell, "y": np.sin(cell)})
    data = bv.Data.from_frame(frame, f"y ~ {child} + cred(a)")
    name = "a:b" if "," in child else "ab"
    ratings = bv.GLM(bv.Gaussian(), k={"a": 6, name: 4}).fit(data).ratings(data)
    close(ratings["a"].z, 0.6)
    close(ratings[name].z, 0.75)
    close(ratings["a"].own, frame.groupby("a").y.mean() - frame.y.mean())


@pytest.mark.thorough
def test_the_errors_of_large_nested_factors_hold_their_overlap():
    town = np.arange(2400) // 4
    frame = pd.DataFrame({"zone": town // 8, "town": town, "y": np.sin(np.arange(2400))})
    data = bv.Data.from_frame(frame, "y ~ cred(zone) + cred(town)")
    summary = bv.GLM(bv.Gaussian(), k=1).fit(data).summary(data)
    x = np.c_[np.ones(2400), np.eye(75)[frame.zone], np.eye(600)[town]]
    variances = np.diag(np.linalg.inv(x.T @ x + np.diag(np.arange(676) > 0))) * summary.dispersion
    found = [np.mean(summary.effect_error[name] ** 2) for name in ("zone", "town")]
    close(found, [variances[1:76].mean(), variances[76:].mean()], 0.15)


def test_a_sweep_finds_the_best_on_each_source(key):
    world = bv.Simulation(jnp.sin, np.linspace(-1, 1, 10))
    over = {"dispersion": [0.001, 30], "penalty": [0.01, 1000]}
    curve = bv.sweep(bv.Ridge(), world, over, key=key, replicates=100)
    assert (curve.best, curve.best_within.tolist()) == (0, [0, 0, 3, 3])
    close(curve.vs_best, curve.total - curve.total[curve.best_within], atol=1e-12)
    noisy = bv.sweep(
        bv.Ridge(), world.replace(dispersion=30), {"penalty": [0.01, 1000]}, key=key, replicates=100
    )
    close(curve.se_vs_best[2:], noisy.se_vs_best)
    _, header, _, *rows = repr(curve).splitlines()
    assert header.endswith("vs best")
    assert [row.endswith("best") for row in rows] == [True, False, False, True]
    close(float(rows[2].split()[-3]), curve.vs_best[2], atol=curve.se_vs_best[2] / 10)


@pytest.mark.thorough
def test_a_tweedie_truth_is_like_its_data(data_folder, key):
    frame = pd.read_parquet(data_folder / "dataCar.parquet")
    data = bv.Data.from_frame(
        frame, "claimcst0 ~ veh_value + area + C(agecat)", exposure="exposure"
    )
    model = (learner := bv.GLM(family := bv.Tweedie(1.5))).fit(data)
    world, mu = bv.Simulation.from_model(model, data), model.predict(data.x)

    def figures(_, rows):
        return jnp.array([jnp.sum(rows.y > 0), rows.share @ family.deviance(rows.y, mu)])

    drawn = bv.replicate(learner, world, figures, key=key, replicates=20)
    close(drawn.mean(axis=0), figures(None, data), 0.05)


@pytest.mark.thorough
def test_a_tweedie_truths_noise_is_that_of_its_draws(key):
    rng, family = np.random.default_rng(0), bv.Tweedie(1.5)
    x, weight = rng.normal(size=600), rng.uniform(0.2, 1, 600)
    data = bv.Data(x, rng.lognormal(size=600) * (rng.random(600) < weight / 2) / weight, weight)
    model = bv.GLM(family).fit(data)
    world, mu = bv.Simulation.from_model(model, data), model.predict(x)
    y = np.asarray(bv.replicate(bv.Polynomial(0), world, lambda _, rows: rows.y, key=key))
    for loss in (family, bv.Gaussian()):
        drawn = loss.deviance(y, mu) @ data.share
        noise = bv.decompose(bv.Polynomial(0), world, key=key, replicates=2, loss=loss).noise
        assert abs(drawn.mean() - noise) < 4 * drawn.std() / 1000**0.5
    close((y > 0).mean(), np.mean(data.y > 0), 0.01)

import io

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from support import close

import bvjax as bv

GRID = np.linspace(-1, 1, 30)
WORLD = bv.Simulation(lambda x: jnp.sin(3 * x), GRID, dispersion=0.25)
KEY = jax.random.key(0)
HOSTILE = r"$\frac{<b>$_"


@pytest.fixture(autouse=True)
def _every_figure_is_labelled_and_draws():
    plt.close("all")
    yield
    for figure in map(plt.figure, plt.get_fignums()):
        assert all(ax.get_xlabel() and ax.get_ylabel() for ax in figure.axes)
        figure.savefig(io.BytesIO(), dpi=20)


@pytest.fixture(scope="module")
def degrees():
    return bv.sweep(bv.Polynomial(), WORLD, {"degree": [5, 1, 3]}, key=KEY, replicates=200)


def line(ax, label):
    (found,) = (each for each in ax.lines if each.get_label().startswith(label))
    return np.array(found.get_data(), float)


@pytest.mark.thorough
def test_tradeoff_draws_the_terms_in_order_with_bands_and_the_best(degrees):
    given, order = plt.subplots()[1], np.array([1, 2, 0])
    ax = bv.plot.tradeoff(degrees, ax=given)
    assert ax is given
    close(line(ax, "variance"), [[1, 3, 5], degrees.variance[order]])
    close(line(ax, "best")[0], degrees.settings[degrees.best]["degree"])
    top = ax.collections[0].get_paths()[0].vertices[:, 1].max()
    close(top, np.max(degrees.total + 2 * degrees.se.total))
    assert ax.get_yscale() == "log"
    assert bv.plot.tradeoff(degrees, terms=["total", "noise"]).get_yscale() == "linear"


def test_a_relative_tradeoff_has_the_paired_band(degrees):
    ax, excess = bv.plot.tradeoff(degrees, relative=True), degrees.total - degrees.total.min()
    close(np.sort(line(ax, "total")[1]), np.sort(excess))
    top = ax.collections[0].get_paths()[0].vertices[:, 1].max()
    close(top, np.max(excess + 2 * degrees.se_vs_best))


@pytest.mark.thorough
def test_names_stay_text_and_failures_are_marked():
    learners = {HOSTILE: bv.Polynomial(0), "line": bv.Polynomial(1)}
    world = bv.Simulation(lambda x: 1.1 + x, GRID)
    with pytest.warns(RuntimeWarning, match="replicates failed"):
        result = bv.compare(learners, world, loss=bv.Poisson(), key=KEY, replicates=50)
    ax = bv.plot.tradeoff(result)
    assert ax.get_xticklabels()[0].get_text() == HOSTILE.replace("$", r"\$")
    assert line(ax, "replicates failed")[0].tolist() == [1]


def test_pointwise_by_number_and_by_label(degrees):
    close(line(bv.plot.pointwise(degrees[1], -GRID), "bias²")[1], degrees.pointwise.bias2[1, ::-1])
    ax = bv.plot.pointwise(degrees[1], pd.Series(np.where(GRID < 0, "a", "b"), name=HOSTILE))
    close(
        ax.containers[0][0].get_ydata().astype(float),
        degrees.pointwise.total[1].reshape(2, -1).mean(1),
    )


def test_labels_keep_their_declared_order(degrees):
    ax = bv.plot.pointwise(
        degrees[1], pd.Categorical(["low", "high"] * 15, ["low", "none", "high"])
    )
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["low", "high"]


def test_fits_and_darts_are_those_of_decompose(degrees):
    ax = bv.plot.fits(bv.Polynomial(3), WORLD, key=KEY, curves=7)
    close(line(ax, "centroid"), [GRID, degrees.pointwise.centroid[2]])
    close(line(ax, "truth")[1], np.sin(3 * GRID))
    assert len(ax.lines) == 9
    ax = bv.plot.bullseye(bv.Polynomial(3), WORLD, key=KEY, points=(2, 9))
    close(line(ax, "single fits").mean(axis=1), degrees.pointwise.bias[2, np.array([2, 9])])


def test_credibility_moves_each_level_toward_the_complement():
    data = bv.Data([0, 0, 1, 1], [1, 3, 5, 7])
    ax = bv.plot.credibility(bv.Credibility(2).fit(data), data)
    close([line(ax, name)[1] for name in ("own", "with", "the")], [[2, 6], [2.25, 5.75], [4, 4]])


@pytest.mark.thorough
@pytest.mark.parametrize("levels", [5, 80], ids=["expanded", "coded"])
def test_a_rating_equals_the_dense_algebra(levels):
    frame = pd.DataFrame(bv.motor_portfolio(3000)).assign(
        Town=np.arange(3000) ** 2 // 7 % 997 % levels
    )
    data = bv.Data.from_frame(frame, "ClaimNb ~ DrivAge + cred(Town)", exposure="Exposure")
    model = bv.GLM(bv.Poisson(), k=6).fit(data)
    rating, dummies = model.ratings(data)["Town"], np.eye(levels)[frame.Town]
    x = np.c_[np.ones(3000), frame.DrivAge, dummies]
    expected = np.asarray(model.predict(frame) * data.weight)
    covariance = np.linalg.inv(x.T * expected @ x + np.diag([0, 0] + [6] * levels))[2:, 2:]
    contrasts, summary = np.eye(levels) - 1 / levels, model.summary(data)
    error = np.sqrt(np.diag(contrasts @ covariance @ contrasts.T))
    close(summary.effect_error["Town"], error, 1e-6)
    assert (rating.high / rating.estimate > np.exp(1.959964 * error)).all()
    close(rating.own, rating.estimate * (frame.ClaimNb @ dummies) / (expected @ dummies), 1e-7)
    close(np.sort(line(bv.plot.credibility(model, data), "with")[1]), np.sort(rating.estimate))


def test_tuning_draws_the_history():
    world = bv.Simulation(jnp.sin, np.arange(12) % 3)
    found = bv.tune(bv.Credibility(3), world, "z", key=KEY, replicates=10)
    close(line(bv.plot.tuning(found), "risk")[1], found.history)


def test_bad_use_is_named(degrees):
    rows = bv.Data(np.eye(3), [1, 2, 3])
    for call, message in [
        (lambda: bv.plot.tradeoff(degrees[0]), "bv.sweep"),
        (lambda: bv.plot.tradeoff(degrees, terms=["bias"]), "noise, bias2"),
        (lambda: bv.plot.pointwise(degrees[0], [1, 2]), "30 rows"),
        (lambda: bv.plot.fits(bv.Ridge(), bv.KFold(rows, 3), key=KEY), "one variable"),
        (lambda: bv.plot.bullseye(bv.Ridge(), bv.KFold(rows, 3), key=KEY), "known truth"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    plt.close("all")

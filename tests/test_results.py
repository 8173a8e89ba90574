import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import close, figures, regression, trees_close

import bvjax as bv

GRID = np.linspace(-1, 1, 30)
WORLD = bv.Simulation(lambda x: jnp.sin(3 * x), GRID, dispersion=0.25)
# On an even grid, whole counts would put some predictions at exactly 0.
UNEVEN = np.random.default_rng(0).uniform(-1, 1, 30)
COUNTS = bv.Simulation(lambda x: 0.4 + 0.3 * x, UNEVEN, family=bv.Poisson())


@pytest.mark.thorough
def test_a_sweep_of_degrees_equals_single_runs(key):
    curve = bv.sweep(bv.Polynomial(), WORLD, {"degree": [5, 0, 3]}, key=key)
    for setting, result in zip(curve.settings, curve, strict=True):
        trees_close(
            figures(result), figures(bv.decompose(bv.Polynomial(**setting), WORLD, key=key))
        )
    assert (curve.best, curve.best_learner.degree, len(curve)) == (2, 3, 3)
    close(curve[-1].total, curve.total[2])
    assert curve.to_frame().degree.tolist() == [5, 0, 3]


@pytest.mark.thorough
@pytest.mark.parametrize("learner", [bv.Ridge(), bv.GLM(bv.Poisson())], ids=repr)
def test_a_sweep_of_penalties_equals_single_runs(learner, key):
    x, _, y, weight = regression(bv.Poisson())
    source = bv.Bootstrap(*bv.Data(x, y, weight).split(key))
    curve = bv.sweep(learner, source, {"penalty": jnp.array([0.0, 30])}, key=key, replicates=40)
    for i, penalty in enumerate([0, 30]):
        single = bv.decompose(learner.replace(penalty=penalty), source, key=key, replicates=40)
        trees_close(figures(curve[i]), figures(single), 1e-7)
    assert curve.noise is curve.bias2 is curve.explainable is None


def test_a_grid_over_learner_and_source(key):
    curve = bv.sweep(bv.Polynomial(), WORLD, {"degree": [5, 0, 3], "dispersion": [1, 4]}, key=key)
    assert curve.settings[:2] == [{"degree": 5, "dispersion": 1}, {"degree": 5, "dispersion": 4}]
    close(curve.noise, [1, 4] * 3)
    close(curve.variance[1::2], 4 * curve.variance[::2])


@pytest.mark.thorough
def test_comparisons_are_paired(key):
    learners = {
        "<b>cubic</b>": bv.Polynomial(3),
        "ridge": bv.Ridge(),
        "quartic\x1b": bv.Polynomial(4),
    }
    result = bv.compare(learners, WORLD, key=key, replicates=30)
    losses = [
        jnp.mean(
            (
                bv.replicate(one, WORLD, key=key, replicates=30).predict(GRID)
                - np.sin(3 * GRID)[None]
            )
            ** 2,
            1,
        )
        for one in learners.values()
    ]
    close(result.explainable, np.mean(losses, axis=1))
    close(
        result.se_vs_best,
        np.std(np.array(losses) - np.array(losses[0]), axis=1, ddof=1) / np.sqrt(30),
    )
    assert result.best_learner is learners["<b>cubic</b>"]
    assert "&lt;b&gt;cubic" in result._repr_html_()
    assert "\x1b" not in repr(result)


def test_segments_equal_runs_on_their_own_points(key):
    segments = bv.decompose(bv.Polynomial(3), WORLD, key=key).by(
        np.where(GRID < 0.5, "low", "high")
    )
    alone = bv.decompose(bv.Polynomial(3), WORLD.replace(test=GRID[GRID >= 0.5]), key=key)
    assert list(segments) == ["high", "low"]
    for name in ["noise", "bias2", "variance", "total"]:
        close(getattr(segments["high"], name), getattr(alone, name))
        close(getattr(segments["high"].se, name), getattr(alone.se, name))
    with pytest.raises(ValueError, match="one label for each"):
        alone.by([1, 2])


def test_results_print_and_tabulate(key):
    result = bv.decompose(bv.Polynomial(3), WORLD, key=key)
    assert "Squared error at 30 points, 1,000 replicates" in repr(result)
    assert "<td>bias²</td>" in result._repr_html_()
    close(result.to_frame().loc["variance"], [result.variance, result.se.variance])


@pytest.mark.thorough
def test_failures_void_the_terms_and_warn_once(key):
    with pytest.warns(
        RuntimeWarning, match=r"of 200 replicates failed.*outside the range"
    ) as caught:
        result = bv.decompose(bv.Polynomial(), COUNTS, key=key, replicates=200)
    predictions = bv.replicate(bv.Polynomial(), COUNTS, key=key, replicates=200).predict(UNEVEN)
    good = predictions[(predictions > 0).all(axis=1)]
    assert len(caught) == 1
    assert 0 < result.failed == 200 - len(good)
    assert np.isnan([result.bias2, result.variance, result.total, result.se.total]).all()
    expected = bv.decompose_predictions(good, truth=0.4 + 0.3 * UNEVEN, loss=bv.Poisson())
    close(result.drop_failed().variance, expected.variance)
    close(result.drop_failed().bias2, expected.bias2)
    assert "conditional" in repr(result)
    assert f"{expected.variance:.4f}"[:5] in repr(result)


def test_a_failure_voids_the_gradient():
    variance = jax.grad(lambda g: bv.decompose_predictions(g, loss=bv.Poisson()).variance)
    assert np.isnan(jax.jit(variance)(jnp.array([1.0, 2, -1]))).any()


@pytest.mark.thorough
def test_a_setting_with_failures_is_never_best(key):
    with pytest.warns(RuntimeWarning, match=r"failed \(for degree = 1\)"):
        curve = bv.sweep(bv.Polynomial(), COUNTS.replace(weight=3), {"degree": [1, 0]}, key=key)
    assert curve.drop_failed().total.argmin() == 0
    assert curve.best == curve.drop_failed().best == 1
    assert "failed" in repr(curve)


def test_when_everything_fails(key):
    with pytest.warns(RuntimeWarning, match="3 of 3 replicates failed"):
        result = bv.decompose_predictions([np.nan] * 3, truth=1)
    assert np.isnan(result.drop_failed().variance)
    assert "nan" in repr(result)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda k: bv.sweep(bv.Polynomial(), WORLD, {"degre": [1]}, key=k),
            "Did you mean 'degree'",
        ),
        (lambda k: bv.sweep(bv.Polynomial(), WORLD, {"degree": 3}, key=k), "must be a list"),
        (lambda k: bv.sweep(bv.Polynomial(), WORLD, {"degree": []}, key=k), "one or more"),
        (lambda k: bv.decompose(WORLD, bv.Ridge(), key=k), "must be a learner"),
        (lambda k: bv.decompose(bv.Ridge(), WORLD, key=0), "`key` must be"),
        (lambda k: bv.decompose(bv.Ridge(), WORLD, key=k, replicates=1), "at least 2"),
        (lambda k: bv.decompose(bv.Ridge(), WORLD, key=k, replicates=10**10), "at most"),
        (lambda k: bv.decompose(bv.Ridge(), WORLD, key=k, chunk=0), "`chunk` must be"),
        (lambda k: bv.decompose(bv.Ridge(), WORLD, key=k, loss="poisson"), "must be a family"),
        (
            lambda k: bv.decompose(bv.Ridge(), WORLD, key=k, loss=bv.Gamma()),
            r"`truth\(x\)` must be",
        ),
        (lambda k: bv.Ridge().replace(alpha=1), "no setting 'alpha'"),
    ],
)
def test_bad_input_is_named(call, message, key):
    with pytest.raises(ValueError, match=message):
        call(key)


def test_segments_print_as_one_table():
    predictions, labels = np.arange(12.0).reshape(3, 4), ["<b>", "b", "b", "none"]
    result = bv.decompose_predictions(predictions, truth=np.zeros(4), weight=[1, 1, 1, 0])
    header, _, *rows = str(segments := result.by(labels)).splitlines()[1:6]
    assert header.split()[:3] == ["segment", "bias²", "variance"]
    assert [row.split()[0] for row in rows] == list(segments) == ["<b>", "b", "none"]
    assert "<b>" not in segments._repr_html_()
    assert jax.tree.map(lambda leaf: leaf[None], segments)["b"].variance.tolist() == [16]

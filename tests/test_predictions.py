import jax
import numpy as np
import pytest
from mlxtend.evaluate import bias_variance_decomp
from sklearn.tree import DecisionTreeRegressor
from support import close, mean_agrees

import bvjax as bv


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (bv.Poisson(), [2, 0.432791, 1]),
        (bv.Tweedie(1.5), [16 / 9, 0.476927, 0.666667]),
        (bv.Gamma(), [1.6, 0.492783, 0.446287]),
    ],
    ids=repr,
)
def test_the_terms_of_two_predictions(loss, expected, precision):
    result = bv.decompose_predictions([[1], [4]], truth=[3], loss=loss, ddof=0)
    close([result.pointwise.centroid[0], result.bias2, result.variance], expected, 3e-6)
    assert result.noise is result.total is None


def test_outcomes_alone_cannot_show_bias():
    result = bv.decompose_predictions([[10, 10], [12, 12]], y=[8, 12], ddof=0)
    close([result.bias2_plus_noise, result.variance, result.total], [5, 1, 6])
    assert result.bias2 is result.noise is result.explainable is result.pointwise.bias is None


def test_large_predictions_keep_their_variance_in_float32(float32):
    close(bv.decompose_predictions([[100001], [100002], [100003]], ddof=0).variance, 2 / 3, 1e-6)


def test_the_plug_in_rule_equals_mlxtend():
    seen = []

    class Recording(DecisionTreeRegressor):
        def predict(self, x):
            seen.append(super().predict(x))
            return seen[-1]

    x = np.random.default_rng(0).normal(size=(150, 2))
    y = x[:, 0] + np.sin(40 * x[:, 1])
    expected = bias_variance_decomp(Recording(), x[:100], y[:100], x[100:], y[100:], "mse", 40, 1)
    result = bv.decompose_predictions(seen, y=y[100:], ddof=0)
    close([result.total, result.bias2_plus_noise, result.variance], expected)


def test_the_correction_removes_the_bias_of_few_replicates(key):
    draws = 1 + 2 * jax.random.normal(key, (20_000, 4))
    results = jax.vmap(lambda g: bv.decompose_predictions(g, truth=0))(draws)
    mean_agrees(results.bias2, 1)
    mean_agrees(results.variance, 4)


def test_weights_and_dispersion():
    predictions = [[1, 0, np.nan], [3, 0, np.nan]]
    result = bv.decompose_predictions(
        predictions, truth=[2, 1, 0], weight=[1, 3, 0], dispersion=6, ddof=0
    )
    close([result.noise, result.bias2, result.variance, result.total], [3, 0.75, 0.25, 4])
    close(result.pointwise.bias, [0, -1, np.nan])


def test_standard_error_of_the_total_is_that_of_a_mean():
    predictions = np.random.default_rng(0).normal(size=(20, 3))
    result = bv.decompose_predictions(predictions, truth=0.5)
    close(
        result.se.explainable, np.mean((predictions - 0.5) ** 2, axis=1).std(ddof=1) / np.sqrt(20)
    )


@pytest.mark.thorough
def test_grouped_rows_widen_the_error_of_real_data(key):
    x, y = np.repeat(np.random.default_rng(0).normal(size=(2, 30)), 4, axis=1)
    train, learner = bv.Data(x, y), bv.Polynomial()
    squares = (y - learner.fit(train).predict(x))[::4] ** 2
    source = bv.Bootstrap(train, bv.Data(x, y, groups=np.arange(120) // 4))
    result = bv.decompose(learner, source, key=key, replicates=10)
    close([result.total, result.se.total], [squares.mean(), squares.std(ddof=1) / np.sqrt(30)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"predictions": np.ones((2, 2, 2, 2))}, "must have shape"),
        ({"predictions": [[1, 2]]}, "more than ddof=1"),
        ({"truth": [1, 2, 3]}, r"`truth` has shape \(3,\)"),
        ({"y": [1, -1], "loss": bv.Poisson()}, "`y` must be"),
        ({"truth": [1, np.nan]}, "`truth` must be finite"),
        ({"dispersion": 1}, "with `truth` alone"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        bv.decompose_predictions(**{"predictions": np.ones((3, 2))} | arguments)

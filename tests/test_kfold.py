import jax
import numpy as np
import pytest
from sklearn.linear_model import PoissonRegressor
from support import close, regression

import bvjax as bv


def held_out(source, key):
    return np.asarray(bv.replicate(bv.Polynomial(0), source, lambda _, d: d.weight, key=key)) == 0


@pytest.mark.thorough
def test_figures_equal_a_loop_of_scikit_learn_fits(key):
    x, _, y, weight = regression(bv.Poisson())
    source = bv.KFold(bv.Data(x, y, weight), 4, repeats=3)
    held = held_out(source.replace(data=bv.Data(x[:, 0], y, weight)), key)
    deviance, training = np.zeros((12, len(y))), []
    for fold, rows in enumerate(held):
        peer = PoissonRegressor(alpha=2 / weight[~rows].sum(), solver="newton-cholesky", tol=1e-12)
        each = bv.Poisson().deviance(y, peer.fit(x[~rows], y[~rows], weight[~rows]).predict(x))
        deviance[fold] = each * rows
        training.append(np.average(each[~rows], weights=weight[~rows]))
    by_repeat = deviance.reshape(3, 4, -1).sum(axis=1)
    pointwise, share = by_repeat.mean(axis=0), weight / weight.sum()

    learner = bv.GLM(bv.Poisson(), penalty=2)
    result = bv.decompose(learner, source, key=key)
    close(result.pointwise.total, pointwise, 1e-6)
    close([result.total, result.train_error], [pointwise @ share, np.mean(training)], 1e-8)
    sampling = np.sum((share * (pointwise - pointwise @ share)) ** 2) * 120 / 119
    independent = sampling + np.var(by_repeat @ share, ddof=1) / 3
    close(result.se.total**2, independent * result.total / result.train_error, 1e-6)
    close(bv.risk(learner, source, key=key), result.total)
    close(
        result.by(x[:, 0] > 0)[True].total,
        np.average(pointwise, weights=weight * (x[:, 0] > 0)),
        1e-7,
    )
    assert result.variance is result.noise is result.bias2_plus_noise is None
    assert "12 folds" in repr(result)


def test_folds_are_even_keep_groups_and_ignore_empty_rows(key):
    groups, x = np.arange(60) // 3, np.arange(60.0)
    held = held_out(bv.KFold(bv.Data(x, x, groups=groups), 4, repeats=2), key)
    assert (held.reshape(2, 4, 60).sum(axis=1) == 1).all()
    assert (held.sum(axis=1) == 15).all()
    assert (held[:, ::3] == held[:, 2::3]).all()
    assert (held[0] != held[4]).any()
    padded = bv.Data(np.r_[np.nan, x], np.r_[np.nan, x], np.r_[0, np.ones(60)])
    sources = [bv.KFold(data) for data in (bv.Data(x, x), padded)]
    close(*(bv.decompose(bv.Polynomial(0), source, key=key).total for source in sources))


def test_leaving_one_out_gives_the_press_statistic(key):
    x, _, y, _ = regression(bv.Gaussian(), rows=300, columns=1)
    source = bv.KFold(bv.Data(x, y), 300)
    curve = bv.sweep(bv.Polynomial(), source, {"degree": [0, 1, 5]}, key=key)
    for degree, result in zip([0, 1, 5], curve, strict=True):
        q = np.linalg.qr(np.vander(x[:, 0], degree + 1))[0]
        close(result.total, np.mean(((y - q @ (q.T @ y)) / (1 - np.sum(q**2, axis=1))) ** 2))
    assert 0 < curve.se_vs_best[2] < curve.se.total[2]
    close(
        jax.jit(lambda s, key: bv.risk(bv.Polynomial(5), s, key=key))(source, key), curve.total[2]
    )


@pytest.mark.thorough
def test_a_fold_that_fails_is_counted_and_can_be_dropped(key):
    x, y = np.r_[1, 1, 1, np.zeros(37)], np.r_[2, 0, 0, np.arange(37) % 3]
    learners = {"free": bv.GLM(bv.Poisson()), "shrunk": bv.GLM(bv.Poisson(), penalty=1)}
    with pytest.warns(RuntimeWarning, match="1 of 80 replicates failed.*SEPARATED"):
        result = bv.compare(learners, bv.KFold(bv.Data(x, y), 40), key=key)
    assert result.best == 1
    assert np.isnan(result.total[0])
    survivors = result.drop_failed()[0]
    close(survivors.total, np.mean(survivors.pointwise.total[1:]))
    assert "conditional" in repr(result)


def test_too_many_folds_are_refused():
    with pytest.raises(ValueError, match="only 2 groups"):
        bv.KFold(bv.Data([1, 2, 3], [1, 2, 3], groups=["a", "a", "b"]), 3)

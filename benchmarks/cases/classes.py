"""Softmax regression on scikit-learn's digits."""

import functools

import numpy as np

import bvjax as bv
from benchmarks.case import KEY, Case, agree, host_peers


def softmax(replicates):
    from sklearn.datasets import load_digits
    from sklearn.linear_model import LogisticRegression

    x, y = load_digits(return_X_y=True)
    learner, (train, test) = bv.GLM(bv.Categorical(10), penalty=1), bv.Data(x / 16, y).split(KEY)
    source = bv.Bootstrap(train, test)

    def keep(model, drawn):
        return model.predict(test.x), drawn.weight

    def peer(solver, tolerance):
        x, y, points = map(np.asarray, (train.x, train.y, test.x))
        model = LogisticRegression(solver=solver, tol=tolerance, max_iter=5000, warm_start=True)
        pooled, rng = (model.fit(x, y).coef_, model.intercept_), np.random.default_rng(0)

        def refit(weight):
            model.coef_, model.intercept_ = (own.copy() for own in pooled)
            drawn = weight > 0
            return model.fit(x[drawn], y[drawn], weight[drawn]).predict_proba(points)

        ours, drawn = bv.replicate(learner, source, keep, key=KEY, replicates=2)
        if solver != "lbfgs":
            agree(ours[0], refit(np.asarray(drawn[0], float)))
        return lambda: refit(np.bincount(rng.integers(len(y), size=len(y)), minlength=len(y))), 1

    # The default solver also stops when the objective stalls, so it is only reported.
    settings = {"newton-cg": 1e-9, "newton-cholesky": 1e-8, "(lbfgs)": 1e-7}
    peers = {name: functools.partial(peer, name.strip("()"), own) for name, own in settings.items()}
    return Case(
        lambda: bv.decompose(learner, source, key=KEY, replicates=replicates),
        replicates,
        host_peers(peers),
    )

"""GLMs on motor portfolios."""

import functools

import numpy as np

import bvjax as bv
from benchmarks import datasets
from benchmarks.case import (
    KEY,
    Case,
    agree,
    batched_peers,
    host_peers,
    model_and_weight,
)
from benchmarks.peers import by_library

FORMULA = (
    "ClaimNb ~ Area + VehPower + VehAge + DrivAge + BonusMalus + VehBrand + VehGas"
    " + np.log(Density) + Region"
)
_LEARNER = bv.GLM(bv.Poisson())


def fit():
    """Both sides start from the frame and the formula."""
    frame = datasets.french()

    def ours():
        return _LEARNER.fit(bv.Data.from_frame(frame, FORMULA, exposure="Exposure"))

    def glum():
        def run():
            return by_library.glum_fit(frame, FORMULA.split("~")[1], "ClaimNb", "Exposure").coef_

        agree(np.sort(ours().coef), np.sort(run()))
        return run, 1

    return Case(ours, 1, {"glum": glum})


def bootstrap(replicates):
    """All 678,013 rows are resampled, and a fifth of them are scored."""
    data = bv.Data.from_frame(datasets.french(), FORMULA, exposure="Exposure")
    source = bv.Bootstrap(data, data.split(KEY)[1])

    @functools.cache
    def sample():
        models, drawn = bv.replicate(_LEARNER, source, model_and_weight, key=KEY, replicates=2)
        arrays = data.x, data.y, data.weight, source.test.x, drawn[0]
        return *(np.asarray(each, float) for each in arrays), models.coef[0]

    def library(name):
        x, y, weight, test, drawn, coef = sample()
        refit, rng = by_library.warm_refits(name, x, y, weight), np.random.default_rng(0)
        agree(coef, refit(drawn).coef_)

        def resample():
            counts = np.bincount(rng.integers(len(y), size=len(y)), minlength=len(y))
            return refit(weight * counts).predict(test)

        return resample, 1

    def batched(peer, tensor, count, chunk):
        (x, y, weight, test, drawn, coef), model = sample(), _LEARNER.fit(data)
        x, test = (tensor(np.insert(each, 0, 1, axis=1)) for each in (x, test))
        y, start = tensor(y), tensor(np.append(model.intercept, model.coef))
        return (
            functools.partial(peer.bootstrap, x, y, tensor(weight), test, start, count, chunk),
            lambda: agree(coef, peer.newton(x, y, tensor(drawn), start)[1:].tolist()),
        )

    libraries = {name: functools.partial(library, name) for name in ("glum", "scikit-learn")}
    return Case(
        lambda: bv.decompose(_LEARNER, source, key=KEY, replicates=replicates),
        replicates,
        host_peers(libraries) | batched_peers(batched, len(data) * len(data.x.names), replicates),
    )


def factor_tuning(extra=""):
    """A penalty for each of five factors, against glum's one for all, on the same five folds."""
    factors = ["veh_body", "C(veh_age)", "gender", "area", "C(agecat)"]
    formula = "numclaims ~ " + extra + " + ".join(factors)
    data = bv.Data.from_frame(datasets.australian(), formula, exposure="exposure")
    learner, folds = bv.GLM(bv.Poisson(), penalty=dict.fromkeys(factors, 1)), bv.KFold(data)

    def ours():
        return bv.tune(learner, folds, key=KEY)

    def glum():
        x, y, weight = map(np.asarray, (data.x, data.y, data.weight))
        held = np.asarray(bv.replicate(learner, folds, model_and_weight, key=KEY)[1]) == 0
        penalized = np.array([name != "veh_value" for name in data.x.names], float)

        def search():
            return by_library.glum_search(x, y, weight, penalized, held)

        found = search()
        theirs = learner.replace(penalty=penalized * found.alpha_ * weight.sum())
        agree(theirs.fit(data).coef, found.coef_)
        in_folds = theirs.replace(penalty=0.8 * theirs.penalty)  # glum scales by the weight
        risks = float(ours().risk), float(bv.risk(in_folds, folds, key=KEY))
        print("  CV deviance {:.6f}, and glum's {:.6f}".format(*risks))
        assert risks[0] <= risks[1]
        return search, 1

    return Case(ours, 1, {"glum": glum})

"""Models as insurers file them: many factors, a lasso path, and boosting on a real book."""

import functools

import numpy as np

import bvjax as bv
from benchmarks import datasets
from benchmarks.case import KEY, Case, agree, batched_peers, host_peers, model_and_weight, on_cpu
from benchmarks.peers import by_library

_FILED = ["age", "car_age", "power_band", "bonus", "district", "coverage", "sex", "fuel"]
_NUMBERS = ["ageph", "bm", "power", "agec", "postcode", "diesel"]


def _data(frame, terms):
    return bv.Data.from_frame(frame, "nclaims ~ " + " + ".join(terms), exposure="expo")


def _bootstrap(learner, data, replicates, peers, dummies=None):
    """Each of the `peers` makes a refit: a function from weights to predictions.

    `dummies()` gives a design and its ridge penalties, for the batched peers on an accelerator.
    """
    rows = data.split_rows(KEY)[1]
    source = bv.Bootstrap(data, data.take(rows))

    def keep(model, drawn):
        return model.predict(source.test.x), drawn.weight

    def peer(make):
        refit, rng, weight = make(rows), np.random.default_rng(0), np.asarray(data.weight, float)
        ours, drawn = bv.replicate(learner, source, keep, key=KEY, replicates=2)
        theirs = refit(np.asarray(drawn[0], float))
        if isinstance(learner, bv.GLM):
            agree(ours[0], theirs)
        else:  # the peers round their thresholds, so only the errors can agree
            test = source.test
            errors = (test.share @ learner.loss.deviance(test.y, own) for own in (ours[0], theirs))
            np.testing.assert_allclose(*errors, rtol=0.005)

        def resample():
            counts = np.bincount(rng.integers(len(data), size=len(data)), minlength=len(data))
            return refit(weight * counts)

        return resample, 1

    def batched(peer, tensor, count, chunk):
        x, ridge = dummies()
        x, ridge = tensor(np.insert(x, 0, 1, axis=1)), tensor(np.append(0, ridge))
        y, weight = tensor(data.y), tensor(data.weight)
        cold = np.log(np.average(data.y, weights=data.weight)) * (np.arange(x.shape[1]) == 0)
        start = peer.newton(x, y, weight, tensor(cold), ridge)
        pooled = np.log(learner.fit(data).predict(source.test.x))
        work = x, y, weight, x[rows], start, count, chunk, ridge
        return functools.partial(peer.bootstrap, *work), lambda: agree(
            pooled, (x[rows] @ start).tolist()
        )

    found = host_peers({name: functools.partial(peer, make) for name, make in peers.items()})
    if dummies and not (peers and on_cpu()):
        found |= batched_peers(batched, len(data) * learner.most_parameters(data), replicates)
    return Case(
        lambda: bv.decompose(learner, source, key=KEY, replicates=replicates), replicates, found
    )


def filed_model(replicates):
    frame = datasets.belgian()
    data, x = _data(frame, map("C({})".format, _FILED)), frame[_FILED].astype("category")
    glum = functools.partial(by_library.coded_refits, x, data.y, data.weight, None)
    return _bootstrap(bv.GLM(bv.Poisson()), data, replicates, {"glum": glum})


def credibility(replicates):
    frame, k = datasets.belgian(), {"postcode": 100.0, "ageph:bm": 60.0, "power": 200.0}
    terms = ["agec", *(f"cred({name.replace(':', ', ')})" for name in k)]
    data = _data(frame, terms)
    codes = {name: frame.groupby(name.split(":")).ngroup().astype("category") for name in k}
    x = frame[["agec"]].astype(float).assign(**codes)
    ridge = np.concatenate([[0], *(np.full(codes[name].nunique(), k[name]) for name in k)])
    glum = functools.partial(by_library.coded_refits, x, data.y, data.weight, ridge)

    def dummies():
        import pandas as pd

        return pd.get_dummies(x).to_numpy("float32"), ridge

    return _bootstrap(bv.GLM(bv.Poisson(), k=k), data, replicates, {"glum": glum}, dummies)


def separating(replicates):
    """In about a sixth of the resamples, a rare body type has no claim."""
    formula = "numclaims ~ veh_value + veh_body + C(veh_age) + gender + area + C(agecat)"
    data = bv.Data.from_frame(datasets.australian(), formula, exposure="exposure")
    x = np.asarray(data.x)
    return _bootstrap(bv.GLM(bv.Poisson()), data, replicates, {}, lambda: (x, 0 * x[0]))


def boosting(replicates):
    frame = datasets.belgian().assign(diesel=lambda own: 1.0 * (own.fuel == own.fuel[0]))
    data, x = _data(frame, _NUMBERS), frame[_NUMBERS].to_numpy(float)
    names = {"scikit-learn, binned": "scikit-learn", "(LightGBM)": "LightGBM"}
    peers = {
        name: functools.partial(by_library.boosted_refits, own, x, np.asarray(data.y, float))
        for name, own in names.items()
    }
    learner = bv.Boosting(bv.Tree(4), 50, family=bv.Poisson())
    return _bootstrap(learner, data, replicates, peers)


def lasso_path():
    frame = datasets.belgian()
    factors = ["car_age", "power_band", "bonus", "coverage", "sex", "fuel"]
    data = _data(frame, ["ageph", "postcode", *map("C({})".format, factors)])
    learner, folds, l1 = bv.GLM(bv.Poisson()), bv.KFold(data), np.geomspace(300, 0.3, 30)

    def ours():
        return bv.sweep(learner, folds, {"l1": l1}, key=KEY)

    def glum():
        x = frame[["ageph", "postcode"]].astype(float).join(frame[factors].astype("category"))
        y, weight = (np.asarray(own, float) for own in (data.y, data.weight))
        held = np.asarray(bv.replicate(learner, folds, model_and_weight, key=KEY)[1]) == 0

        def path():
            return by_library.glum_path(x, y, weight, held, l1)

        np.testing.assert_allclose(ours().total, path(), atol=1e-6)
        return path, 1

    return Case(ours, 1, {"glum": glum})


def credibility_tuning():
    """A k for each of four factors, against glum's one penalty for all, on the same five folds."""
    frame, factors = datasets.swedish(), ["zon", "mcklass", "bonuskl", "kon"]
    formula = "antskad ~ agarald + fordald + " + " + ".join(map("cred({})".format, factors))
    data = bv.Data.from_frame(frame, formula, exposure="duration")
    learner, folds = bv.GLM(bv.Poisson()), bv.KFold(data)

    def ours():
        return bv.tune(learner, folds, "k", key=KEY)

    def glum():
        import pandas as pd

        dummies = pd.get_dummies(frame[factors].astype("category"))
        x = np.column_stack([frame.agarald, frame.fordald, dummies]).astype(float)
        y, weight = (np.asarray(own, float) for own in (data.y, data.weight))
        held = bv.replicate(learner.replace(k=1), folds, model_and_weight, key=KEY)[1] == 0

        def search():
            penalized = 1.0 * (np.arange(x.shape[1]) > 1)
            return by_library.glum_search(x, y, weight, penalized, np.asarray(held))

        k = (found := search()).alpha_ * weight.sum()
        agree(learner.replace(k=k).fit(data).coef, found.coef_[:2])
        assert ours().risk <= bv.risk(learner.replace(k=0.8 * k), folds, key=KEY)
        return search, 1

    return Case(ours, 1, {"glum": glum})

"""Tuning from one fit, and tuning inside every replicate."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import jax
import numpy as np

import bvjax as bv
from benchmarks import datasets
from benchmarks.case import KEY, Case, host_peers
from benchmarks.peers import by_library

_SMOOTHED = ["ageph", "bm", "power", "agec"]


def reml():
    """Both sides start from the frame, and end with the fit at the strengths that they chose."""
    frame = datasets.belgian()[[*_SMOOTHED, "postcode", "nclaims", "expo"]]
    formula = "nclaims ~ cred(postcode) + " + " + ".join(map("smooth({})".format, _SMOOTHED))

    def ours():
        data = bv.Data.from_frame(frame, formula, exposure="expo")
        return bv.tune(bv.GLM(bv.Poisson()), bv.REML(data), "k", key=KEY).learner.fit(data)

    def mgcv():
        if shutil.which("Rscript") is None:
            raise ModuleNotFoundError(name="R with mgcv")
        with tempfile.TemporaryDirectory() as folder:
            book, fitted = Path(folder, "book.csv"), Path(folder, "fitted.txt")
            frame.to_csv(book)
            command = ["Rscript", Path(by_library.__file__).with_name("bam.R"), book, fitted]
            seconds = float(
                subprocess.check_output(command, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
            )
            # bam's criterion is that of the working model, which is near the likelihood's.
            np.testing.assert_allclose(ours().predict(frame), np.loadtxt(fitted), 0.01, 1e-3)
        return seconds, 1

    return Case(ours, 1, {"mgcv's bam": mgcv})


def ridge(replicates):
    slopes, learner = np.linspace(-0.3, 0.3, 20), bv.Tuned(bv.Ridge())
    world = bv.Simulation(
        lambda x: x @ slopes, lambda key, n: jax.random.normal(key, (n, 20)), n=200
    )

    def scikit_learn():
        from sklearn.linear_model import RidgeCV

        rng, grid = np.random.default_rng(0), np.geomspace(0.1, 1e4, 30)
        test = rng.normal(size=(1000, 20))

        def draw():
            return (x := rng.normal(size=(200, 20))), x @ slopes + rng.normal(size=200)

        fine = RidgeCV(np.geomspace(0.1, 1e4, 3000)).fit(*(rows := draw()))
        np.testing.assert_allclose(learner.fit(bv.Data(*rows)).coef, fine.coef_, atol=1e-3)
        return lambda: [RidgeCV(grid).fit(*draw()).predict(test) for _ in range(50)], 50

    return Case(
        lambda: bv.decompose(learner, world, key=KEY, replicates=replicates),
        replicates,
        host_peers({"RidgeCV": scikit_learn}),
    )


def credibility(replicates):
    """One penalty for the levels of five factors, as glum can search it."""
    formula = "numclaims ~ veh_value + veh_body + C(veh_age) + gender + area + C(agecat)"
    data = bv.Data.from_frame(datasets.australian(), formula, exposure="exposure")
    learner, source = bv.Tuned(bv.GLM(bv.Poisson())), bv.Bootstrap(data, data.split(KEY)[1])

    def glum():
        x, y, weight = map(np.asarray, (data.x, data.y, data.weight))
        rng = np.random.default_rng(0)

        def resample():
            counts = np.bincount(rng.integers(len(y), size=len(y)), minlength=len(y))
            held = rng.integers(5, size=np.count_nonzero(counts)) == np.arange(5)[:, None]
            drawn = (own[counts > 0] for own in (x, y, weight * counts))
            found = by_library.glum_search(*drawn, np.ones(x.shape[1]), held)
            return found.predict(np.asarray(source.test.x))

        return resample, 1

    return Case(
        lambda: bv.decompose(learner, source, key=KEY, replicates=replicates),
        replicates,
        host_peers({"glum": glum}),
    )

"""The benchmark rows. Each checks that the answers agree, and then gives what to time."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import bvjax as bv
from benchmarks import peers

FORMULA = (
    "ClaimNb ~ Area + VehPower + VehAge + DrivAge + BonusMalus + VehBrand + VehGas"
    " + np.log(Density) + Region"
)
KEY = jax.random.key(0)


@dataclasses.dataclass
class Case:
    """`ours` runs `replicates`. `peers` runs after it, so that it has memory to itself.

    `peers()` maps each name to a function and its number of replicates. Those whose name starts
    with a bracket are reported, but the target does not refer to them.
    """

    ours: Callable
    replicates: int
    peers: Callable


def agree(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-6)


def polynomial_sweep(rows=30, degree=10, points=100, replicates=20_000):
    test = np.linspace(-1, 1, points)
    world = bv.Simulation(
        lambda x: jnp.sin(jnp.pi * x),
        lambda key, n: jax.random.uniform(key, (n,), minval=-1),
        n=rows,
        dispersion=0.25,
        test=test,
    )

    def ours():
        over = {"degree": range(1, degree + 1)}
        return bv.sweep(bv.Polynomial(), world, over, key=KEY, replicates=replicates)

    def others():
        models, data = bv.replicate(bv.Polynomial(degree), world, _both, key=KEY, replicates=8)
        theirs, _ = peers.polynomial_predictions(
            np.asarray(data.x), np.asarray(data.y), test, degree
        )
        agree(models.predict(test), theirs[:, -1])
        work = (lambda x: np.sin(np.pi * x), rows, 0.5, test, degree, replicates)
        return {"batched NumPy": (lambda: peers.numpy_polynomial_sweep(*work), replicates)}

    return Case(ours, replicates, others)


def _poisson_design(rows, columns):
    rng = np.random.default_rng(0)
    x, coef = rng.normal(size=(rows, columns)), rng.normal(size=columns) * 0.5 / columns**0.5
    with_constant = np.asfortranarray(np.c_[np.ones(rows), x])
    return x, coef, with_constant


def poisson_fits(rows, columns, replicates):
    """Fits alone, to given outcomes, under the caller's own `vmap`."""
    x, coef, design = _poisson_design(rows, columns)
    outcomes = np.random.default_rng(1).poisson(np.exp(x @ coef), (replicates, rows)).astype(float)
    learner, on_device, few = bv.GLM(bv.Poisson()), jnp.asarray(outcomes), outcomes[:200]

    def ours():
        return jax.vmap(lambda y: learner.fit(bv.Data(x, y)).coef)(on_device)

    def others():
        def loop(start=None):
            return np.array([peers.numpy_newton(design, y, start) for y in few])

        pooled = peers.numpy_newton(design, few.mean(axis=0))
        on_jax = jnp.asarray(design), jnp.asarray(few)
        agree(ours()[:200], loop()[:, 1:])
        agree(peers.vmap_newton(*on_jax), loop(pooled))
        return {
            "NumPy loop": (loop, 200),
            "(from the pooled fit)": (lambda: loop(pooled), 200),
            "(plain vmap)": (lambda: peers.vmap_newton(*on_jax), 200),
        }

    return Case(ours, replicates, others)


def poisson_study(rows, columns, replicates):
    """Drawing, fitting, predicting and summing up."""
    x, coef, design = _poisson_design(rows, columns)
    mean, learner = np.exp(x @ coef), bv.GLM(bv.Poisson())
    world = bv.Simulation(lambda x: jnp.exp(x @ coef), x, family=bv.Poisson())

    def others():
        models, data = bv.replicate(learner, world, _both, key=KEY, replicates=8)
        agree(models.coef, [peers.numpy_newton(design, y)[1:] for y in np.asarray(data.y)])
        pooled = peers.numpy_newton(design, mean)
        return {
            "NumPy loop": (lambda: peers.numpy_poisson_study(design, mean, 200), 200),
            "(from the pooled fit)": (
                lambda: peers.numpy_poisson_study(design, mean, 200, pooled),
                200,
            ),
        }

    return Case(
        lambda: bv.decompose(learner, world, key=KEY, replicates=replicates), replicates, others
    )


def _frame(name):
    import pandas as pd

    if not os.environ.get("BVJAX_DATA"):
        raise LookupError(f"set BVJAX_DATA to the folder that holds {name}")
    return pd.read_parquet(Path(os.environ["BVJAX_DATA"]) / name)


def portfolio_fit():
    """Both sides start from the frame and the formula."""
    frame = _frame("freMTPL2freq.parquet")

    def ours():
        return bv.GLM(bv.Poisson()).fit(bv.Data.from_frame(frame, FORMULA, exposure="Exposure"))

    def others():
        def glum():
            return peers.glum_fit(frame, FORMULA.split("~")[1], "ClaimNb", "Exposure").coef_

        agree(np.sort(ours().coef), np.sort(glum()))
        return {"glum": (glum, 1)}

    return Case(ours, 1, others)


def portfolio_bootstrap(replicates):
    """All 678,013 rows are resampled, and a fifth of them are scored."""
    data = bv.Data.from_frame(_frame("freMTPL2freq.parquet"), FORMULA, exposure="Exposure")
    learner, source = bv.GLM(bv.Poisson()), bv.Bootstrap(data, data.split(KEY)[1])

    def others():
        x, y, weight, test = map(np.asarray, (data.x, data.y, data.weight, source.test.x))
        models, drawn = bv.replicate(learner, source, _model_and_weight, key=KEY, replicates=2)
        rng, found = np.random.default_rng(0), {}
        for library in ["glum", "scikit-learn"]:
            refit = peers.warm_refits(library, x, y, weight)
            agree(models.coef[0], refit(np.asarray(drawn[0])).coef_)

            def resample(refit=refit):
                counts = np.bincount(rng.integers(len(y), size=len(y)), minlength=len(y))
                return refit(weight * counts).predict(test)

            found[library] = (resample, 1)
        return found

    return Case(
        lambda: bv.decompose(learner, source, key=KEY, replicates=replicates), replicates, others
    )


def territory_fit(rows):
    """One fit with a credibility factor of 20 rows a level. The peer is a tenth of the work."""
    import pandas as pd

    def fit_of(rows):
        rng = np.random.default_rng(0)
        frame = pd.DataFrame({"t": rng.integers(rows // 20, size=rows), "x": rng.normal(size=rows)})
        frame["a"], frame["y"] = (
            rng.choice(list("abcdef"), rows),
            rng.poisson(np.exp(np.sin(frame.t) / 2) / 5),
        )
        data = bv.Data.from_frame(frame, "y ~ x + a + cred(t)")
        return lambda: bv.GLM(bv.Poisson(), k=8).fit(data)

    return Case(fit_of(rows), 1, lambda: {"a tenth of it": (fit_of(rows // 10), 1)})


def factor_tuning(extra=""):
    """A penalty for each of five factors, against glum's one for all, on the same five folds."""
    factors = ["veh_body", "C(veh_age)", "gender", "area", "C(agecat)"]
    formula = "numclaims ~ " + extra + " + ".join(factors)
    data = bv.Data.from_frame(_frame("dataCar.parquet"), formula, exposure="exposure")
    learner, folds = bv.GLM(bv.Poisson(), penalty=dict.fromkeys(factors, 1)), bv.KFold(data)

    def ours():
        return bv.tune(learner, folds, key=KEY)

    def others():
        x, y, weight = map(np.asarray, (data.x, data.y, data.weight))
        held = np.asarray(bv.replicate(learner, folds, _model_and_weight, key=KEY)[1]) == 0
        penalized = np.array([name != "veh_value" for name in data.x.names], float)

        def search():
            return peers.glum_search(x, y, weight, penalized, held)

        found = search()
        theirs = learner.replace(penalty=penalized * found.alpha_ * weight.sum())
        agree(theirs.fit(data).coef, found.coef_)
        in_folds = theirs.replace(penalty=0.8 * theirs.penalty)  # glum scales by the weight
        risks = float(ours().risk), float(bv.risk(in_folds, folds, key=KEY))
        print("  CV deviance {:.6f}, and glum's {:.6f}".format(*risks))
        assert risks[0] <= risks[1]
        return {"glum": (search, 1)}

    return Case(ours, 1, others)


def risk_gradient(columns):
    """The peer here is the value alone, so 0.33 means a gradient at three times its cost."""
    x, coef, _ = _poisson_design(2000, columns)
    world = bv.Simulation(lambda x: jnp.exp(x @ coef), x, family=bv.Poisson())
    penalty = jnp.full(columns, 10.0) if columns == 100 else 10.0

    def risk(penalty):
        return bv.risk(bv.GLM(bv.Poisson(), penalty=penalty), world, key=KEY, replicates=2000)

    return Case(
        lambda: jax.grad(risk)(penalty), 2000, lambda: {"the value": (lambda: risk(penalty), 2000)}
    )


def loess_study(rows=500, points=100, replicates=2000, span=0.75):
    """Drawing, fitting, and predicting at the training and the test points."""
    test, learner = np.linspace(-0.9, 0.9, points), bv.Loess(span)
    world = bv.Simulation(
        lambda x: jnp.sin(jnp.pi * x),
        lambda key, n: jax.random.uniform(key, (n,), minval=-1),
        n=rows,
        test=test,
    )

    def others():
        models, data = bv.replicate(learner, world, _both, key=KEY, replicates=50)
        sets = list(zip(np.asarray(data.x), np.asarray(data.y), strict=True))

        def loop(surface):
            return [peers.loess(x, y, test, span, surface) for x, y in sets]

        agree(models.predict(test), loop("direct"))
        return {way: (lambda way=way: loop(way), 50) for way in ("interpolate", "direct")}

    return Case(
        lambda: bv.decompose(learner, world, key=KEY, replicates=replicates), replicates, others
    )


def tree_study(learner, estimators, replicates, rows=2000, columns=10):
    """A design each. The first of `estimators` makes the same model, which is checked."""
    test = np.random.default_rng(0).normal(size=(500, columns))
    world = bv.Simulation(
        lambda x: jnp.sin(x[:, 0]) + x[:, 1] * x[:, 2],
        lambda key, n: jax.random.normal(key, (n, columns), jnp.float32),  # as scikit-learn has it
        n=rows,
        test=test,
    )

    def others():
        models, data = bv.replicate(learner, world, _both, key=KEY, replicates=2)
        x, y = np.asarray(data.x[0]), np.asarray(data.y[0])
        found = estimators()
        if not isinstance(learner, bv.Bagging):  # whose draws differ
            agree(models.predict(x)[0], found[0].fit(x, y).predict(x))
        return {
            type(e).__name__[:20]: (lambda e=e: e.fit(x, y).predict(np.r_[x, test]), 1)
            for e in found
        }

    return Case(
        lambda: bv.decompose(learner, world, key=KEY, replicates=replicates), replicates, others
    )


def _both(model, data):
    return model, data


def _model_and_weight(model, data):
    return model, data.weight


# Each row: its work, how to build it, and the ratios that it must reach and aims for.
ROWS = {
    "B1": ("degrees 1-10, 30 random x", polynomial_sweep, 4, 10),
    "B2": ("Poisson study, 1,000×10", lambda: poisson_study(1000, 10, 10_000), 6, 15),
    "B2 fits": ("its fits, under vmap", lambda: poisson_fits(1000, 10, 10_000), 6, 15),
    "B3": ("Poisson study, 5,000×30", lambda: poisson_study(5000, 30, 4000), 12, 30),
    "B3 fits": ("its fits, under vmap", lambda: poisson_fits(5000, 30, 4000), 12, 30),
    "B5": ("freMTPL2, 200 bootstraps", lambda: portfolio_bootstrap(200), 15, 40),
    "B5 short": ("freMTPL2, 64 bootstraps", lambda: portfolio_bootstrap(64), 15, 40),
    "B5 long": ("freMTPL2, 1,000 bootstraps", lambda: portfolio_bootstrap(1000), 15, 40),
    "B6": ("freMTPL2, one fit from the frame", portfolio_fit, 1, 2),
    "B7": ("dataCar, five penalties by 5-fold CV", factor_tuning, 3, 25),
    "B7 numeric": ("with veh_value too", lambda: factor_tuning("veh_value + "), 3, 25),
    "B8": ("loess, 500 random x", loess_study, 3, 10),
    "B11": ("a tree of depth 5, 2,000×10", lambda: tree_study(bv.Tree(5), peers.trees, 400), 1, 3),
    "B11 forest": (
        "50 trees of depth 8",
        lambda: tree_study(bv.Bagging(bv.Tree(8), 50), peers.forests, 16),
        1,
        3,
    ),
    "B11 boosting": (
        "100 rounds of depth 3",
        lambda: tree_study(bv.Boosting(bv.Tree(3), 100), peers.boosters, 16),
        1,
        3,
    ),
    "territory": ("400,000 rows, 20,000 levels", lambda: territory_fit(400_000), 1 / 12, 0.1),
    "gradient 1": ("of risk in one penalty, 2,000×10", lambda: risk_gradient(10), 1 / 3, 0.5),
    "gradient 100": ("in 100 penalties, 2,000×100", lambda: risk_gradient(100), 1 / 3, 0.5),
}

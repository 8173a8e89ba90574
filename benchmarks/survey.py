"""Each learner, family and source through each interface, to show where the next gap is."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import bvjax as bv
from benchmarks.case import KEY
from benchmarks.cases.portfolios import FORMULA
from benchmarks.timing import duration, median_seconds, seconds


def _simulated(family, rows, columns=8):
    x = np.random.default_rng(0).uniform(-1, 1, (rows, columns))
    return bv.Simulation(lambda x: 0.4 * jnp.exp(x.mean(axis=1)), x, family=family)


def _glm(family, **settings):
    return lambda rows: (bv.GLM(family, penalty=1, **settings), _simulated(family, rows))


def _gaussian(learner, columns=8):
    return lambda rows: (learner, _simulated(bv.Gaussian(), rows, columns))


def _credibility(rows):
    world = bv.Simulation(jnp.sin, np.arange(rows) % (rows // 20))
    return bv.Credibility(rows // 20), world


def _portfolio(source, formula, rows):
    import pandas as pd

    frame = pd.DataFrame(bv.motor_portfolio(10 * rows)).assign(Town=lambda f: f.index % (rows // 4))
    data = bv.Data.from_frame(frame, f"ClaimNb ~ DrivAge + Area + {formula}", exposure="Exposure")
    return bv.GLM(bv.Poisson(), penalty=1, k=50), source(data)


def _bootstrap(data):
    return bv.Bootstrap(*data.split(KEY))


# Each gives a learner and a source for some number of rows.
FEATURES = {
    "Gaussian": _glm(bv.Gaussian()),
    "Poisson": _glm(bv.Poisson()),
    "Gamma": _glm(bv.Gamma()),
    "Tweedie": _glm(bv.Tweedie(1.5)),
    "InverseGaussian": _glm(bv.InverseGaussian()),
    "Binomial": _glm(bv.Binomial()),
    "NegativeBinomial": _glm(bv.NegativeBinomial(2)),
    "l1": _glm(bv.Poisson(), l1=5),
    "Polynomial": _gaussian(bv.Polynomial(5), 1),
    "Ridge": _gaussian(bv.Ridge()),
    "Loess": _gaussian(bv.Loess(), 1),
    "Tree": _gaussian(bv.Tree(4)),
    "Bagging": _gaussian(bv.Bagging(bv.Ridge(), 8)),
    "Boosting": _gaussian(bv.Boosting(bv.Tree(2), 8)),
    "Credibility": _credibility,
    "Bootstrap": functools.partial(_portfolio, _bootstrap, "cred(Region)"),
    "KFold": functools.partial(_portfolio, lambda d: bv.KFold(d, repeats=4), "cred(Region)"),
    "cred": functools.partial(_portfolio, _bootstrap, "cred(Town)"),
}
CALLS = "calls"
_SIZES = {"small": (300, 2000), "large": (7000, 200)}


def measure(name, scale):
    """Print each interface's time for one replicate, and in brackets its whole first call."""
    if name == CALLS:
        for label, run in _calls():
            first = seconds(run)
            print(f"{label}: {duration(median_seconds(run, 0.3))} ({first:.1f} s)")
        return
    for size, (rows, replicates) in _SIZES.items():
        cells = []
        for interface, (run, count) in _interfaces(
            *FEATURES[name](rows), round(replicates * scale)
        ):
            first = seconds(run)
            cells.append(
                f"{interface} {duration(median_seconds(run, 0.3) / count)} ({first:.1f} s)"
            )
        print(f"{name}, {size}: {', '.join(cells)}")


def _interfaces(learner, source, replicates):
    study = source.sampler(KEY)
    count = np.prod(study.partitions or replicates)
    run, data = {"key": KEY, "replicates": replicates}, study.draw(KEY, jnp.int32(0))
    decompose = functools.partial(bv.decompose, source=source, **run)
    risk, jitted = functools.partial(bv.risk, source=source, **run), jax.jit(decompose)
    outcomes = jax.vmap(lambda i: study.draw(KEY, i))(jnp.arange(min(replicates, 200)))
    outcomes, weights = outcomes.y, outcomes.weight

    def fit(y, weight):
        return learner.fit(bv.Data(data.x, y, weight), KEY).status

    axes, batch = (
        ((0, None), (outcomes, data.weight))
        if study.knows_truth
        else ((None, 0), (data.y, weights))
    )
    yield "fit", (lambda: learner.fit(data, KEY), 1)
    yield "bare", (lambda: decompose(learner), count)
    yield "jit", (lambda: jitted(learner), count)
    yield "vmap", (lambda: jax.vmap(fit, axes)(*batch), len(outcomes))
    if jax.tree.leaves(learner):
        yield "grad", (lambda: jax.grad(risk)(learner), count)


def _calls():
    """Whole calls that are no study of many replicates."""
    import pandas as pd

    means = jnp.asarray(np.random.default_rng(0).uniform(0.01, 0.9, 100_000))
    for family in (
        bv.Poisson(),
        bv.Gamma(),
        bv.Tweedie(1.5),
        bv.Binomial(),
        bv.NegativeBinomial(2),
    ):
        yield f"{family} noise at 100,000 means", functools.partial(family.noise, means)
    for rows in (1000, 1_000_000):
        frame = pd.DataFrame(bv.motor_portfolio(rows))
        read = functools.partial(bv.Data.from_frame, frame, FORMULA, exposure="Exposure")
        yield f"from_frame, {rows:,} rows", read
    model = bv.GLM(bv.Poisson()).fit(read())
    yield "predict from that frame", lambda: model.predict(frame)
    world, line = bv.Simulation(jnp.sin, np.linspace(-1, 1, 30)), bv.Polynomial(3)
    yield (
        "decompose, 100 replicates of 30 rows",
        lambda: bv.decompose(line, world, key=KEY, replicates=100),
    )
    yield "exact, the same", lambda: bv.exact(line, world)
    yield "tune, the same", lambda: bv.tune(bv.Ridge(), world, key=KEY, replicates=100)

"""How often each ± covers the truth: `python -m benchmarks.coverage [trials]`.

Every study is repeated on fresh data. The truth comes from a closed form, or from fits to thousands
of other data sets.
"""

import dataclasses
import functools
import sys
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import bvjax as bv

POPULATION, FITS = 20_000, 4_000


def normal(key, shape):
    return jax.random.normal(key, shape)


def skewed(key, shape):
    """Lognormal with σ = 1, as claim sizes are, moved to mean 0 and variance 1."""
    return (jnp.exp(jax.random.normal(key, shape)) - np.e**0.5) / (np.e**2 - np.e) ** 0.5


NOISES = {"normal": normal, "skewed": skewed}


@dataclasses.dataclass(frozen=True)
class World:
    """Real data that can be drawn again: a linear truth, with noise of variance 1."""

    rows: int
    design: Callable
    group_size: int = 1

    def draw(self, noise, key, rows):
        """The data, and its true means. Half of a grouped row's noise is its group's."""
        keys, size = jax.random.split(key, 3), self.group_size
        x = jnp.repeat(self.design(keys[0], rows // size), size, axis=0)
        mean = x @ jnp.linspace(0.3, 0, x.shape[1])
        shared, own = jnp.repeat(noise(keys[1], (rows // size,)), size), noise(keys[2], (rows,))
        if size == 1:
            return bv.Data(x, mean + own), mean
        return bv.Data(x, mean + (shared + own) / 2**0.5, groups=np.arange(rows) // size), mean


def columns(count):
    return lambda key, rows: jax.random.normal(key, (rows, count))


def uneven_levels(key, rows):
    shares = 1 / jnp.arange(2, 12)
    return jax.nn.one_hot(jax.random.categorical(key, jnp.log(shares), shape=(rows,)), 10)[:, 1:]


WORLDS = {
    "200 × 10": World(200, columns(10)),
    "100 × 30": World(100, columns(30)),
    "mean of 500": World(500, columns(0)),
    "1,000 rows in 10 levels": World(1000, uneven_levels),
    "100 groups of 5": World(500, columns(3), group_size=5),
}
LEARNERS = {"plain": bv.Ridge(1e-3), "shrunk": bv.Ridge(20)}


def optimized(function):
    """`jax.jit` with optimization, even under the tests, which turn it off."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 2})


def repeat(trial, trials, seed=0):
    keys = jax.random.split(jax.random.key(seed), trials)
    return jax.device_get(optimized(lambda keys: jax.lax.map(trial, keys))(keys))


def covered(value, error, truth):
    """The share of the figures given that lie within two errors of the truth."""
    is_given = np.isfinite(value) & (np.asarray(error) > 0)
    return np.mean((np.abs(value - truth) <= 2 * error)[is_given]) if is_given.any() else np.nan


def figures(result, *names):
    return {name: (getattr(result, name), getattr(result.se, name)) for name in names}


def difference(sweep):
    return sweep.total[1] - sweep.total[0], sweep.se_vs_best.max()


def true_terms(world, noise, rows):
    """The terms of the first learner, and the second's excess, on training sets of so many rows."""
    population, truth = world.draw(noise, jax.random.key(1), POPULATION)
    x = np.c_[np.ones(POPULATION), population.x]

    def fit(key):
        data = world.draw(noise, key, rows)[0]
        models = [learner.fit(data) for learner in LEARNERS.values()]
        coef = jnp.array([jnp.append(model.intercept, model.coef) for model in models])
        return coef, jnp.mean((data.y - models[0].predict(data.x)) ** 2)

    coef, train_error = repeat(fit, FITS, seed=2)
    is_rare = np.asarray(population.x[:, -1:].sum(axis=1) > 0.5)
    beta = np.linalg.lstsq(x, truth)[0]

    def mean_square(errors, points=x):
        return np.einsum("...i,ij,...j", errors, points.T @ points / max(len(points), 1), errors)

    scatter = coef[:, 0] - coef[:, 0].mean(axis=0)
    totals, variance = 1 + mean_square(coef - beta).mean(axis=0), mean_square(scatter).mean()
    found = {"total": totals[0], "variance": variance, "bias2_plus_noise": totals[0] - variance}
    found |= {"train_error": train_error.mean(), "vs_best": totals[1] - totals[0]}
    found["segment's variance"] = mean_square(scatter, x[is_rare]).mean()
    return found, lambda coef: 1 + mean_square(coef - beta)


def bootstrap(world, noise, trials):
    def trial(key):
        keys = jax.random.split(key, 3)
        train, test = (world.draw(noise, own, world.rows)[0] for own in keys[:2])
        both = bv.compare(LEARNERS, bv.Bootstrap(train, test), key=keys[2], replicates=200)
        models = [learner.fit(train) for learner in LEARNERS.values()]
        coef = jnp.array([jnp.append(model.intercept, model.coef) for model in models])
        found = figures(both[0], "variance", "bias2_plus_noise", "total", "train_error")
        return found | {"vs_best": difference(both)}, coef, both[0], test.x[:, -1:].sum(axis=1)

    (found, coef, results, last) = repeat(trial, trials)
    (truth, total_of) = true_terms(world, noise, world.rows)
    segments = (
        jax.tree.map(lambda leaf, i=i: leaf[i], results).by(last[i] > 0.5).get(True)
        for i in range(trials)
    )
    if pairs := [figures(own, "variance")["variance"] for own in segments if own is not None]:
        found["segment's variance"] = np.transpose(pairs)
    own = total_of(coef)  # a bootstrap's total is that of the fit to its own data
    truth |= {"total": own[:, 0], "vs_best": own[:, 1] - own[:, 0]}
    return {name: covered(*pair, truth[name]) for name, pair in found.items()}


def folds(world, noise, trials):
    def trial(key):
        data_key, key = jax.random.split(key)
        both = bv.compare(LEARNERS, bv.KFold(world.draw(noise, data_key, world.rows)[0]), key=key)
        return figures(both[0], "total", "train_error") | {"vs_best": difference(both)}

    truth = true_terms(world, noise, world.rows * 4 // 5)[0]
    return {name: covered(*pair, truth[name]) for name, pair in repeat(trial, trials).items()}


def autoregressive(key, n):
    def step(last, shock):
        return (new := 0.95 * last + (1 - 0.95**2) ** 0.5 * shock), new

    shocks = jax.random.normal(key, (n + 1,))
    return jax.lax.scan(step, shocks[0], shocks[1:])[1]


def simulation(x, noise, trials):
    """Skewed outcomes are exponential. Either way they are scored by squared error."""
    family = bv.Gaussian() if noise is normal else bv.Gamma()
    world = bv.Simulation(lambda x: 2 + jnp.sin(2 * x), x, n=100, family=family)
    names = ["bias2", "variance", "total", "train_error"]

    def trial(key, world=world, replicates=200):
        run = {"key": key, "replicates": replicates, "loss": bv.Gaussian()}
        both = bv.sweep(bv.Polynomial(), world, {"degree": [1, 2]}, **run)
        return figures(both[0], *names) | {"vs_best": difference(both)}

    points = jax.random.normal(jax.random.key(3), (250 * trials,)) if callable(x) else x
    large = optimized(lambda key: trial(key, world.replace(test=points), 75 * trials))
    truth = large(jax.random.key(4))
    return {name: covered(*pair, truth[name][0]) for name, pair in repeat(trial, trials).items()}


def seeds(noise, trials):
    """A mean of 10 outcomes, plus noise from the fit's key."""
    learner = bv.Custom(lambda data, key: data.y.mean() + noise(key, ()), lambda c, x: c + 0 * x)
    world = bv.Simulation(jnp.sin, jnp.zeros(10), dispersion=10)

    def trial(key):
        result = bv.decompose(learner, world, 4, key=key, replicates=200)
        return figures(result, "variance_seed", "variance_data")

    return {name: covered(*pair, 1) for name, pair in repeat(trial, trials).items()}


def predictions(noise, trials):
    def trial(key):
        keys = jax.random.split(key)
        estimates, y = 0.5 + noise(keys[0], (200, 1)) + jnp.zeros((1, 300)), noise(keys[1], (300,))
        return figures(bv.decompose_predictions(estimates, y=y), "variance", "total")

    truth = {"variance": 1, "total": 2.25}
    return {name: covered(*pair, truth[name]) for name, pair in repeat(trial, trials).items()}


def intervals(kind, noise, trials):
    """Thirty uneven levels, whose effects have deviation 0.3. Skewed counts have dispersion 3."""
    rng, rows, hits = np.random.default_rng(0), 1500, []
    level = np.r_[np.arange(30), rng.choice(30, rows - 30, p=(p := 1 / np.arange(2, 32)) / p.sum())]
    frame = pd.DataFrame({"a": level, "x": rng.normal(size=rows)})
    for trial in range(trials // 2):
        effects = rng.normal(0, 0.3, 30)
        dispersion = 3 if noise is skewed and "Poisson" in kind else 1
        eta = effects[level] + 0.2 * frame.x * (kind != "Credibility")
        if "Poisson" in kind:
            y = dispersion * rng.poisson(np.exp(eta) / dispersion)
        else:
            y = eta + np.asarray(noise(jax.random.key(trial), (rows,)))
        formula = "y ~ cred(a)" + " + x" * (kind != "Credibility")
        data = bv.Data.from_frame(frame.assign(y=y), formula)
        k = dispersion / 0.3**2 * (10 if "too large" in kind else 1)
        family = bv.Poisson() if "Poisson" in kind else bv.Gaussian()
        model = (bv.Credibility(30) if kind == "Credibility" else bv.GLM(family, k=k)).fit(data)
        rating, summary = model.ratings(data)["a"], model.summary(data)
        truth = np.exp(effects) if "Poisson" in kind else effects
        error = summary.std_error[1] * summary.overdispersion**0.5
        slope = np.nan if kind == "Credibility" else abs(summary.coef[1] - 0.2) <= 2 * error
        hits.append([np.mean((rating.low <= truth) & (truth <= rating.high)), slope])
    return dict(zip(["a level's interval", "a slope"], np.mean(hits, axis=0), strict=True))


STUDIES = {
    "Simulation, fixed design": functools.partial(simulation, np.linspace(-2, 2, 100)),
    "Simulation, AR(0.95) design": functools.partial(simulation, autoregressive),
    "Simulation with `seeds`": seeds,
    "`decompose_predictions`": predictions,
    **{f"Bootstrap, {name}": functools.partial(bootstrap, own) for name, own in WORLDS.items()},
    **{f"KFold, {name}": functools.partial(folds, own) for name, own in WORLDS.items()},
    **{
        f"Ratings, {kind}": functools.partial(intervals, kind)
        for kind in ("Gaussian", "Poisson", "Poisson, k too large", "Credibility")
    },
}


def main(trials=400, only=""):
    jax.config.update("jax_enable_x64", True)
    warnings.filterwarnings("ignore", "Resamples overstate")
    print("| Study | Coverage in %: normal / skewed noise |\n|---|---|")
    for name, study in STUDIES.items():
        if only in name:
            plain, skew = (study(noise, int(trials)) for noise in NOISES.values())
            shown = [key for key in plain if np.isfinite(plain[key])]
            cells = [f"{key} {100 * plain[key]:.0f} / {100 * skew[key]:.0f}" for key in shown]
            print(f"| {name} | {'; '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

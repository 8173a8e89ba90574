import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from support import agrees, close
from test_reference import entries

import bvjax as bv

CODES = [0, 0, 1, 1]


@pytest.mark.parametrize("method", ["unbiased", "iterative"])
def test_buhlmann_straub_on_two_levels(method, precision):
    model = bv.Credibility(3, method=method).fit(bv.Data(CODES, [1, 3, 5, 7]))
    close(model.z, [0.875, 0.875, 0], precision)
    close(model.premiums, [2.25, 5.75, 4], precision)
    close([model.within, model.between, model.collective_mean], [2, 7, 4], precision)


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["unbiased", "iterative"])
def test_a_negative_between_variance_means_no_credibility(method, precision):
    def fit(y):
        return bv.Credibility(2, method=method).fit(bv.Data(CODES, y))

    model = fit(y := jnp.array([2.0, 8, 3, 9]))
    close([model.between, *model.z, *model.premiums], [-8.5, 0, 0, 5.5, 5.5], precision)
    close(jax.jacrev(lambda y: fit(y).premiums)(y), np.full((2, 4), 0.25), precision)
    assert np.isfinite(jax.hessian(lambda y: fit(y).premiums[0])(y)).all()


@pytest.mark.parametrize("y", [[4, 4, 4, 4], [1, 1, 5, 5]], ids=["constant", "no noise"])
def test_data_without_scatter_is_reproduced(y):
    close(bv.Credibility(2).fit(bv.Data(CODES, y)).predict(CODES), y)


@pytest.mark.parametrize("number", range(4))
def test_estimates_equal_actuars(data_folder, number, precision):
    entry = [e for e in entries(data_folder, "credibility") if e["model"] != "hierarchical"][number]
    frame = pd.read_csv(data_folder / entry["data_file"])
    if entry["data_file"] == "WorkersComp.csv":
        rows = pd.factorize(frame.CL, sort=True)[0], frame.LOSS / frame.PR, frame.PR
    else:
        ratios, weights = (
            frame.filter(like=name).to_numpy().ravel() for name in ("ratio", "weight")
        )
        rows = np.repeat(np.arange(5), 12), ratios, weights if entry["weighted"] else None
    model = bv.Credibility(len(entry["Z"]), method=entry["method"]).fit(bv.Data(*rows))
    found = [model.collective_mean, model.within, model.between, model.z, model.premiums]
    names = ["collective_mean", "within_variance", "between_variance", "Z", "premiums"]
    for value, name in zip(found, names, strict=True):
        close(value, entry[name], max(precision, 1e-6))


@pytest.mark.thorough
@pytest.mark.parametrize("levels", [4, 90])
def test_k_is_a_gaussian_cred_factor(levels):
    rng = np.random.default_rng(0)
    level = np.r_[np.arange(levels), rng.integers(levels, size=200)]
    frame = pd.DataFrame(
        {"f": level, "y": rng.normal(level % 3), "w": rng.uniform(1, 9, len(level))}
    )
    data = bv.Data.from_frame(frame, "y ~ cred(f)", weight="w")
    new = pd.DataFrame({"f": [0, 3, -1]})
    glm, model = bv.GLM(bv.Gaussian(), k=7).fit(data), bv.Credibility(levels, k=7).fit(data)
    close(model.predict(new), glm.predict(new))
    close(model.z, glm.summary(data).z["f"])
    close(model.summary(data).df_residual, glm.summary(data).df_residual)


def test_a_given_z_shrinks_toward_the_weighted_mean():
    data = bv.Data([0, 1, 1], [10, 1, 3], [1, 2, 2])
    close(bv.Credibility(3, z=0.25).fit(data).premiums, [5.2, 3.2, 3.6])
    close(bv.Credibility(3, z=[1, 0, 1]).fit(data).premiums, [10, 3.6, 3.6])


def test_a_resample_is_fitted_as_its_repeated_rows(key):
    rng = np.random.default_rng(0)
    x = rng.integers(20, size=100)
    y, weight, learner = rng.normal(x % 4), rng.uniform(1, 3, 100), bv.Credibility(20)
    source = bv.Bootstrap(data := bv.Data(x, y, weight), data)
    models, count = bv.replicate(learner, source, lambda m, d: (m, d.count), key=key, replicates=2)
    repeated = learner.fit(data.take(np.repeat(np.arange(100), count[0].astype(int))))
    close([models.within[0], *models.premiums[0]], [repeated.within, *repeated.premiums])


def test_the_papers_best_z_by_gradient_descent():
    n, k, optimizer, z = 10, 4, optax.sgd(0.2), 0.1
    slope = jax.jit(jax.grad(lambda z: bv.credibility_risk(z, n, 2 * k, 2).total))
    for _ in range(30):
        z = optax.apply_updates(z, optimizer.update(slope(z), optimizer.init(z))[0])
    close(z, (n + 1) / (n + 1 + k))


def test_the_intercept_model_wins_below_k_less_one():
    none, full = bv.credibility_risk(np.array([[0], [1]]), np.array([8, 9, 10]), 10, 1).total
    close(np.sign(np.round(none - full, 12)), [-1, 0, 1])
    result = bv.credibility_risk(0.25, 10, 3, 2)
    close([result.noise, result.bias2, result.variance], [3, 2 * 0.75**2, (1.5 + 5 * 0.75**2) / 10])
    assert "exact" in repr(result)


def test_exact_agrees_with_sampling(key):
    world, learner = bv.Simulation(lambda x: x**2 / 9, np.arange(30) // 7), bv.Credibility(5, k=3)
    agrees(bv.decompose(learner, world, key=key), "total", bv.exact(learner, world).total)


def test_bad_use_is_named():
    learner, data = bv.Credibility(2), bv.Data(CODES, [1, 3, 5, 7])
    faults = {
        r"codes from 0 to 1.*row 1 \(2\)": lambda: learner.fit(bv.Data([0, 2], [1, 2])),
        r"whole codes.*0.5": lambda: learner.fit(data).predict([0.5]),
        "a level with two rows": lambda: learner.fit(bv.Data([0, 1], [1, 2])),
        "not both": lambda: learner.replace(z=0.5, k=1),
        "between 0 and 1": lambda: learner.replace(z=1.5),
        "Did you mean 'iterative'": lambda: learner.replace(method="iterate"),
        "one column of codes": lambda: learner.fit(bv.Data(np.zeros((2, 2)), [1, 2])),
    }
    for message, fault in faults.items():
        with pytest.raises(ValueError, match=message):
            fault()
    assert (
        jax.jit(lambda x: learner.fit(bv.Data(x, data.y)).status)(data.x + 1) == bv.Status.INVALID
    )

"""What every learner must do. A new learner is one line in LEARNERS."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sklearn.linear_model
from support import cases, close, figures, regression, trees_close

import bvjax as bv

pytestmark = pytest.mark.optimized


def cubic(x):
    return (x[:, None] / 2 - 1) ** jnp.arange(1, 4)[None]


def weighted_cubic(data, key, penalty):
    columns = jnp.c_[jnp.ones(len(data)), cubic(data.x)]
    matrix = jnp.matmul(
        columns.T * data.weight[None], columns, precision="highest"
    ) + penalty * jnp.eye(4)
    return jnp.linalg.solve(matrix, jnp.sum(columns.T * (data.weight * data.y)[None], axis=1))


LEARNERS = {
    "polynomial": lambda: bv.Polynomial(3),
    "ridge": lambda: bv.Ridge(2, basis=cubic),
    "poisson": lambda: bv.GLM(bv.Poisson(), penalty=2, l1=0.3, basis=cubic),
    "gamma": lambda: bv.GLM(bv.Gamma(), penalty=[1, 2, 3], basis=cubic),
    "credibility": lambda: bv.Credibility(5, method="iterative"),
    "loess": lambda: bv.Loess(0.61),
    "robust": lambda: bv.Loess(0.81, degree=1, robust=True),
    "tree": lambda: bv.Tree(3, family=bv.Gamma(), min_leaf=3),
    "bagging": lambda: bv.Bagging(bv.Ridge(2, basis=cubic), 3),
    "boosting": lambda: bv.Boosting(bv.Tree(2), 4, family=bv.Gamma(), rate=0.5),
    "custom": lambda: bv.Custom(
        weighted_cubic, lambda c, x: jnp.polyval(c[::-1], x / 2 - 1), penalty=2.0
    ),
    "sklearn": lambda: bv.Sklearn(sklearn.linear_model.Ridge()),
}
POINTS = np.arange(5.0)
KEY = jax.random.key(1)


def each(*, without=()):
    """Run a test on every learner, and in the quick run on one."""
    first, *others = (name for name in LEARNERS if name not in without)
    return pytest.mark.parametrize("learner", cases([first], thorough=others), indirect=True)


@pytest.fixture
def learner(request):
    return LEARNERS[request.param]()


@functools.cache
def sample(seed):
    return regression(bv.Gamma(), rows=40, columns=1, seed=seed)


def arrays(learner, seed=0):
    """Rows that suit the learner: some take only codes, and some no offset."""
    x, _, y, weight = sample(seed)
    x = 2 + 2 * x[:, 0]
    found = {
        "x": x.round() if isinstance(learner, bv.Credibility) else x,
        "y": y * (1 + x),
        "weight": weight,
    }
    return found if offset_of(learner) is None else found | {"offset": 0.1 * np.cos(9 * x)}


def offset_of(learner):
    return None if isinstance(learner, bv.Custom | bv.Sklearn) else 0


def predict(learner, arrays):
    return learner.fit(bv.Data(**arrays), KEY).predict(POINTS, offset_of(learner))


def narrowed(learner):
    return jax.tree.map(lambda leaf: jnp.asarray(np.asarray(leaf)), learner)


def world(learner):
    x = arrays(learner)["x"]
    return bv.Simulation(lambda x: 3 + x, x, family=bv.Gamma(), dispersion=0.01, test=POINTS)


@each()
def test_bare_equals_jit(learner):
    close(jax.jit(predict)(learner, arrays(learner)), predict(learner, arrays(learner)))


@pytest.mark.parametrize("varied", [["y"], ["weight", "offset"], ["x", "y"]], ids="+".join)
@each()
def test_vmap_equals_a_loop(learner, varied):
    sets = [{n: v for n, v in arrays(learner, seed).items() if n in varied} for seed in range(6)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *sets)
    models = jax.vmap(lambda own: learner.fit(bv.Data(**arrays(learner) | own), KEY))(stacked)
    close(
        models.predict(POINTS, offset_of(learner)),
        [predict(learner, arrays(learner) | own) for own in sets],
        1e-7,
    )


@each(without=["sklearn"])
def test_gradients_equal_finite_differences(learner):
    inputs, rng = (learner, arrays(learner)), np.random.default_rng(1)
    direction = jax.tree.map(
        lambda leaf: rng.normal(size=np.shape(leaf)) * (np.asarray(leaf) != 0), inputs
    )
    if isinstance(learner, bv.Credibility):
        direction[1]["x"] *= 0

    def along(step):
        return jnp.sum(predict(*jax.tree.map(lambda a, d: a + step * d, inputs, direction)) ** 2)

    slope, h = jax.jit(jax.grad(along)), 1e-5
    close(slope(0.0), (along(h) - along(-h)) / (2 * h), 1e-6)
    close(jax.jit(jax.jacfwd(slope))(0.0), (slope(h) - slope(-h)) / (2 * h), 1e-5)


@each()
def test_chunk_size_does_not_matter(learner, key):
    usual, small = (
        bv.decompose(learner, world(learner), key=key, replicates=70, chunk=c) for c in (None, 3)
    )
    trees_close(figures(small), figures(usual), 1e-7, 1e-8)  # a batch of GLMs stops at 1e-8 in η


@each()
def test_new_settings_compile_nothing(learner, key, compiles_nothing):
    def use(learner):
        predict(learner, arrays(learner))
        return bv.decompose(learner, world(learner), key=key, replicates=70).total

    names = [name for name in ("penalty", "l1", "span", "rate") if name in learner.setting_names()]
    settings = {
        name: np.ceil(1.5 * np.asarray(learner.setting(name))).astype(int).tolist()
        for name in names
    }
    before = use(learner)
    with compiles_nothing():
        after = use(learner.replace(**settings))
    assert (float(after) != float(before)) == bool(settings)


@each()
def test_rows_of_weight_zero_count_for_nothing(learner):
    junk = {"x": [np.nan, 1e30], "y": [np.nan, -5], "weight": [0, 0], "offset": [np.inf, np.nan]}
    padded = {name: np.r_[values, junk[name]] for name, values in arrays(learner).items()}
    close(predict(learner, padded), predict(learner, arrays(learner)))


@each()
def test_a_resample_is_fitted_as_its_repeated_rows(learner, key):
    data = bv.Data(**arrays(learner))
    drawn = bv.replicate(
        learner, bv.Bootstrap(data, data), lambda _, rows: rows, key=key, replicates=1
    )
    resample = jax.tree.map(lambda leaf: leaf[0], drawn)
    repeated = data.take(np.repeat(np.arange(len(data)), resample.copies))
    close(
        *(
            learner.fit(rows, KEY).predict(POINTS, offset_of(learner))
            for rows in (resample, repeated)
        ),
        1e-8,
    )


@each(without=["sklearn"])
def test_a_bad_replicate_leaves_its_neighbours_alone(learner):
    y = np.stack([arrays(learner)["y"], np.r_[np.nan, arrays(learner)["y"][1:]]])

    def good(weight, batch):
        models = jax.vmap(lambda y: learner.fit(bv.Data(arrays(learner)["x"], y, weight), KEY))(
            batch
        )
        return models.predict(POINTS, offset_of(learner))[0].sum(), models

    gradient, models = jax.jit(jax.grad(good, has_aux=True))(arrays(learner)["weight"], y)
    assert models.status.tolist() == [bv.Status.OK, bv.Status.INVALID]
    assert np.isnan(models.predict(POINTS, offset_of(learner))[1]).all()
    alone = jax.grad(
        lambda w: predict(learner, arrays(learner) | {"weight": w, "offset": None}).sum()
    )
    close(gradient, jax.jit(alone)(arrays(learner)["weight"]), 1e-6, 1e-10)


@each()
def test_float32_agrees(learner):
    expected, inputs = predict(learner, arrays(learner)), arrays(learner)
    with jax.enable_x64(False):
        narrow = predict(narrowed(learner), inputs)
    assert narrow.dtype == np.float32
    # Loess accepts normal equations that lose up to 5e-5.
    close(narrow, expected, 5e-5 if isinstance(learner, bv.Loess) else 1e-5)

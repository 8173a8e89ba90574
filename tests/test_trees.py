"""Trees, and ensembles of them and of other learners."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor
from sklearn.tree import DecisionTreeRegressor
from support import close, figures, mean_agrees, regression, trees_close

import bvjax as bv

rng = np.random.default_rng(0)
X = rng.normal(size=(600, 4)).astype(np.float32).astype(float)
X[:, 3] = X[:, 3].round()
MEAN = np.exp(np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 3] / 4)
WEIGHT, NEW = rng.uniform(0.5, 3, 600), rng.normal(size=(300, 4)).astype(np.float32)
COUNTS, AMOUNTS = rng.poisson(MEAN), MEAN + rng.normal(size=600)


@pytest.mark.thorough
@pytest.mark.parametrize(("depth", "min_leaf"), [(1, 1), (5, 12), (30, 1)])
def test_a_tree_equals_scikit_learns(depth, min_leaf, precision):
    model = bv.Tree(depth, min_leaf=min_leaf).fit(bv.Data(X, AMOUNTS, WEIGHT))
    peer = DecisionTreeRegressor(max_depth=depth, min_samples_leaf=min_leaf).fit(X, AMOUNTS, WEIGHT)
    points = X if depth == 30 else NEW  # in small nodes, columns tie
    close(model.predict(points), peer.predict(points), atol=precision)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "learner",
    [
        bv.Tree(4, min_leaf=15),
        bv.Tree(3, family=bv.Poisson()),
        bv.Bagging(bv.Tree(3), 4, features=0.5),
        bv.Boosting(bv.Tree(3), 5, family=bv.Poisson(), rows=0.7),
    ],
    ids=repr,
)
def test_histograms_give_the_splits_of_sorted_rows(learner, key, precision):
    x = np.c_[X.round(1), X[:, 3]]  # the last two columns tie
    data = bv.Data(x, COUNTS, WEIGHT * (np.arange(600) % 7 > 0))
    assert jax.tree.structure(learner.specialized(x)) != jax.tree.structure(learner)
    by_sorting = jax.jit(learner.fit)(data, key)  # a traced design cannot be counted
    points = np.c_[NEW, -NEW[:, 3]]
    close(learner.fit(data, key).predict(points), by_sorting.predict(points), precision)


@pytest.mark.thorough
@pytest.mark.parametrize(("decimals", "depth"), [(1, 2), (7, 2), (7, 18)])
def test_a_large_tree_is_right_in_float32(decimals, depth):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(300_000, 3)).round(decimals).astype(np.float32)
    y = 1000 + (x[:, 0] > 0.33) * (1 + x[:, 1]) + rng.normal(size=len(x))
    weight = np.full(len(x), 0.1)
    expected = bv.Tree(depth, min_leaf=30_000).fit(bv.Data(x, y, weight)).predict(x)
    with jax.enable_x64(False):
        found = bv.Tree(depth, min_leaf=30_000).fit(bv.Data(x, y, weight)).predict(x)
    assert np.mean(abs(np.asarray(found) - expected)) < 0.01


def test_an_outlier_does_not_round_the_other_leaves(float32):
    y = np.r_[np.full(300, 1.01), np.full(299, 1.02), 1e10]
    close(bv.Tree(2).fit(bv.Data(np.arange(600), y)).predict([0, 400]), [1.01, 1.02], 1e-5)


def test_a_poisson_tree_equals_scikit_learns(precision):
    model = bv.Tree(4, family=bv.Poisson(), min_leaf=10).fit(bv.Data(X, COUNTS, WEIGHT))
    peer = DecisionTreeRegressor(criterion="poisson", max_depth=4, min_samples_leaf=10)
    close(model.predict(NEW), peer.fit(X, COUNTS, WEIGHT).predict(NEW), precision)


@pytest.mark.thorough
@pytest.mark.parametrize("family", [bv.Gamma(), bv.Binomial(), bv.NegativeBinomial(2)], ids=repr)
def test_a_stump_has_the_least_deviance_of_any(family):
    x, _, y, weight = regression(family, rows=40, columns=2)

    def deviance(left):
        means = [np.average(y[side], weights=weight[side]) for side in (left, ~left)]
        if not all(map(family.means.holds, means)):
            return np.inf
        return weight @ family.deviance(y, np.where(left, *means))

    least = min(deviance(column <= cut) for column in x.T for cut in np.sort(column)[:-1])
    close(
        weight
        @ family.deviance(y, bv.Tree(1, family=family).fit(bv.Data(x, y, weight)).predict(x)),
        least,
    )


@pytest.mark.thorough
def test_no_leaf_lies_on_the_edge_of_the_range(precision):
    for family, y in [(bv.Poisson(), COUNTS), (bv.Binomial(), COUNTS > 0)]:
        means = bv.Tree(20, family=family).fit(bv.Data(X, y, WEIGHT)).predict(X)
        assert len(np.unique(means)) > 20
        assert family.means.holds(means).all()
        with pytest.raises(bv.FitError, match="SEPARATED"):
            bv.Tree(20, family=family).fit(bv.Data(X, 0 * y, WEIGHT))


@pytest.mark.thorough
def test_an_offset_is_an_exposure():
    tree = bv.Tree(3, family=bv.Poisson())
    for learner in [tree, bv.Boosting(bv.Tree(2), 5, family=bv.Poisson())]:
        totals = learner.fit(bv.Data(X, COUNTS, offset=np.log(WEIGHT))).predict(X, np.log(WEIGHT))
        close(totals / WEIGHT, learner.fit(bv.Data(X, COUNTS / WEIGHT, WEIGHT)).predict(X))


def test_a_tree_takes_a_formula(float32):
    frame = pd.DataFrame(
        {"t": 1.7e9 + np.arange(8), "f": list("abababab"), "y": [0, 5, 0, 5, 1, 6, 1, 6]}
    )
    close(bv.Tree(2).fit(bv.Data.from_frame(frame, "y ~ t + f")).predict(frame), frame.y)


def test_boosting_equals_scikit_learns():
    model = bv.Boosting(bv.Tree(2, min_leaf=20), 30, rate=0.3).fit(bv.Data(X, AMOUNTS, WEIGHT))
    peer = GradientBoostingRegressor(
        n_estimators=30, learning_rate=0.3, max_depth=2, min_samples_leaf=20
    )
    close(model.predict(NEW), peer.fit(X, AMOUNTS, WEIGHT).predict(NEW))


@pytest.mark.thorough
@pytest.mark.parametrize("family", [bv.Tweedie(1.5), bv.Binomial()], ids=repr)
def test_boosting_a_linear_learner_reaches_the_glm(family):
    x, _, y, weight = regression(family)
    data = bv.Data(x, y, weight, 0.3 * np.sin(9 * x[:, 0]))
    boosted = bv.Boosting(bv.Ridge(5), 60, family=family, rate=0.8).fit(data)
    close(boosted.predict(x, 0), bv.GLM(family).fit(data).predict(x, 0), 1e-8)


@pytest.mark.thorough
def test_a_forest_is_scikit_learns_on_average(key):
    learner, data = bv.Bagging(bv.Tree(3), 10, features=0.5), bv.Data(X, AMOUNTS)
    ours = jax.lax.map(
        lambda key: learner.fit(data, key).predict(NEW[:5]), jax.random.split(key, 60)
    )
    peer = RandomForestRegressor(600, max_depth=3, max_features=0.5, random_state=0).fit(X, AMOUNTS)
    theirs = np.reshape([tree.predict(NEW[:5]) for tree in peer], (60, 10, 5)).mean(axis=1)
    mean_agrees(ours - theirs, 0)


def test_members_get_their_share_of_whole_groups_and_of_columns(key):
    def train(data, key):
        assert data.x.shape[1] == 2
        rows = (data.weight[None] * (data.y[None] == np.arange(12)[:, None])).sum(axis=1)
        return rows.sum() + 1000 * (rows[::2] != rows[1::2]).any()

    data = bv.Data(X[:12], np.arange(12), groups=np.arange(12) // 2)
    counter = bv.Custom(train, lambda count, x: count + 0 * x[:, 0])
    close(bv.Bagging(counter, 20, rows=0.5, features=0.5).fit(data, key).predict(X[:1]), 6)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("learner", "name"),
    [
        (bv.Bagging(bv.Ridge(), 1, features=0.7), "size"),
        (bv.Boosting(bv.Tree(1), 1, rows=0.5), "rounds"),
    ],
    ids=["size", "rounds"],
)
def test_a_sweep_over_members_equals_its_settings_one_by_one(learner, name, key):
    world = bv.Simulation(lambda x: x[:, 0] ** 2, X[:40])
    curve = bv.sweep(learner, world, {name: [3, 9, 1]}, key=key, replicates=8)
    alone = bv.decompose(learner.replace(**{name: 3}), world, key=key, replicates=8)
    trees_close(figures(curve[0]), figures(alone))
    assert len({learner.replace(**{name: size}).path_key() for size in (1, 3, 9)}) == 1


@pytest.mark.thorough
def test_inner_settings_are_swept_and_tuned(key):
    source = bv.KFold(bv.Data(X[:30], AMOUNTS[:30]), 3)
    learner = bv.Boosting(bv.Ridge(), 3, rate=0.5)
    assert learner.replace(**{"learner.penalty": 4}).learner.penalty == 4
    found = bv.tune(learner, source, "penalty", key=key)
    curve = bv.sweep(learner, source, {"penalty": np.geomspace(0.1, 1e4, 40)}, key=key)
    assert found.converged
    assert found.risk <= curve.total.min() + 1e-9


def test_bad_use_is_named():
    data = bv.Data(X, COUNTS, offset=WEIGHT)
    faults = {
        "needs a `key`": lambda: bv.Bagging(bv.Tree(), 3).fit(data),
        "pass that `family` to Boosting": lambda: bv.Boosting(bv.Tree(family=bv.Poisson()), 3),
        "`features` must be a plain number": lambda: bv.Bagging(bv.Tree(), 3, features=2),
        "Did you mean 'depth'": lambda: bv.Bagging(bv.Tree(), 3).replace(dept=2),
        "cannot take an offset": lambda: bv.Tree(family=bv.NegativeBinomial(1)).fit(data),
    }
    for message, fault in faults.items():
        with pytest.raises(ValueError, match=message):
            fault()


@pytest.mark.thorough
@pytest.mark.parametrize("groups", [None, np.arange(3000) // 3], ids=["rows", "groups"])
def test_boosting_a_resample_equals_boosting_its_weights(groups, key):
    """The rows that were not drawn are dropped, and the columns are crossed."""
    rng = np.random.default_rng(0)
    x = rng.integers([2, 2, 3, 5, 40], size=(3000, 5)).astype(float)
    data = bv.Data(x, rng.poisson(np.exp(x[:, :4].mean(axis=1) - x[:, 4] / 40)), groups=groups)
    learner = bv.Boosting(bv.Tree(2), 4, family=bv.Poisson())

    def keep(model, drawn):
        assert len(drawn.drawn_only()) < 0.8 * len(drawn)
        return model.predict(x), drawn.weight

    found, weights = bv.replicate(learner, bv.Bootstrap(data, data), keep, key=key, replicates=2)
    by_sorting = jax.jit(learner.fit)(bv.Data(x, data.y, weights[1]))
    close(found[1], by_sorting.predict(x), 1e-9)


@pytest.mark.thorough
def test_histograms_of_a_formula_and_of_constant_columns():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"f": rng.choice([*"abc"], 1000), "age": rng.integers(100, size=1000)})
    frame["y"] = (frame.age > 70) + (frame.f == "a") * 0.5 + rng.normal(size=1000)
    wide = bv.Data(np.c_[frame.age, np.zeros((1000, 70))], frame.y)
    for data in (bv.Data.from_frame(frame, "y ~ f + age"), wide):
        by_sorting = jax.jit(bv.Tree(3).fit)(data)
        close(bv.Tree(3).fit(data).predict(data.x), by_sorting.predict(data.x), 1e-9)


@pytest.mark.parametrize("source", [lambda data: bv.Bootstrap(data, data), bv.KFold])
def test_the_drawn_rows_keep_their_weight_in_groups_that_have_absent_rows(source, key):
    rows = np.arange(3000)
    data = bv.Data(rows, rows, weight=rows % 3 < 2, groups=rows // 3)
    drawn = source(data).sampler(key).draw(key, jnp.int32(0))
    kept = drawn.drawn_only()
    assert len(kept) < 2000
    close(kept.weight @ kept.y, drawn.weight @ drawn.y)
    assert np.count_nonzero(kept.prior_weight) == np.count_nonzero(drawn.weight)  # none to redraw

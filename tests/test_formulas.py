"""A formula means what it says, and a model predicts as it was trained."""

import os
import pickle

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import close

import bvjax as bv

LEAST_SQUARES = bv.GLM(bv.Gaussian())
FACTORS = ["a", "b", "C(c)", "C(a, contr.sum)", "C(b, contr.helmert)", "C(c, contr.poly)"]
FACTORS += ["C(b, contr.treatment('q'))", "C(n % 3)", "C(x > 1)", "C(c, contr.diff)", "C(flag)"]
NUMBERS = ["x", "n", "z", "flag", "np.log(x)", "I(n // 10)", "I(flag & (n < 35))", "center(z)"]
NUMBERS += ["scale(n)", "poly(z, 2)", "bs(x, df=4)", "cr(z, df=3, constraints='center')"]
NUMBERS += ["np.minimum(x, x.quantile(0.9))", "I(z / z.max())", "I(b.map({'p': 1, 'q': 5}))"]
SHAPES = ["{}", "{}:{}", "{}*{}", "{}/{}", "{}:{}:{}", "({} + {})**2", "{}:({} + {})", "{}*{}:{}"]


def draw_frame(rng, rows):
    columns = {
        "a": rng.choice(["north", "east", "west"], rows),
        "b": rng.choice(["p", "q"], rows),
        "c": rng.choice([10, 2, 7], rows),
        "x": rng.gamma(4, 0.3, rows),
        "z": rng.normal(size=rows),
        "n": rng.integers(18, 80, rows),
        "flag": rng.random(rows) < 0.5,
    }
    return pd.DataFrame(columns | {"y": rng.normal(size=rows), "w": rng.uniform(0.5, 2, rows)})


def draw_formula(rng):
    def term():
        shape = rng.choice(SHAPES)
        pool = FACTORS if rng.random() < 0.4 else FACTORS + NUMBERS
        return shape.format(*rng.choice(pool, shape.count("{}"), replace=False))

    return "y ~ " + " + ".join(term() for _ in range(rng.integers(1, 4)))


# BVJAX_FORMULAS=2000 draws that many.
@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(int(os.environ.get("BVJAX_FORMULAS", 12))))
def test_drawn_formulas_fit_as_formulaics_matrix_does(seed, by_cell):
    rng = np.random.default_rng(seed)
    frame, formula = draw_frame(rng, 21_000 if seed % 12 == 0 else 400), draw_formula(rng)
    matrix = np.asarray(formulaic.model_matrix(formula, frame).rhs, float)
    root = np.sqrt(frame.w.to_numpy())
    matrix /= np.maximum(np.abs(matrix).max(axis=0), 1e-300)
    expected = matrix @ np.linalg.lstsq(matrix * root[:, None], frame.y * root, 1e-10)[0]

    absent = frame[:7].assign(w=0, x=999, n=-5, a="nowhere", z=np.nan)
    data = bv.Data.from_frame(
        pd.concat([absent, frame]) if seed % 2 else frame, formula, weight="w"
    )
    model = LEAST_SQUARES.fit(data)
    close(model.predict(data.x)[-len(frame) :], expected, atol=1e-6)
    for row in rng.integers(len(frame), size=2):
        close(model.predict(frame.iloc[[row], ::-1]), expected[row], atol=1e-6)


@pytest.fixture
def frame():
    return draw_frame(np.random.default_rng(0), 200)


def fit(frame, formula, learner=LEAST_SQUARES, **roles):
    return learner.fit(bv.Data.from_frame(frame, formula, **roles))


def column(frame, term):
    return np.asarray(bv.Data.from_frame(frame, f"y ~ {term}").x)[:, 0]


def test_an_interaction_without_main_effects_fits_each_cell():
    frame = pd.DataFrame({"a": list("ppqq"), "b": list("rsrs"), "y": [1, 2, 3, 10]})
    close(fit(frame, "y ~ a:b").predict(frame), frame.y)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "term",
    [
        "I(x - x.mean())",
        "I(center(x) * center(x))",
        "C(np.digitize(x, np.quantile(x, [0.3, 0.6])))",
        "I(a.map(a.value_counts()))",
        "I(x.map(lambda v: v**2))",
        "I(np.where(x > x.median(), 'high', 'low'))",
        "hashed(n, levels=3)",
    ],
)
def test_what_a_term_learned_is_kept(frame, term):
    data = bv.Data.from_frame(frame, f"y ~ {term}")
    model = pickle.loads(pickle.dumps(LEAST_SQUARES.fit(data)))
    close(model.predict(frame[5:8]), model.predict(data.x)[5:8])


@pytest.mark.thorough
@pytest.mark.parametrize(
    "term",
    [
        "x.rank()",
        "np.minimum(x.rank(), 3)",
        "x.groupby(a).transform('max')",
        "x.duplicated()",
        "(x == x.max()).shift(fill_value=False)",
        "x.pipe(lambda own: own == own.max())",
    ],
)
def test_terms_that_use_other_rows_do_not_predict_from_frames(frame, term):
    with pytest.raises(ValueError, match="uses other rows"):
        fit(frame, f"y ~ I({term})").predict(frame[:3])


@pytest.mark.parametrize("formula", ["y ~ I(x / x.max())", "y ~ I(x.rank())", "center(y) ~ x"])
def test_data_that_learned_apart_do_not_mix(frame, formula):
    with pytest.raises(ValueError, match="not coded as the training data"):
        bv.Bootstrap(*(bv.Data.from_frame(own, formula) for own in (frame[:99], frame[99:])))


def test_a_row_of_no_weight_is_predicted_only_if_it_can_be(frame):
    spare = frame[:3].assign(w=0, x=[1, 999, 1], a=["east", "east", "nowhere"])
    data = bv.Data.from_frame(pd.concat([spare, frame]), "y ~ bs(x, df=6) + a", weight="w")
    expected = fit(frame, "y ~ bs(x, df=6) + a", weight="w").predict(spare[:1])
    close(LEAST_SQUARES.fit(data).predict(data.x)[:3], [expected[0], np.nan, np.nan])


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["int64", "Int64", "uint64", "int64[pyarrow]", object])
@pytest.mark.parametrize("term", ["C(broker)", "cred(broker)"])
def test_long_codes_stay_apart(kind, term):
    codes = pd.Series([202601010000000001 + i for i in range(3)], dtype=kind)
    frame = pd.DataFrame({"broker": codes, "y": [1, 2, 6]})
    learner = LEAST_SQUARES.replace(k=1e-7 if "cred" in term else None)
    close(fit(frame, f"y ~ {term}", learner).predict(frame), frame.y, 1e-6)
    with pytest.raises(ValueError, match="too long"):
        fit(frame.astype(float), f"y ~ {term}", learner)


def test_integers_keep_their_type_until_it_cannot_serve(frame):
    age = frame.n.to_numpy(float)
    close(column(frame.astype({"n": "uint8"}), "I(n - 50)"), age - 50)
    close(column(frame.assign(n=frame.n + 10**18), "I(n % 10)"), age % 10)
    close(column(frame, "I(n**12 / 2)"), age**12 / 2)
    close(column(frame, "np.power(n, 12)"), age**12)
    close(column(frame, "I(n**-1)"), 1 / age)
    close(column(frame, "np.exp(flag)"), np.exp(1.0 * frame.flag))
    close(column(frame, "I(flag + (n > 30))"), 1.0 * frame.flag + (age > 30))
    close(column(frame, "exp10(z)"), 10**frame.z)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("C(a.map({'north': 1, 'east': 2}))", "has no value in rows"),
        ("C(a, levels=['north', 'east'])", "level.*'west'"),
        ("n + n*n", r"I\(n\*\*2\)"),
        ("n:n", r"I\(n\*\*2\)"),
        ("(n)**2", r"I\(n\*\*2\)"),
        ("(n + a):(n + b)", r"I\(n\*\*2\)"),
        ("I(n^c)", "power"),
        ("x - z", "inside I"),
        ("a + (-z)", "inside I"),
        ("I(flag & n < 35)", "parentheses"),
        ("I(n == '30')", "compares numbers with text"),
        ("I(a.isin([1, -2]))", "compares text with numbers"),
        ("C(a, 'east')", "contr.treatment"),
        ("I(x.mean())", "one value for each row"),
        ("C('__' + a)", "underscores"),
        ("cred(a, a)", "with itself"),
        ("C(x, contr.treatment(1)):C(z)", "limits are"),
        ("C(n, levels=range(10**9))", "limits are"),
        ("bs(x, df=10**8)", "limits are"),
        ("poly(x, 10**6)", "limits are"),
        ("hashed(n, levels=10**9)", "limits are"),
        ("(a + b + c + x + z + n)**30", "too many terms"),
    ],
)
def test_what_would_mislead_is_refused(frame, terms, message):
    with pytest.raises(ValueError, match=message):
        bv.Data.from_frame(frame, f"y ~ {terms}")


def test_a_base_level_is_never_held_at_zero(frame):
    with pytest.raises(ValueError, match="Keep the intercept"):
        fit(frame, "y ~ a", LEAST_SQUARES.replace(intercept=False))
    with pytest.raises(ValueError, match="'a:x' without 'x'"):
        fit(frame, "y ~ a*x", LEAST_SQUARES.replace(terms=["a", "a:x"]))


def test_a_setting_that_nothing_would_use_is_refused(frame, key):
    source = bv.KFold(bv.Data.from_frame(frame, "y ~ a"))
    with pytest.raises(ValueError, match="`k` belongs to cred"):
        bv.sweep(LEAST_SQUARES, source, {"k": [1, 2]}, key=key)
    with pytest.raises(ValueError, match="shrunk by `k`"):
        fit(frame, "y ~ cred(a)", LEAST_SQUARES.replace(k=1, penalty=5))
    with pytest.raises(ValueError, match="`method`"):
        bv.Credibility(3, k=1, method="iterative")
    grouped = bv.KFold(bv.Data.from_frame(frame, "y ~ cred(n)", groups="n"))
    with pytest.raises(ValueError, match="no held-out level"):
        bv.tune(LEAST_SQUARES, grouped, "k", key=key)


@pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_a_plain_frame_is_predicted_by_name(frame, library):
    train, swapped = (bv.Data(library(frame[own]), frame.y) for own in (["x", "z"], ["z", "x"]))
    model = bv.Ridge().fit(train)
    close(model.predict(library(frame[["y", "z", "x"]])), model.predict(train.x))
    for fault in (lambda: model.predict(frame[["x", "y"]]), lambda: bv.Bootstrap(train, swapped)):
        with pytest.raises(ValueError, match="training data has x, z"):
            fault()


def test_an_arrow_table_keeps_its_declared_order(frame):
    table = pa.Table.from_pandas(frame.assign(b=pd.Categorical(frame.b, ["q", "p"])))
    model = fit(table, "y ~ b + x")
    assert bv.Data.from_frame(table, "y ~ b").x.names == ("b[T.p]",)
    close(model.predict(table), fit(frame, "y ~ b + x").predict(frame))


def test_a_model_predicts_with_its_offset(frame):
    data = bv.Data.from_frame(frame, "n ~ x", offset="z")
    model = bv.GLM(bv.Poisson()).fit(data)
    close(model.predict(frame).sum(), frame.n.sum())
    close(model.predict(frame, offset=0) * np.exp(frame.z.to_numpy()), model.predict(frame))
    plain = bv.Data.from_frame(frame, "n ~ x")
    faults = [
        lambda: model.predict(frame[["x"]]),
        lambda: model.predict(data.x),
        lambda: model.summary(plain),
        lambda: bv.Bootstrap(data, plain),
        lambda: bv.Simulation.from_model(model, plain),
        lambda: bv.exact(bv.Ridge(), bv.Simulation(abs, frame.x, offset=frame.z, test=frame.x)),
    ]
    for fault in faults:
        with pytest.raises(ValueError, match="offset"):
            fault()


def test_a_level_spelt_another_way_is_not_new(frame):
    model = fit(frame, "y ~ cred(a) + cred(c)", LEAST_SQUARES.replace(k=1))
    for slip in ({"a": "east "}, {"a": "East"}, {"c": "10"}):
        with pytest.raises(ValueError, match=r"another way|held numbers"):
            model.predict(frame.assign(**slip))
    with pytest.warns(UserWarning, match="2 new levels, in 3 of 4 rows") as caught:
        model.predict(frame[:4].assign(a=["east", "south", "south", "up"]))
    assert len(caught) == 1


@pytest.mark.thorough
@pytest.mark.parametrize("learner", [LEAST_SQUARES, bv.Ridge(0)], ids=["GLM", "Ridge"])
def test_a_level_that_training_lacks_has_no_estimate(frame, learner, precision, key):
    for name in ("a", "z"):
        data = bv.Data.from_frame(frame.assign(b=[name, *frame.b[1:]]), "y ~ b + x")
        with pytest.warns(RuntimeWarning, match=r"1 of 5 replicates failed.*cred\(\)"):
            assert np.isnan(bv.decompose(learner, bv.KFold(data), key=key).total)


@pytest.mark.thorough
def test_an_empty_cell_has_no_estimate_but_a_repeated_column_does_no_harm(frame, precision):
    is_empty = (frame.a == "east") & (frame.b == "p")
    model = fit(frame[~is_empty], "y ~ a*b + x + I(3*x - 1)")
    peer = fit(frame[~is_empty], "y ~ C(a + b) + x")
    far = frame[~is_empty].assign(x=frame.x * 100)
    close(model.predict(far), peer.predict(far), 100 * precision, 100 * precision)
    with pytest.raises(ValueError, match=f"no estimate in rows {is_empty.argmax()}, "):
        model.predict(frame)


def test_a_new_frame_takes_the_types_of_the_training_data(frame):
    order = pd.CategoricalDtype(["unused", "west", "north", "east"], ordered=True)
    day = pd.Timestamp("2020-01-01").as_unit("ns") + pd.to_timedelta(frame.n, "D")
    frame = frame.assign(a=frame.a.astype(order), day=day, b=pd.Categorical([0, "2+"] * 100))
    model = fit(frame, "y ~ I(a >= 'north') + I(day.astype('int64') / 1e15) + b")
    west = frame[frame.a == "west"]
    new = west.assign(a="unused", day=west.day.dt.as_unit("s"))
    close(model.predict(new), model.predict(west))
    dates = pl.from_pandas(frame[["y", "day"]]).with_columns(pl.col("day").cast(pl.Date))
    close(column(dates, "I(day.dt.month)"), day.dt.month)


def test_a_tree_splits_off_any_level(frame):
    for level in ("east", "west"):
        frame = frame.assign(y=1.0 * (frame.a == level))
        close(fit(frame, "y ~ a", bv.Tree(1)).predict(frame), frame.y, atol=1e-12)


@pytest.mark.parametrize("term", ["I(x > 0.3)", "I(x <= 0.3)", "I(-x < -0.3)"])
def test_a_float32_column_equals_the_fraction_that_it_was_given(term):
    frame = pd.DataFrame({"x": np.float32([0.1, 0.3, 0.5]), "y": [1.0, 2, 3]})
    expected = formulaic.model_matrix(term, frame).to_numpy(float)[:, 1:]
    close(np.asarray(bv.Data.from_frame(frame, f"y ~ {term}").x), expected)

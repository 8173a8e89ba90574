from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from support import close

import bvjax as bv


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    columns = {
        "claims": rng.poisson(2, 80),
        "years": rng.uniform(0.5, 2, 80),
        "age": rng.integers(18, 80, 80).astype("int32"),
        "zone": rng.choice(["north", "east", "NA"], 80),
        "band": rng.choice([2, 10, 1], 80),
    }
    return pd.DataFrame(columns)


@pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas])
def test_a_formula_fits_as_in_statsmodels(frame, library):
    formula = "claims ~ C(band) + zone + np.log(age)"
    data = bv.Data.from_frame(library(frame), formula, exposure="years")
    model = bv.GLM(bv.Poisson()).fit(data)
    peer = smf.glm(formula, frame, family=sm.families.Poisson(), exposure=frame.years).fit(
        tol=1e-12
    )
    summary = model.summary(data)
    assert summary.names == tuple(peer.params.index)
    close(summary.coef, peer.params, 1e-7)
    close(summary.deviance, peer.deviance)
    close(model.predict(library(frame[:2])) * frame.years[:2].to_numpy(), peer.mu[:2], 1e-7)
    assert "relativity" in repr(summary)


def test_levels_follow_the_declared_order(frame):
    order = ["north", "unused", "NA", "east"]
    frames = [
        frame.assign(zone=pd.Categorical(frame.zone, order)),
        pl.from_pandas(frame).with_columns(pl.col("zone").cast(pl.Enum(order))),
    ]
    for declared in frames:
        assert bv.Data.from_frame(declared, "claims ~ zone").x.names == (
            "zone[T.NA]",
            "zone[T.east]",
        )


@pytest.mark.parametrize(
    "convert",
    [lambda c: c.astype("Int64"), lambda c: c.astype("int32[pyarrow]"), lambda c: c.map(Decimal)],
)
def test_numbers_of_any_storage_are_numeric(frame, convert):
    data = bv.Data.from_frame(frame.assign(age=convert(frame.age)), "claims ~ age")
    close(np.asarray(data.x)[:, 0], frame.age)


def test_products_of_integers_do_not_overflow(frame):
    big = frame.assign(a=frame.age * 10**6, b=frame.age * 10**6)
    close(np.asarray(bv.Data.from_frame(big, "claims ~ a:b").x)[:, 0], frame.age**2 * 1e12)


def test_timestamps_in_a_frame_fit_rightly_in_float32(float32):
    frame = pd.DataFrame({"t": 1_700_000_000 + np.arange(50), "y": 0.5 * np.arange(50)})
    for learner in [bv.GLM(bv.Gaussian()), bv.Ridge(0), bv.Polynomial()]:
        model = learner.fit(bv.Data.from_frame(frame, "y ~ t"))
        close(model.predict(pd.DataFrame({"t": [1_700_000_100]})), 50, 1e-5)
        close([model.intercept, model.coef[0]], [-8.5e8, 0.5], 1e-5)


def test_transforms_remember_their_own_frame(frame):
    for shift in (0, 5):
        moved = frame.assign(age=frame.age + shift)
        data = bv.Data.from_frame(moved, "claims ~ center(age)")
        model = bv.Ridge().fit(data)
        close(model.predict(moved[:3]), model.predict(data.x)[:3])


def test_unusual_column_names(frame):
    odd = frame.rename(columns={"age": "driver age", "years": "scale", "band": "log"})
    data = bv.Data.from_frame(odd, "claims ~ scale + log + np.sqrt(`driver age`)")
    close(np.asarray(data.x), np.column_stack([frame.years, frame.band, np.sqrt(frame.age)]))


def test_the_intercept_alone(frame):
    data = bv.Data.from_frame(frame, "claims ~ 1", exposure="years")
    close(bv.GLM(bv.Poisson()).fit(data).predict(frame[:1]), frame.claims.sum() / frame.years.sum())


def test_losses_over_exposure_give_the_overall_rate():
    frame = pd.DataFrame({"loss": [100, 0, 200], "exposure": [0.25, 1, 4]})
    model = bv.GLM(bv.Tweedie(1.5)).fit(bv.Data.from_frame(frame, "loss ~ 1", exposure="exposure"))
    close(np.exp(model.intercept), 57.142857, 1e-8)


def test_rows_of_no_exposure_count_for_nothing():
    frame = pd.DataFrame({"n": [2, 0, 4], "e": [1, 0, 2], "x": [1, None, 1], "z": ["a", None, "a"]})
    data = bv.Data.from_frame(frame, "n ~ x + z", exposure="e")
    close(bv.GLM(bv.Poisson()).fit(data).predict(frame[:1]), 2)
    with pytest.raises(ValueError, match=r"exposure 'e' is, in row 1"):
        bv.Data.from_frame(frame.assign(n=1), "n ~ 1", exposure="e")


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("claims ~ Age", {}, "no column 'Age'. Did you mean 'age'"),
        ("claims ~ np.log(aeg)", {}, "no column 'aeg'"),
        ("claims ~ age", {"weight": "yeers"}, "Did you mean 'years'"),
        ("claims ~ age", {"weight": "zone"}, "must hold numbers"),
        ("claims ~ age", {"exposure": "signed"}, "negative"),
        ("claims ~ gappy", {}, "'gappy' has no value in row 3"),
        ("gappy ~ age", {}, "'gappy' has no value in row 3"),
        ("claims ~ age", {"groups": "gappy"}, "'gappy' has no value in row 3"),
        ("claims ~ np.log(signed)", {}, r"'np.log\(signed\)' is not finite"),
        ("claims ~ age^2", {}, r"I\(age\*\*2\)"),
        ("claims ~ age - 1", {}, "intercept=False"),
        ("claims + years ~ age", {}, "one response"),
        ("claims - years ~ age", {}, "inside I"),
        ("claims ~ age", {"groups": ["zone"]}, "given by name"),
        ("zone ~ age", {}, "one column of numbers"),
        ("claims ~ day", {}, "dates"),
        ("claims ~ mixed", {}, "mixes"),
        ("claims ~ C(years):C(age):C(band)", {}, "limits are"),
        ("claims ~ .", {}, "Name each term"),
        ("claims ~ factor(band)", {}, r"Write C\(column\)"),
        ("age + zone", {}, "must read like"),
        ("claims ~ age +* (", {}, "Cannot use the formula"),
        ("claims ~ nosuch(age)", {}, "nosuch"),
    ],
)
def test_bad_frames_are_named(frame, formula, options, message):
    frame = frame.assign(
        gappy=frame.age.where(frame.index != 3),
        signed=frame.age - 40,
        day=pd.Timestamp("2020-01-01"),
        mixed=[1.5] * 79 + ["n/a"],
    )
    with pytest.raises(ValueError, match=message):
        bv.Data.from_frame(frame, formula, **options)


@pytest.mark.parametrize(
    ("term", "change", "shown"),
    [
        ("zone", {"zone": "west"}, "west"),
        ("C(band)", {"band": 7}, "7"),
        ("C(band + 1)", {"band": 7}, "8"),
    ],
)
def test_an_unseen_level_is_named(frame, term, change, shown):
    model = bv.Ridge().fit(bv.Data.from_frame(frame, f"claims ~ {term}"))
    with pytest.raises(ValueError, match=f"level.*{shown}"):
        model.predict(frame.assign(**change))


def test_designs_that_are_coded_differently_do_not_mix(frame):
    train = bv.Data.from_frame(frame, "claims ~ zone")
    test = bv.Data.from_frame(frame.replace({"NA": "AA"}), "claims ~ zone")
    with pytest.raises(ValueError, match="not coded as the training data"):
        bv.Bootstrap(train, test)


def test_terms_and_penalties_go_by_name(frame):
    data = bv.Data.from_frame(frame, "claims ~ age + zone")
    alone = bv.GLM(bv.Poisson(), terms=["age"]).fit(data)
    shrunk = bv.GLM(bv.Poisson(), penalty={"zone": 1e14}).fit(data)
    close(shrunk.coef, [alone.coef[0], 0, 0], 1e-8, 1e-11)
    with pytest.raises(ValueError, match="Did you mean 'zone'"):
        bv.GLM(bv.Poisson(), penalty={"zones": 1}).fit(data)


def test_a_refused_frame_leaves_the_model_intact(frame):
    model = bv.Ridge().fit(bv.Data.from_frame(frame, "claims ~ age"))
    before = model.predict(frame)
    with pytest.raises(ValueError, match="'age' held numbers"):
        model.predict(frame.astype({"age": str}))
    close(model.predict(frame), before)


def test_bases_predict_a_few_rows_as_among_all(frame):
    data = bv.Data.from_frame(frame, "claims ~ bs(age, df=4) + poly(years, 2) + scale(band):zone")
    model = bv.Ridge().fit(data)
    close(model.predict(frame[:3]), model.predict(data.x[:3]))


def test_a_level_without_weight_is_not_the_base(frame):
    frame.loc[0, ["zone", "years", "claims"]] = "AA", 0, 0
    data = bv.Data.from_frame(frame, "claims ~ zone", exposure="years")
    assert data.x.names == ("zone[T.east]", "zone[T.north]")


def test_a_design_serves_a_simulation(frame):
    x = bv.Data.from_frame(frame, "claims ~ age").x
    close(bv.exact(bv.Ridge(0), bv.Simulation(lambda x: 2 * x[:, 0], x)).variance, 2 / 80)


@pytest.mark.thorough
def test_a_large_frame_fits_by_the_cell_as_its_dense_columns_do(frame, precision, key, by_cell):
    rng = np.random.default_rng(0)
    big = frame.sample(40_000, replace=True, random_state=0)
    big = big.assign(
        make=rng.integers(9, size=len(big)), twin=big.zone, wide=rng.integers(3, size=len(big))
    )
    formula = "claims ~ zone + np.log(age) + C(band) + twin + C(band):zone + C(wide) + cred(make)"
    data = bv.Data.from_frame(big, formula, exposure="years")
    x = np.c_[np.asarray(data.x), np.eye(9)[big.make]]
    dense = bv.Data(x, data.y, data.weight)
    peer = bv.GLM(bv.Poisson(), penalty=np.r_[np.zeros(len(data.x.names)), np.full(9, 50)])
    model, expected = bv.GLM(bv.Poisson(), k=50).fit(data), peer.fit(dense)
    assert model.aliased.sum() >= 2
    close(model.aliased, expected.aliased[:-9])
    close(model.predict(big), expected.predict(x), precision)
    close(model.summary(data).std_error, expected.summary(dense).std_error[:-9], 100 * precision)

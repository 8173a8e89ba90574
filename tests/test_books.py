"""What an actuary asks of a book: frequency × severity, next year, and rating tables."""

import dataclasses
import json
import pickle

import jax
import numpy as np
import openpyxl
import pandas as pd
import pytest
from sklearn import base, ensemble, linear_model, pipeline, preprocessing
from support import agrees, close, mean_agrees
from test_report import Parsed

import bvjax as bv
from bvjax._cli.main import main
from bvjax._learners.tariff import _tariff
from bvjax._report.finding import of_the_level
from bvjax._results.experience import Experience

PURE_PREMIUM = bv.FrequencySeverity(bv.GLM(bv.Poisson()), bv.GLM(bv.Gamma()))


@pytest.fixture(scope="module")
def frame():
    return pd.DataFrame(bv.motor_portfolio(3000)).assign(Year=2020 + np.arange(3000) % 3)


def losses(frame, terms):
    return bv.Data.from_frame(
        frame, f"ClaimAmount ~ {terms}", exposure="Exposure", claims="ClaimNb"
    )


def test_frequency_times_severity():
    frame = pd.DataFrame({"e": [1, 1, 2], "n": [0, 1, 3], "loss": [0, 100, 500], "w": [1, 3, 1]})
    model = PURE_PREMIUM.fit(bv.Data.from_frame(frame, "loss ~ 1", exposure="e", claims="n"))
    close(
        [own.predict(frame)[0] for own in (model.frequency, model.severity, model)], [1, 150, 150]
    )
    close(model.base_rate, 150)
    weighted = bv.Data.from_frame(frame, "loss ~ 1", exposure="e", claims="n", weight="w")
    close(PURE_PREMIUM.fit(weighted).severity.predict(frame), 800 / 6)
    shifted = bv.Data(np.zeros((3, 0)), frame.loss / frame.e, frame.e, np.log(2), claims=frame.n)
    close(PURE_PREMIUM.fit(shifted).frequency.predict(shifted.x, offset=0), 0.5)


@pytest.mark.parametrize(
    ("claims", "loss", "message"),
    [
        ([0, 1], [5, 5], "though there is a loss, in row 0"),
        ([1, 1], [0, 5], r"no loss, which Gamma\(\) excludes, in row 0"),
        ([-1, 1], [5, 5], "negative"),
        ([0, 0], [0, 0], "No row has a claim"),
        (None, [5, 5], "no `claims`"),
    ],
)
def test_claims_and_losses_must_agree(claims, loss, message):
    frame = pd.DataFrame({"n": claims, "loss": loss})
    with pytest.raises(ValueError, match=message):
        PURE_PREMIUM.fit(bv.Data.from_frame(frame, "loss ~ 1", claims=claims and "n"))


@pytest.mark.thorough
def test_a_simulation_draws_counts_and_then_sizes(frame, key):
    data = losses(
        frame.assign(Exposure=frame.Exposure * 20, ClaimNb=frame.ClaimNb * 20), "VehPower"
    )
    world = bv.Simulation.from_model(model := PURE_PREMIUM.fit(data), data)
    truth, run = model.predict(data.x), {"key": key, "replicates": 200}

    def keep(fit, rows):
        deviances = (
            rows.share @ bv.Tweedie(1.5).deviance(rows.y, own)
            for own in (truth, fit.predict(data.x))
        )
        return rows.claims.sum(), rows.share @ rows.y, *deviances

    claims, rate, noise, fitted = bv.replicate(PURE_PREMIUM, world, keep, **run)
    result = bv.decompose(PURE_PREMIUM, world, **run)
    mean_agrees(claims, data.claims.sum())
    mean_agrees(rate, data.share @ truth)
    mean_agrees(noise, result.noise)
    close(result.train_error, fitted.mean(), 1e-6)
    agrees(result, "bias2", 0)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "formula", "exposure", "claims"),
    [
        ("dataCar", "claimcst0 ~ veh_value + area + agecat", "exposure", "numclaims"),
        ("beMTPL97", "amount ~ ageph + bm + coverage", "expo", "nclaims"),
    ],
)
def test_a_simulation_resembles_a_real_book(name, formula, exposure, claims, data_folder, key):
    frame = pd.read_parquet(data_folder / f"{name}.parquet")
    data = bv.Data.from_frame(frame, formula, exposure=exposure, claims=claims)
    truth = (model := PURE_PREMIUM.fit(data)).predict(data.x)
    sampler = bv.Simulation.from_model(model, data).sampler(key)
    close((sampler.draw(key, 0).y > 0).mean(), (data.y > 0).mean(), 0.1)
    close(
        data.share @ sampler.noise(model.family),
        data.share @ model.family.deviance(data.y, truth),
        0.1,
    )


def test_each_period_is_scored_by_those_before(key):
    data = bv.Data(np.zeros((6, 0)), [9, 1, 3, 50, 7, 4], [1, 1, 1, 0, 2, 1])
    source = bv.Rolling(data, ["2024-01", "2021-12", "2021-12", "2022-06", "2023-01", "2024-01"])
    result = bv.decompose(learner := bv.GLM(bv.Gaussian()), source, key=key)
    close(result.pointwise.total, [4.5**2, np.nan, np.nan, np.nan, 25, 0.25])
    close([result.total, bv.risk(learner, source, key=key)], (4.5**2 + 50 + 0.25) / 4)
    assert result.replicates == 2
    for months in ["Jan", "Feb"], ["2024-Jan", "2024-Feb"], ["12.2023", "01.2024"]:
        with pytest.raises(ValueError, match="does not say its order"):
            bv.Rolling(data, months * 3)
    with pytest.raises(ValueError, match="two or more"):
        bv.Rolling(data, [1, 1, 1, 2, 1, 1])


@pytest.mark.thorough
def test_a_level_first_seen_later(key):
    frame = pd.DataFrame({"t": [1, 1, 2, 2, 3, 3], "g": list("ababac"), "y": [1, 3, 1, 3, 1, 7]})
    pairs = {
        terms: (
            bv.GLM(bv.Gaussian(), k=k),
            bv.Rolling(bv.Data.from_frame(frame, f"y ~ {terms}"), frame.t),
        )
        for terms, k in {"g": None, "cred(g)": 1e-6}.items()
    }
    with pytest.warns(match="mark the factor with cred"):
        result = bv.compare(pairs, key=key)
    assert result.failed.tolist() == [1, 0]
    close(result.pointwise.total[1, -1], 25, 1e-6)


@pytest.mark.thorough
def test_formulas_are_compared_on_the_same_resamples(frame, key):
    def source(terms, frame=frame):
        data = bv.Data.from_frame(frame, f"ClaimNb ~ {terms}", exposure="Exposure")
        return bv.Bootstrap(data.take(frame.Year < 2022), data.take(frame.Year == 2022))

    theirs = bv.Sklearn(linear_model.PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-12))
    ours, run = bv.GLM(bv.Poisson()), {"key": key, "replicates": 6}
    result = bv.compare(
        {"GLM": (ours, source("DrivAge")), "theirs": (theirs, source("I(2 * DrivAge)"))}, **run
    )
    close(result.variance[0], result.variance[1], 1e-5)
    assert result.se_vs_best.max() < 1e-7
    with pytest.raises(ValueError, match="'a' and 'b' differ"):
        bv.compare({"a": (ours, source("1")), "b": (ours, source("1", frame[::-1]))}, **run)


def test_a_lasso_that_is_tuned_stays_in_its_part():
    tuned = bv.Tuned(PURE_PREMIUM, "frequency.l1", by=5)
    assert jax.tree.structure(tuned.specialized()) == jax.tree.structure(tuned)
    assert jax.tree.structure(PURE_PREMIUM.specialized()) != jax.tree.structure(PURE_PREMIUM)


def test_an_estimator_declares_its_loss():
    tweedie = pipeline.make_pipeline(
        preprocessing.StandardScaler(), linear_model.TweedieRegressor(power=1.3)
    )
    estimators = tweedie, ensemble.HistGradientBoostingRegressor("gamma"), linear_model.Ridge()
    assert [bv.Sklearn(own).loss for own in estimators] == [bv.Tweedie(1.3), bv.Gamma(), None]

    class LikeLightGBM(base.RegressorMixin, base.BaseEstimator):
        def __init__(self, objective, tweedie_variance_power):
            self.objective, self.tweedie_variance_power = objective, tweedie_variance_power

        fit = predict = lambda self, *arrays: self

    assert bv.Sklearn(LikeLightGBM("tweedie", 1.2)).loss == bv.Tweedie(1.2)


def rate_from_tables(model, tables, frame):
    rate = pd.Series(float(model.base_rate), frame.index)
    for rating in tables.values():
        rate *= frame.join(rating.to_frame().estimate, on=list(rating.columns)).estimate
    return rate


@pytest.mark.parametrize(
    "terms",
    [
        "bs(DrivAge, df=4) + C(Area, contr.treatment('C')) + np.log(Density) + VehGas*VehPower",
        pytest.param(
            "VehAge:DrivAge + DrivAge:VehPower + VehPower + cred(VehPower) + smooth(BonusMalus)"
            " + cred(VehGas, Area)",
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_the_tables_multiply_to_the_prediction(terms, frame):
    k = {"frequency.k": 9, "severity.k": 20} if "cred" in terms else {}
    model = PURE_PREMIUM.replace(**k).fit(data := losses(frame, terms))
    for own, rows in [
        (pickle.loads(pickle.dumps(model)), data),
        (model.frequency, data.frequencies()),
    ]:
        rate = rate_from_tables(own, tables := own.ratings(rows), frame).dropna()
        assert len(rate) > 50
        close(rate, own.predict(frame.loc[rate.index]))
        close([table.weight.sum() for table in tables.values()], frame.Exposure.sum())
    for table in model.ratings(data).values():
        close(table.parts["frequency"] * table.parts["severity"], table.estimate)


def test_a_table_has_its_base_and_intervals(frame):
    formula = "ClaimNb ~ C(Area, contr.treatment('C')) + DrivAge + Density"
    model = bv.GLM(bv.Poisson()).fit(
        data := bv.Data.from_frame(frame, formula, exposure="Exposure")
    )
    tables, summary = model.ratings(data), model.summary(data)
    area, age, coef = tables["Area"].to_frame(), tables["DrivAge"].to_frame(), summary.to_frame()
    reach = 1.959964 * coef.std_error * float(summary.overdispersion) ** 0.5
    close(area.loc["C", ["estimate", "low", "high"]], 1)
    close(np.log(area.high.drop("C")), (coef.coef + reach)[1:6])
    median = np.quantile(frame.DrivAge, 0.5, weights=frame.Exposure, method="inverted_cdf")
    close(np.log(age.high / age.estimate), abs(age.index - median) * reach["DrivAge"], 0, 1e-9)
    assert 60 < len(tables["Density"].levels) <= 100

    close(bv.plot.relativities(model, data, "DrivAge").lines[0].get_ydata(), age.estimate)
    expected = (frame.Exposure * np.asarray(model.predict(frame))).groupby(frame.Area).sum()
    close(bv.plot.actual_expected(model, data, "Area").lines[0].get_ydata(), expected / area.weight)
    assert len(bv.plot.actual_expected(model, data).lines[0].get_ydata()) == 10


def test_a_segment_of_one_row_has_the_error_of_its_weight():
    rng = np.random.default_rng(0)
    x, weight = np.arange(2000) % 2, rng.uniform(50, 150, 2000)
    data = bv.Data(x, rng.poisson(weight * (1 + x)) / weight, weight)
    found = Experience.of(bv.GLM(bv.Poisson()).fit(data), data, np.minimum(np.arange(2000), 3))
    close(found.error, np.sqrt(found.expected / found.weight), 0.15)
    assert of_the_level(found) == ""
    assert "too high" in of_the_level(dataclasses.replace(found, actual=0.9 * found.actual))


def test_a_true_model_is_seldom_called_too_high_or_low():
    x, alarms = np.linspace(0.05, 0.15, 1000), 0
    model = bv.Custom(lambda data, key: 1.0, jax.numpy.multiply).fit(bv.Data(x, x))
    for rng in map(np.random.default_rng, range(100)):
        groups = np.arange(1000) % 40
        skewed = bv.Data(x, rng.poisson(x) * rng.lognormal(-1.125, 1.5, 1000))
        grouped = bv.Data(x, rng.poisson(9 * x * rng.gamma(2, 0.5, 40)[groups]) / 9, groups=groups)
        alarms += sum(bool(of_the_level(Experience.of(model, own))) for own in (skewed, grouped))
    assert alarms <= 5


def test_a_value_beyond_a_spline_is_named(frame):
    data = bv.Data.from_frame(frame, "ClaimNb ~ bs(DrivAge, df=4)")
    with pytest.raises(ValueError, match="row 2"):
        type(data.x).from_frame(pd.DataFrame({"DrivAge": [30, 40, 400]}), data.x.schema)


@pytest.mark.parametrize(
    "bands", [["<25", "25-29", "30 to 99", "100+"], ["<1l", "1-1.5l", ">1.5l"], ["0", "1-9", "10+"]]
)
def test_bands_are_in_numeric_order(bands):
    frame = pd.DataFrame({"band": sorted(bands), "y": range(len(bands))})
    data = bv.Data.from_frame(frame, "y ~ ordered(band)")
    assert list(data.x.schema.curves[0].levels) == bands
    tariff = _tariff(bv.Data.from_frame(frame, "y ~ band"))
    assert tariff.rows(("band",), [], tariff.base).levels == bands


@pytest.mark.parametrize(
    "bands", [["500-999", "1.000-2.000"], ["1-5", "3-9"], ["5-9k", "1-2m"], ["<5", "other"]]
)
def test_doubtful_bands_have_no_order(bands):
    with pytest.raises(ValueError, match="does not say its order"):
        bv.Data.from_frame(pd.DataFrame({"band": bands, "y": [0, 1]}), "y ~ ordered(band)")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--test", "Year == 2022"], "Only held-out rows have C(Year)[2022]"),
        (["--offset", "Density"], "pass --exposure Density"),
    ],
)
def test_the_command_names_a_slip_before_it_fits(frame, options, message, tmp_path, capsys):
    frame.to_csv(path := tmp_path / "a.csv", index=False)
    assert main(["decompose", str(path), "ClaimNb ~ C(Year)", "--family", "poisson", *options]) == 1
    assert message in capsys.readouterr().err


def test_the_spread_is_a_share_of_the_centroid():
    predictions = np.random.default_rng(0).lognormal(size=(70, 5))
    for loss in bv.Gamma(), bv.Gaussian():
        found = bv.decompose_predictions(predictions, loss=loss).pointwise
        close(found.spread, predictions.std(axis=0, ddof=1) / found.centroid)


def test_rows_are_taken_by_position_or_mask(frame):
    data = losses(frame, "Area")
    close(data.take(frame.Year == 2021).claims, data.take(np.arange(1, 3000, 3)).claims)
    for rows in [3000], frame.Year[:5] > 0, frame.Year < 0:
        with pytest.raises(ValueError, match="`rows` must"):
            data.take(rows)


def test_a_report_from_python_says_whether_rows_were_held_out(frame, tmp_path, key):
    formula = "ClaimNb ~ C(Area, contr.treatment('C')) + DrivAge + Density"
    data = bv.Data.from_frame(frame, formula, exposure="Exposure")
    result = bv.decompose_predictions([[1.0, 2], [2, 2], [3, 2]], y=[4, 1])
    bv.report(
        path := tmp_path / "r.html",
        result,
        model=bv.GLM(bv.Poisson()).fit(data),
        data=data,
        test=data.split(key)[1],
    )
    text = " ".join(Parsed(path).texts)
    assert "fitted too" in text
    assert f"could remove about {100 * result.variance / result.total:.1f}%" in text


@pytest.mark.thorough
def test_the_command_compares_books_and_writes_tables(frame, tmp_path, capsys):
    frame.assign(Fuel=frame.VehGas.replace("Diesel", "=1+1")).to_csv(
        tmp_path / "a.csv", index=False
    )
    command = ["decompose", str(tmp_path / "a.csv"), "ClaimAmount ~ C(Fuel) + BonusMalus", "--json"]
    command += ["--exposure", "Exposure", "--claims", "ClaimNb", "--against", "C(Fuel)"]
    command += ["--replicates", "20", "--tables", str(path := tmp_path / "t.xlsx")]
    path.write_text("mine")
    assert main([*command, "--test", "Year > 0"]) == 1
    assert "not in all of them" in capsys.readouterr().err
    assert path.read_text() == "mine"
    assert main([*command, "--test", "Year == 2022", "--report", str(tmp_path / "r.html")]) == 0
    figures = json.loads(capsys.readouterr().out)

    data = losses(frame, terms := ["VehGas + BonusMalus", "VehGas"][figures["best"]])
    test = data.take(frame.Year == 2022)
    means = PURE_PREMIUM.fit(data.take(frame.Year < 2022)).predict(test.x)
    close(min(figures["total"]), test.share @ bv.Tweedie(1.5).deviance(test.y, means), 1e-7)
    book, model = openpyxl.load_workbook(path), PURE_PREMIUM.fit(data)
    assert (book["Fuel"]["A2"].value, book["Fuel"]["A2"].data_type) == ("=1+1", "s")
    close(book["Base"]["B1"].value, model.base_rate)
    close(book["Fuel"]["C3"].value, model.ratings(data)["VehGas"].estimate[1])
    assert book["Base"]["B2"].value.count("+") == terms.count("+")
    assert "Frequency × severity" in book["Base"]["B3"].value
    assert len(book.sheetnames) == 2 + terms.count("+")


@pytest.mark.thorough
def test_the_command_tunes_each_part_of_a_pure_premium(frame, tmp_path, capsys, key):
    frame.to_csv(path := tmp_path / "a.csv", index=False)
    command = ["tune", str(path), "ClaimAmount ~ cred(Area)", "--claims", "ClaimNb", "--json"]
    assert main([*command, "--exposure", "Exposure", "--by", "loo", "--test", "Year == 2022"]) == 0
    severity = json.loads(capsys.readouterr().out)["severity"]
    sizes = losses(frame, "cred(Area)").take((frame.Year < 2022) & (frame.ClaimNb > 0)).severities()
    learner = bv.GLM(bv.Gamma(), k=severity["k"])
    close(severity["risk"], bv.risk(learner, bv.LeaveOneOut(sizes), key=key), 1e-6)


@pytest.mark.thorough
def test_the_command_tunes_curves_by_reml(frame, tmp_path, capsys):
    frame.to_csv(tmp_path / "a.csv", index=False)
    formula = "ClaimNb ~ smooth(DrivAge) + cred(Region)"
    options = ["--family", "poisson", "--by", "reml"]
    assert (
        main(
            ["tune", str(tmp_path / "a.csv"), formula, "--exposure", "Exposure", "--json", *options]
        )
        == 0
    )
    figures = json.loads(capsys.readouterr().out)
    (split_key, key) = jax.random.split(jax.random.key(0))
    train = bv.Data.from_frame(frame, formula, exposure="Exposure").split(split_key)[0]
    close(
        figures["risk"],
        bv.risk(bv.GLM(bv.Poisson(), k=figures["k"]), bv.REML(train), key=key),
        1e-7,
    )
    assert 1 <= figures["curves"]["smooth(DrivAge)"]["df"] < 19

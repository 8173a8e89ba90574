"""Real data, and R's and NIST's answers on it."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
from support import cases, close

import bvjax as bv

pytestmark = pytest.mark.optimized

FAMILIES = {
    "gaussian": lambda _: bv.Gaussian(),
    "poisson": lambda _: bv.Poisson(),
    "gamma": lambda _: bv.Gamma(),
    "inverse_gaussian": lambda _: bv.InverseGaussian(),
    "binomial": lambda _: bv.Binomial(),
    "tweedie": lambda entry: bv.Tweedie(entry["power"]),
    "negative_binomial": lambda entry: bv.NegativeBinomial(entry["theta"]),
}
NIST = ["Norris", "Pontius", "Filip", "Longley", *(f"Wampler{i}" for i in range(1, 6))]


def entries(folder, kind):
    every = json.loads((folder / "reference.json").read_text())["entries"]
    return [entry for entry in every if entry["kind"] == kind]


def load(folder, entry):
    path = folder / entry["data_file"]
    frame = pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path)
    frame = frame.query(entry["subset"]) if entry["subset"] else frame
    for column, expression in entry["derived"].items():
        frame = frame.assign(**{column: frame.eval(expression)})
    for column, levels in (entry["levels"] or {}).items():
        frame = frame.assign(**{column: pd.Categorical(frame[column], levels)})
    options = {"weight": entry["weights"], "offset": entry["offset"]}
    return bv.Data.from_frame(frame, entry["formula"], **options)


def first_fitted(model, data):
    first = data.take(np.arange(20))
    return model.predict(first.x, first.offset)


@pytest.mark.parametrize("number", cases([0, 3], thorough=[1, 2, *range(4, 20)]))
def test_fits_equal_rs(data_folder, number):
    entry = entries(data_folder, "glm")[number]
    learner = bv.GLM(FAMILIES[entry["family"]](entry), link=entry["link"])
    model = learner.fit(data := load(data_folder, entry))
    summary, expected = model.summary(data), entry["polished"]
    close(summary.coef, np.nan_to_num(np.array(expected["coefficients"], float)), 1e-6)
    close(summary.std_error, np.array(expected["std_errors"], float), 1e-6)
    close([summary.deviance, summary.df_residual], [expected["deviance"], entry["df_residual"]])
    close(first_fitted(model, data), expected["fitted_first20"], 1e-6)
    with jax.enable_x64(False):
        narrow = learner.replace().fit(data := load(data_folder, entry))
        close(first_fitted(narrow, data), expected["fitted_first20"], 1e-4)
    close(narrow.aliased, model.aliased)


@pytest.mark.parametrize("number", cases([0], thorough=range(1, 12)))
def test_penalized_fits_equal_glmnets(data_folder, number, precision):
    entry = entries(data_folder, "glmnet")[number]
    data, family = load(data_folder, entry), FAMILIES[entry["family"]](entry)
    total = np.asarray(data.weight, float).sum()
    for point in entry["path"]:
        model = bv.GLM(family, penalty=point["l2"] * total, l1=point["l1"] * total).fit(data)
        expected = np.array(point["polished"]["coefficients"])
        eta = expected[0] + np.asarray(data.x[:20]) @ expected[1:]
        eta += 0 if data.offset is None else np.asarray(data.offset)[:20]
        close(first_fitted(model, data), np.exp(eta) if entry["link"] == "log" else eta, 1e-4)
        close(model.coef == 0, expected[1:] == 0)
        if precision < 1e-6:
            close(np.r_[model.intercept, model.coef], expected, 1e-6)
            close(model.summary(data).deviance, point["deviance"], 1e-6)


def digits(found, certified):
    return -np.log10(np.max(np.abs(np.asarray(found) / certified - 1)) + 1e-16)


@pytest.mark.thorough
@pytest.mark.parametrize("name", NIST)
def test_nist_to_seven_digits_or_as_many_as_lapacks_qr(data_folder, name):
    certified = json.loads((data_folder / "nist/certified.json").read_text())[name]
    table = pd.read_csv(data_folder / certified["data_file"])
    y, x = table.y.to_numpy(float), table.drop(columns="y").to_numpy(float)
    columns = x if name == "Longley" else x ** np.arange(1, certified["degree"] + 1)
    q, r = scipy.linalg.qr(np.c_[np.ones(len(y)), columns], mode="economic")
    wanted = min(7, digits(scipy.linalg.solve_triangular(r, q.T @ y), certified["coefficients"]))
    fits = [(bv.GLM(bv.Gaussian()), columns), (bv.Ridge(0), columns)]
    fits += [] if name == "Longley" else [(bv.Polynomial(certified["degree"]), x)]
    for learner, predictors in fits:
        summary = learner.fit(data := bv.Data(predictors, y)).summary(data)
        # An SVD has the error bound of QR, so rounding decides which of the two comes out ahead.
        allowance = 0.5 * isinstance(learner, bv.Ridge)
        assert digits(summary.coef, certified["coefficients"]) >= wanted - allowance, learner
        close(summary.std_error, certified["std_errors"], 1e-5, 1e-8)


@pytest.mark.thorough
def test_a_replicate_fails_exactly_when_a_level_has_no_claims(data_folder, key):
    entry = next(e for e in entries(data_folder, "glm") if e["id"] == "poisson_rate_dataCar")
    data = load(data_folder, entry)
    body = pd.get_dummies(pd.read_parquet(data_folder / "dataCar.parquet").veh_body).to_numpy(float)

    def keep(model, data):
        return model.status, (data.weight * data.y) @ body

    learner = bv.GLM(bv.Poisson())
    status, claims = bv.replicate(learner, bv.Bootstrap(data, data), keep, key=key, replicates=60)
    separated = (claims == 0).any(axis=1)
    assert 5 < separated.sum() < 30
    close(status, np.where(separated, bv.Status.SEPARATED, bv.Status.OK))

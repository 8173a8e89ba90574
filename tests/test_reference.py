"""Real data, and R's answers on it."""

import json

import numpy as np
import pandas as pd
import pytest
from support import close

import bvjax as bv

FAMILIES = {
    "poisson_offset_Insurance": bv.Poisson(),
    "poisson_rate_dataCar": bv.Poisson(),
    "gamma_log_freMTPL2sev": bv.Gamma(),
    "invgauss_log_dataCar": bv.InverseGaussian(),
    "tweedie_log_WorkersComp": bv.Tweedie(1.5),
    "negbin_log_quine": bv.NegativeBinomial(1.25),
    "aliased_logit_birthwt": bv.Binomial(),
}


def load(folder, name):
    entries = json.loads((folder / "reference.json").read_text())["entries"]
    entry = next(entry for entry in entries if entry["id"] == name)
    path = folder / entry["data_file"]
    frame = pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path)
    frame = frame.query(entry["subset"]) if entry["subset"] else frame
    for column, expression in entry["derived"].items():
        frame = frame.assign(**{column: frame.eval(expression)})
    for column, levels in (entry["levels"] or {}).items():
        frame = frame.assign(**{column: pd.Categorical(frame[column], levels)})
    options = {"weight": entry["weights"], "offset": entry["offset"]}
    return bv.Data.from_frame(frame, entry["formula"], **options), entry


@pytest.mark.parametrize("name", FAMILIES)
def test_fits_equal_rs(data_folder, name):
    data, entry = load(data_folder, name)
    summary = bv.GLM(FAMILIES[name], link=entry["link"]).fit(data).summary(data)
    expected = entry["polished"]
    close(summary.coef, np.nan_to_num(np.array(expected["coefficients"], float)), 1e-6)
    close(summary.std_error, np.array(expected["std_errors"], float), 1e-6)
    close([summary.deviance, summary.df_residual], [expected["deviance"], entry["df_residual"]])


def test_a_replicate_fails_exactly_when_a_level_has_no_claims(data_folder, key):
    data, _ = load(data_folder, "poisson_rate_dataCar")
    body = pd.get_dummies(pd.read_parquet(data_folder / "dataCar.parquet").veh_body).to_numpy(float)

    def keep(model, data):
        return model.status, (data.weight * data.y) @ body

    learner = bv.GLM(bv.Poisson())
    status, claims = bv.replicate(learner, bv.Bootstrap(data, data), keep, key=key, replicates=60)
    separated = (claims == 0).any(axis=1)
    assert 5 < separated.sum() < 30
    close(status, np.where(separated, bv.Status.SEPARATED, bv.Status.OK))

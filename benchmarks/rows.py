"""Each row's work and targets."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import bvjax as bv
from benchmarks.cases import classes, portfolios, rules, tariffs, tuning
from benchmarks.cases.draws import draws
from benchmarks.cases.poisson import fits, redrawn_study, study
from benchmarks.cases.smoothers import (
    loess_study,
    polynomial_sweep,
    ridge_study,
    ridge_sweep,
    tree_study,
)
from benchmarks.peers import by_library


class Row(NamedTuple):
    work: str
    build: Callable
    replicates: int | None  # what `build` takes, if anything
    must: float
    aim: float


_SMALL, _LARGE = {"rows": 1000, "columns": 10}, {"rows": 5000, "columns": 30}
_OWN_DESIGNS = partial(fits, **_SMALL, is_shared=False)
_TREE = partial(tree_study, bv.Tree(5), {"scikit-learn": by_library.tree})
_FOREST = partial(tree_study, bv.Bagging(bv.Tree(8), 50), {"scikit-learn": by_library.forest})
_BOOSTERS = {"scikit-learn": by_library.booster, "its binned version": by_library.binned_booster}
_BOOSTING = partial(tree_study, bv.Boosting(bv.Tree(3), 100), _BOOSTERS)


def _draws(name, low, high, must):
    build = partial(draws, name=name, low=low, high=high)
    return Row(f"{name} draws, means {low:g} to {high:g}", build, 2**21, must, must)


CPU_ROWS = {
    "B1": Row("polynomial sweep", polynomial_sweep, 20_000, 4, 10),
    "B2": Row("Poisson study, 1,000×10", partial(study, **_SMALL), 10_000, 6, 15),
    "B2 fits": Row("Poisson fits, 1,000×10", partial(fits, **_SMALL), 10_000, 6, 15),
    "B3": Row("Poisson study, 5,000×30", partial(study, **_LARGE), 4000, 12, 30),
    "B3 fits": Row("Poisson fits, 5,000×30", partial(fits, **_LARGE), 4000, 12, 30),
    "B4": Row("Poisson study, a design each", partial(redrawn_study, **_SMALL), 4000, 1.5, 4),
    "B4 fits": Row("Poisson fits, a design each", _OWN_DESIGNS, 4000, 1.5, 4),
    "B5": Row("bootstrap of 678,013 policies", portfolios.bootstrap, 200, 15, 40),
    "B5 short": Row("the same", portfolios.bootstrap, 64, 15, 40),
    "B5 long": Row("the same", portfolios.bootstrap, 1000, 15, 40),
    "B6": Row("one fit to 678,013 policies", portfolios.fit, None, 1, 2),
    "B7": Row("tuning five penalties", portfolios.factor_tuning, None, 3, 25),
    "B7 numeric": Row(
        "with a numeric term", partial(portfolios.factor_tuning, "veh_value + "), None, 3, 25
    ),
    "B7 cred": Row("four cred factors and two numbers", tariffs.credibility_tuning, None, 3, 25),
    "B8": Row("loess study", loess_study, 2000, 3, 10),
    "B9": _draws("Poisson", 0.5, 8, 2),
    "B9 rare": _draws("Poisson", 0.01, 0.3, 2),
    "B9 common": _draws("Poisson", 10, 10_000, 2),
    "B9 Gamma": _draws("Gamma", 0.5, 8, 4),
    "B9 Tweedie": _draws("Tweedie", 0.1, 4, 4),
    "B10": Row("sweep of 50 ridge penalties", ridge_sweep, 4000, 1.5, 4),
    "B11": Row("a tree of depth 5", _TREE, 400, 1, 3),
    "B11 forest": Row("forest of 50 trees", _FOREST, 16, 1, 3),
    "B11 boosting": Row("100 rounds of boosting", _BOOSTING, 16, 1, 3),
    "B12": Row("bootstrap of eight factors", tariffs.filed_model, 200, 20, 50),
    "B13": Row("bootstrap of three cred factors", tariffs.credibility, 200, 15, 40),
    "B14": Row("30 lasso penalties on five folds", tariffs.lasso_path, None, 5, 10),
    "B15": Row("bootstrap of Poisson boosting", tariffs.boosting, 10, 2, 7),
    "B16": Row("REML of four smooths and postcodes", tuning.reml, None, 1, 3),
    "B17 ridge": Row("Tuned(Ridge()), a design each", tuning.ridge, 2000, 5, 20),
    "B17 GLM": Row("Tuned(GLM) on a bootstrap", tuning.credibility, 16, 5, 20),
    "B18": Row("bootstrap of softmax regression", classes.softmax, 100, 3, 10),
    "gradient 1": Row("of risk in one penalty", partial(rules.risk_gradient, 10), None, 1 / 3, 0.5),
    "gradient 100": Row("in 100", partial(rules.risk_gradient, 100), None, 1 / 3, 0.5),
    "tenfold rows": Row("40,000 rows", partial(rules.tenfold, 10, 1), None, 1 / 12, 0.1),
    "tenfold replicates": Row("20,000 of them", partial(rules.tenfold, 1, 10), None, 1 / 12, 0.1),
    "tenfold levels": Row(
        "20,000 of them", partial(rules.territory_fit, 400_000), None, 1 / 12, 0.1
    ),
}
GPU_ROWS = {
    "G1": CPU_ROWS["B1"]._replace(replicates=1_000_000, must=3),
    "G2 small": CPU_ROWS["B2"]._replace(replicates=100_000, must=3, aim=10),
    "G2 large": CPU_ROWS["B3"]._replace(replicates=100_000, must=3, aim=10),
    "G3": CPU_ROWS["B4 fits"]._replace(replicates=100_000, aim=3),
    "G4": CPU_ROWS["B5"]._replace(replicates=1000, must=5),
    "G5 cred": CPU_ROWS["B13"]._replace(replicates=1000, must=5, aim=20),
    "G5 separating": Row("bootstrap with failing resamples", tariffs.separating, 1000, 5, 20),
    "G6 tall": Row("ridge, 200×20", partial(ridge_study, rows=200, columns=20), 100_000, 1, 2),
    "G6 wide": Row("ridge, 100×200", partial(ridge_study, rows=100, columns=200), 20_000, 1, 2),
}
ROWS = CPU_ROWS | GPU_ROWS

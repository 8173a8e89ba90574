"""Where prediction error comes from: noise, bias² and variance, in JAX.

A source hands out training sets, a learner turns one into a model, a family scores predictions,
and a verb runs them over many replicates.
"""

from bvjax import plot
from bvjax._base.arrays import Interval
from bvjax._base.pytree import static
from bvjax._base.status import FitError, Status
from bvjax._core.data import Data
from bvjax._core.model import Model
from bvjax._families.classes import Categorical, ZeroOne
from bvjax._families.families import (
    Binomial,
    Gamma,
    Gaussian,
    InverseGaussian,
    NegativeBinomial,
    Poisson,
    Tweedie,
)
from bvjax._families.family import Family
from bvjax._host.portfolio import motor_portfolio
from bvjax._learners.bagging import Bagging
from bvjax._learners.basis import legendre
from bvjax._learners.boosting import Boosting
from bvjax._learners.credibility import Credibility
from bvjax._learners.custom import Custom
from bvjax._learners.frequency_severity import FrequencySeverity
from bvjax._learners.glm import GLM
from bvjax._learners.learner import Learner
from bvjax._learners.loess import Loess
from bvjax._learners.polynomial import Polynomial
from bvjax._learners.ridge import Ridge
from bvjax._learners.sklearn import Sklearn
from bvjax._learners.tree import Tree
from bvjax._report.report import report
from bvjax._results.decomposition import Decomposition
from bvjax._results.merging import merge
from bvjax._results.storage import load, save
from bvjax._results.sweep import Sweep
from bvjax._results.tuning import Tuning
from bvjax._sources.bootstrap import Bootstrap
from bvjax._sources.generator import Generator
from bvjax._sources.kfold import KFold
from bvjax._sources.one_fit import REML, LeaveOneOut
from bvjax._sources.rolling import Rolling
from bvjax._sources.simulation import Simulation
from bvjax._sources.source import Sampler, Source
from bvjax._tuning.tune import tune
from bvjax._tuning.tuned import Tuned
from bvjax._verbs.decompose import compare, decompose, sweep
from bvjax._verbs.exact import exact
from bvjax._verbs.predictions import decompose_predictions
from bvjax._verbs.replicate import replicate
from bvjax._verbs.risk import risk
from bvjax._verbs.two_levels import credibility_risk

__all__ = [
    "GLM",
    "REML",
    "Bagging",
    "Binomial",
    "Boosting",
    "Bootstrap",
    "Categorical",
    "Credibility",
    "Custom",
    "Data",
    "Decomposition",
    "Family",
    "FitError",
    "FrequencySeverity",
    "Gamma",
    "Gaussian",
    "Generator",
    "Interval",
    "InverseGaussian",
    "KFold",
    "Learner",
    "LeaveOneOut",
    "Loess",
    "Model",
    "NegativeBinomial",
    "Poisson",
    "Polynomial",
    "Ridge",
    "Rolling",
    "Sampler",
    "Simulation",
    "Sklearn",
    "Source",
    "Status",
    "Sweep",
    "Tree",
    "Tuned",
    "Tuning",
    "Tweedie",
    "ZeroOne",
    "compare",
    "credibility_risk",
    "decompose",
    "decompose_predictions",
    "exact",
    "legendre",
    "load",
    "merge",
    "motor_portfolio",
    "plot",
    "replicate",
    "report",
    "risk",
    "save",
    "static",
    "sweep",
    "tune",
]

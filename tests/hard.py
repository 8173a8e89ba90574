"""Hard GLM problems, and a check of optimality that shares no code with the solver."""

import numpy as np
from scipy import optimize, special

import bvjax as bv

KINDS = ["rare levels", "heavy tails", "near-collinear", "wide"]


def power(p):
    def derivatives(y, eta):
        return np.exp((2 - p) * eta) - y * np.exp(np.minimum((1 - p) * eta, 700)), np.exp(
            (2 - p) * eta
        )

    return derivatives


def logit(y, eta):
    mean, rest = special.expit(eta), special.expit(-eta)
    return (1 - y) * mean - y * rest, mean * rest


def probit(y, eta):
    up, down = (np.sqrt(2 / np.pi) / special.erfcx(sign * eta / 2**0.5) for sign in (-1, 1))
    return (1 - y) * down - y * up, up * down


# Each learner, and its score and Fisher's weight.
MODELS = {
    "gaussian": (bv.GLM(bv.Gaussian()), lambda y, eta: (eta - y, np.ones_like(y))),
    "poisson": (bv.GLM(bv.Poisson()), power(1)),
    "gamma": (bv.GLM(bv.Gamma()), power(2)),
    "tweedie": (bv.GLM(bv.Tweedie(1.5)), power(1.5)),
    "logit": (bv.GLM(bv.Binomial()), logit),
    "probit": (bv.GLM(bv.Binomial(), link="probit"), probit),
}
ROWS, COLUMNS = 60, 12


def problem(seed, kind, model):
    """Arrays that float32 holds exactly, and penalties. One shape, so that one program serves."""
    rng = np.random.default_rng(seed)
    x, weight = rng.normal(size=(ROWS, COLUMNS)), rng.uniform(0.2, 2, ROWS)
    if kind == "rare levels":
        x[:, :8] = np.eye(9)[rng.choice(9, ROWS, p=rng.dirichlet(np.full(9, 0.7)))][:, 1:]
    elif kind == "heavy tails":
        x, weight = rng.standard_t(1, x.shape), rng.lognormal(0, 3, ROWS)
    elif kind == "near-collinear":
        x[:, 3] = x[:, :3] @ rng.normal(size=3) + 10 ** rng.uniform(-9, -1) * x[:, 3]
    else:
        weight[rng.integers(3, COLUMNS) :] = 0
    signal = np.tanh(x @ rng.normal(size=COLUMNS) / 3)
    tail = rng.lognormal(0, 3 if kind == "heavy tails" else 0.5, ROWS)
    y = {
        "gaussian": signal + tail,
        "poisson": rng.poisson(np.exp(signal) * tail),
        "gamma": np.exp(signal) * tail,
        "tweedie": rng.poisson(np.exp(signal)) * tail,
        "logit": rng.random(ROWS) < special.expit(2 * signal),
        "probit": rng.random(ROWS) < special.ndtr(signal),
    }[model]
    scale = 10.0 ** rng.integers(-3, 4, COLUMNS)
    l2, l1 = (rng.integers(2) * 10 ** rng.uniform(-3, 1) * scale**order for order in (2, 1))
    return [np.asarray(a, np.float32).astype(float) for a in (x * scale, y, weight, l2, l1)]


def distance_from_optimum(model, intercept, coef, aliased, x, y, weight, l2, l1):
    """The root mean square change in η that one more exact scoring step would make."""
    derivatives = MODELS[model][1]
    live = weight > 0
    design, y, weight = np.c_[np.ones(live.sum()), x[live]], y[live], weight[live]
    coef, l2, l1 = np.r_[intercept, coef].astype(float), np.r_[0, l2], np.r_[0, l1]
    eta = design @ coef
    score, information = derivatives(y, eta)
    rows = np.r_[np.sqrt(weight * information)[:, None] * design, np.diag(np.sqrt(l2))]
    norms = np.linalg.norm(rows, axis=0) + 1e-300
    rows, price = rows / norms, l1 / norms
    gradient = (design.T @ (weight * score) + l2 * coef) / norms
    moving = ~np.r_[False, aliased] & ((l1 == 0) | (coef != 0))
    # A lasso's step along nearly collinear columns would end at the first zero.
    rows = np.r_[rows, np.diag(1e-3 * (l1 > 0))]
    inverse = np.linalg.pinv(rows[:, moving], rcond=1e-13)
    move = -inverse.T @ (gradient + price * np.sign(coef))[moving]
    pushed = (np.abs(gradient + rows.T @ move) - price)[~moving]
    size = np.sqrt(weight @ information) * (y.std() + 1e-3 if model == "gaussian" else 1)
    return max(np.linalg.norm(move), pushed.max(initial=0)) / size


def is_separable(model, x, y, weight, l2, l1):
    """By linear programming: whether free columns can move some outcomes only toward bounds."""
    live = weight > 0
    design, y = np.c_[np.ones(live.sum()), x[live][:, (l2 == 0) & (l1 == 0)]], y[live]
    basis, sizes, _ = np.linalg.svd(design / (np.abs(design).max(axis=0) + 1e-300), False)
    basis = basis[:, sizes > 1e-10]
    pull = 2 * y - 1 if model in ("logit", "probit") else -1.0 * (y == 0)
    gains = pull[:, None] * basis
    held = {"A_eq": basis[pull == 0], "b_eq": 0 * y[pull == 0]}
    return optimize.linprog(-gains.sum(axis=0), -gains, 0 * y, **held, bounds=(-1, 1)).fun < -1e-6

"""What a capable user writes without bvjax. Nothing here is held back."""

import jax
import jax.numpy as jnp
import numpy as np


def polynomial_predictions(x, y, test, degree):
    """Batched NumPy: `(replicates, degree, points)` predictions and training errors.

    One Gram matrix and one Cholesky factor for each replicate serve every degree.
    """
    columns = np.polynomial.legendre.legvander(x, degree)
    transposed = columns.transpose(0, 2, 1)
    inverse = np.linalg.inv(np.linalg.cholesky(transposed @ columns))
    along = inverse @ (transposed @ y[..., None])
    coef = np.cumsum(along * inverse, axis=1)[:, 1:]
    at_test = coef.reshape(-1, degree + 1) @ np.polynomial.legendre.legvander(test, degree).T
    explained = np.cumsum(along[..., 0] ** 2, axis=1)[:, 1:]
    train_error = ((y**2).sum(axis=1)[:, None] - explained) / x.shape[1]
    return at_test.reshape(len(x), degree, -1), train_error


def numpy_polynomial_sweep(truth, rows, sd, test, degree, replicates, chunk=250):
    rng, target = np.random.default_rng(0), truth(test)
    first = second = train = 0
    for _ in range(replicates // chunk):
        x = rng.uniform(-1, 1, (chunk, rows))
        y = truth(x) + sd * rng.standard_normal(x.shape)
        errors, train_error = polynomial_predictions(x, y, test, degree)
        errors -= target
        first, second = (
            first + errors.sum(axis=0),
            second + np.einsum("rdm,rdm->dm", errors, errors),
        )
        train += train_error.sum(axis=0)
    bias2 = (first / replicates) ** 2
    return bias2.mean(axis=1), (second / replicates - bias2).mean(axis=1), train / replicates


def numpy_newton(x, y, start=None):
    """A Poisson fit; `x` has its constant column."""
    if start is None:
        start = np.r_[np.log(y.mean()), np.zeros(x.shape[1] - 1)]
    coef = start
    for _ in range(50):
        mu = np.exp(x @ coef)
        step = np.linalg.solve((x.T * mu) @ x, x.T @ (y - mu))
        coef = coef + step
        # Convergence is quadratic, so this leaves an error near 1e-9.
        if np.abs(step).max() < 3e-5:
            break
    return coef


def numpy_poisson_study(x, mean, replicates, start=None):
    """Draw, fit, predict and split the Poisson deviance, one replicate at a time."""
    rng = np.random.default_rng(0)
    logs = means = train = 0
    for _ in range(replicates):
        y = rng.poisson(mean).astype(float)
        eta = x @ numpy_newton(x, y, start)
        mu = np.exp(eta)
        logs, means = logs + eta, means + mu
        train += 2 * np.mean(y * (np.log(np.maximum(y, 1)) - eta - 1) + mu)
    centroid = np.exp(logs / replicates)
    bias2 = 2 * np.mean(mean * np.log(mean / centroid) - mean + centroid)
    return bias2, 2 * np.mean(means / replicates - centroid), train / replicates


@jax.jit
def vmap_newton(x, outcomes):
    """The same Newton loop under a plain `jax.vmap`, in cache-sized batches."""

    def fit(y):
        def advance(state):
            mu = jnp.exp(x @ state[0])
            step = jnp.linalg.solve((x.T * mu) @ x, x.T @ (y - mu))
            return state[0] + step, jnp.abs(step).max()

        start = jnp.zeros(x.shape[1]).at[0].set(jnp.log(y.mean()))
        return jax.lax.while_loop(lambda state: state[1] >= 3e-5, advance, (start, jnp.inf))[0]

    return jax.lax.map(fit, outcomes, batch_size=20)


def warm_refits(library, x, y, weight):
    """A function from weights to a fitted estimator, warm-started at the fit to `weight`."""
    if library == "glum":
        from glum import GeneralizedLinearRegressor

        model = GeneralizedLinearRegressor(
            family="poisson", alpha=0, warm_start=True, gradient_tol=1e-7
        )
    else:
        from sklearn.linear_model import PoissonRegressor

        model = PoissonRegressor(alpha=0, solver="newton-cholesky", warm_start=True, tol=1e-8)
    x = np.asfortranarray(x)
    model.fit(x, y, sample_weight=weight)
    pooled = model.intercept_, model.coef_.copy()

    def refit(weight):
        model.intercept_, model.coef_ = pooled[0], pooled[1].copy()
        return model.fit(x, y, sample_weight=weight)

    return refit


def glum_fit(frame, terms, claims, exposure):
    """glum's own formulas keep factors as codes. This is the loosest tolerance that agrees."""
    from glum import GeneralizedLinearRegressor

    model = GeneralizedLinearRegressor(
        family="poisson", alpha=0, formula=terms, drop_first=True, gradient_tol=1e-6
    )
    rate = frame[claims] / frame[exposure]
    return model.fit(frame, rate, sample_weight=frame[exposure], context={"np": np})


def glum_search(x, y, weight, penalized, held):
    """Cross-validation of one ridge penalty over 30 values, each warm from the last."""
    from glum import GeneralizedLinearRegressorCV

    splits = [(np.flatnonzero(~rows), np.flatnonzero(rows)) for rows in held]
    model = GeneralizedLinearRegressorCV(
        family="poisson",
        l1_ratio=0,
        alphas=np.geomspace(1, 1e-6, 30),
        P2=penalized,
        cv=splits,
        gradient_tol=1e-7,
    )
    return model.fit(np.asfortranarray(x), y, sample_weight=weight)


def loess(x, y, test, span, surface):
    """The C and Fortran behind R's loess. To interpolate, its default, only approximates."""
    from skmisc.loess import loess

    model = loess(x, y, span=span, surface=surface, trace_hat="approximate")
    model.fit()
    return model.predict(test).values.copy()


def trees():
    from sklearn.tree import DecisionTreeRegressor

    return [DecisionTreeRegressor(max_depth=5)]


def forests():
    from sklearn.ensemble import RandomForestRegressor

    return [RandomForestRegressor(50, max_depth=8, n_jobs=-1)]


def boosters():
    from sklearn.ensemble import GradientBoostingRegressor, HistGradientBoostingRegressor

    binned = HistGradientBoostingRegressor(max_depth=3, min_samples_leaf=1, early_stopping=False)
    return [GradientBoostingRegressor(), binned]

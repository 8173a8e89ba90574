"""glum, scikit-learn, and the code behind R's loess."""

import numpy as np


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


def coded_refits(x, y, weight, ridge, rows):
    """glum on a frame of categories, from the fit to `weight`. A refit predicts `rows`."""
    import tabmat
    from glum import GeneralizedLinearRegressor

    y, weight = np.asarray(y, float), np.asarray(weight, float)
    matrix = tabmat.from_df(x, drop_first=ridge is None)
    test, penalty = matrix[rows, :], {} if ridge is None else {"P2": ridge}
    model = GeneralizedLinearRegressor(
        family="poisson", l1_ratio=0, warm_start=True, gradient_tol=1e-7, **penalty
    )

    def fit(weight):  # glum scales its penalty by the weight
        model.alpha = 0 if ridge is None else 1 / weight.sum()
        return model.fit(matrix, y, sample_weight=weight)

    pooled = fit(weight).intercept_, model.coef_.copy()

    def refit(weight):
        model.intercept_, model.coef_ = pooled[0], pooled[1].copy()
        return fit(weight).predict(test)

    return refit


def boosted_refits(library, x, y, rows):
    """50 rounds of Poisson boosting at depth 4, on the rows that have weight."""
    if library == "LightGBM":
        from lightgbm import LGBMRegressor

        model = LGBMRegressor(
            objective="poisson", n_estimators=50, max_depth=4, min_child_samples=1, verbose=-1
        )
    else:
        from sklearn.ensemble import HistGradientBoostingRegressor

        model = HistGradientBoostingRegressor(
            loss="poisson", max_iter=50, max_depth=4, min_samples_leaf=1, early_stopping=False
        )

    def refit(weight):
        drawn = weight > 0
        return model.fit(x[drawn], y[drawn], sample_weight=weight[drawn]).predict(x[rows])

    return refit


def glum_path(x, y, weight, held, l1):
    """The held-out mean deviance at each `l1`, from one warm path for each fold."""
    from glum import GeneralizedLinearRegressor
    from scipy.special import kl_div

    settings = {"l1_ratio": 1, "drop_first": True, "gradient_tol": 1e-6}
    sums = np.zeros(len(l1))
    for rows in held:
        model = GeneralizedLinearRegressor(
            family="poisson", alpha=list(l1 / weight[~rows].sum()), alpha_search=True, **settings
        )
        model.fit(x[~rows], y[~rows], sample_weight=weight[~rows])
        means = model.predict(x[rows], alpha_index=list(range(len(l1))))
        sums += 2 * weight[rows] @ kl_div(y[rows, None], means)
    return sums / weight.sum()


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


def tree():
    from sklearn.tree import DecisionTreeRegressor

    return DecisionTreeRegressor(max_depth=5)


def forest():
    from sklearn.ensemble import RandomForestRegressor

    return RandomForestRegressor(50, max_depth=8, n_jobs=-1)


def booster():
    from sklearn.ensemble import GradientBoostingRegressor

    return GradientBoostingRegressor()


def binned_booster():
    from sklearn.ensemble import HistGradientBoostingRegressor

    return HistGradientBoostingRegressor(max_depth=3, min_samples_leaf=1, early_stopping=False)

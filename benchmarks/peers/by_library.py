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

"""The linear algebra that JAX and PyTorch share. `xp` is either, and leading axes are a batch."""


def tolerance(xp, like):
    """Newton's convergence is quadratic, so a step this short leaves an error near its square."""
    return 3e-5 if like.dtype == xp.float64 else 1e-3


def newton_step(xp, x, y, weight, coef, ridge=None):
    mu = xp.exp(_times(x, coef))
    hessian = (x.mT * (weight * mu)[..., None, :]) @ x
    gradient = _times(x.mT, weight * (y - mu))
    if ridge is not None:
        hessian, gradient = hessian + xp.diag(ridge), gradient - ridge * coef
    return _linalg(xp, "solve", hessian, gradient[..., None])[..., 0]


def ridge_terms(xp, x, y, test, penalty, cholesky_solve):
    """Predictions, their squares and the training error, from the smaller Gram matrix."""
    centre, level = x.mean(-2)[..., None, :], y.mean(-1)[..., None]
    x, y, is_tall = x - centre, (y - level)[..., None], x.shape[-2] > x.shape[-1]
    gram = x.mT @ x if is_tall else x @ x.mT
    root = _linalg(xp, "cholesky", gram + penalty * xp.eye(gram.shape[-1]))
    coef = cholesky_solve(x.mT @ y, root) if is_tall else x.mT @ cholesky_solve(y, root)
    at_test = coef[..., 0] @ test.mT + level - (centre @ coef)[..., 0]
    return at_test, at_test**2, ((x @ coef - y)[..., 0] ** 2).mean(-1)


def poisson_terms(xp, x, y, weight, coef, test):
    """What the split of a Poisson deviance sums: η and μ at `test`, and the training deviance."""
    eta, at_test = _times(x, coef), _times(test, coef)
    deviance = y * (xp.log(xp.where(y > 0, y, 1)) - eta - 1) + xp.exp(eta)
    return at_test, xp.exp(at_test), 2 * (weight * deviance).mean(-1)


def polynomial_fits(xp, x, y, test, degree):
    """Predictions and training errors of every degree, from one Cholesky factor."""
    columns = _legendre(xp, x, degree)
    inverse = _linalg(xp, "inv", _linalg(xp, "cholesky", columns.mT @ columns))
    along = inverse @ (columns.mT @ y[..., None])
    coef, explained = (along * inverse).cumsum(-2), (along[..., 0] ** 2).cumsum(-1)
    train_error = ((y**2).sum(-1)[..., None] - explained) / x.shape[-1]
    return coef[..., 1:, :] @ _legendre(xp, test, degree).mT, train_error[..., 1:]


def polynomial_terms(xp, x, noise, test, degree):
    at_test, train_error = polynomial_fits(xp, x, xp.sin(xp.pi * x) + noise / 2, test, degree)
    errors = at_test - xp.sin(xp.pi * test)
    return errors, errors**2, train_error


def _linalg(xp, name, *arguments):
    """PyTorch's usual forms wait for the device, and raise at one singular replicate."""
    unchecked = getattr(xp.linalg, f"{name}_ex", None)
    return unchecked(*arguments)[0] if unchecked else getattr(xp.linalg, name)(*arguments)


def _legendre(xp, x, degree):
    columns = [x**0, x]
    for n in range(1, degree):
        columns.append(((2 * n + 1) * x * columns[-1] - n * columns[-2]) / (n + 1))
    return xp.stack(columns, -1)


def _times(matrix, vector):
    return vector @ matrix.mT if matrix.ndim == 2 else (matrix @ vector[..., None])[..., 0]

"""What a result says, in a few plain sentences."""

import numpy as np

from bvjax._results.decomposition import Decomposition
from bvjax._results.experience import Experience
from bvjax._results.sweep import Sweep

_NEGLIGIBLE_MISS = 0.02
_IF_TRUE = (
    "These figures are measured against an assumed truth, as in a simulation, and hold if that is "
    "right. They favour a model of its form, which only real held-out rows can test."
)


def finding(result: Decomposition | Sweep) -> list[str]:
    """Paragraphs: which model, by how much and how surely; and what more data could do."""
    caveat = [_IF_TRUE] * (result.scoring.truth is not None)
    if not isinstance(result, Sweep):
        return [*caveat, _of_more_data(result)]
    if result.best is None:
        return ["Every model failed on some training sets, so none can be called the best."]
    return [*caveat, _of_the_choice(result, result.best), _of_more_data(result[result.best])]


def of_the_level(found: Experience) -> str:
    """Nothing, unless the predictions as a whole are plainly too high or too low."""
    if found.ratio is None:
        return ""
    ratio, error = found.ratio
    # On the log scale: rows that lack the rare large claims have a low mean, and a low error too.
    if not ratio > 0 or abs(np.log(ratio)) <= max(3 * error / min(ratio, 1), _NEGLIGIBLE_MISS):
        return ""
    return (
        f"The predictions are too {'low' if ratio > 1 else 'high'}: in the rows checked below, "
        f"actual is {ratio:.1%} ± {error:.1%} of expected."
    )


def name_of(sweep: Sweep, place: int) -> str:
    names, label = list(sweep.settings[place]), sweep.labels()[place]
    return f"“{label}”" if names == ["name"] else f"{', '.join(names)} = {label}"


def _of_the_choice(sweep: Sweep, best: int) -> str:
    excess, error = np.asarray(sweep.vs_best), np.asarray(sweep.se_vs_best)
    is_rival = (np.asarray(sweep.best_within) == best) & (np.arange(len(sweep)) != best)
    words = [f"Of the {len(sweep)} models, {name_of(sweep, best)} predicts best."] * (
        len(sweep) > 1
    )
    if (rivals := np.flatnonzero(is_rival & np.isfinite(excess))).size:
        second = int(rivals[excess[rivals].argmin()])
        size = float(sweep._error[second])
        gain = f"{_percent(excess[second] / size)} ± {_percent(error[second] / size)}"
        words.append(f"Its error is {gain} lower than that of the next, {name_of(sweep, second)}.")
        close = rivals[~(excess[rivals] > 2 * error[rivals])]
        if not close.size:
            words.append("That is over two standard errors, and so hardly due to chance.")
        else:
            others = "that one" if close.tolist() == [second] else f"{close.size} of the others"
            words.append(f"That does not settle it: chance alone could put it ahead of {others}.")
    if failed := np.count_nonzero(sweep.failed):
        words.append(f"{failed} failed on some training sets, and could not be chosen.")
    return " ".join(words)


def _of_more_data(result: Decomposition) -> str:
    failed, result = int(result.failed), result._without_failures()
    total, variance = result.total, result.variance
    if total is None or variance is None or not total >= variance >= 0 or total == 0:
        return (
            "This study does not show how much of the error more data could remove. A simulation "
            "from the fitted model does, and usually a bootstrap."
        )
    assert result.se.variance is not None
    share = f"{_percent(variance / total)} ± {_percent(result.se.variance / total)}"
    words = [f"More data could remove about {share} of the error, which is its variance."]
    if result.noise is not None and result.bias2 is not None:
        bias2, noise = (
            _percent(max(float(own / total), 0)) for own in (result.bias2, result.noise)
        )
        words.append(f"A better model could remove {bias2}, and {noise} is chance that none can.")
    else:
        words.append("The rest is chance in the outcomes, or what the model's form cannot follow.")
    words += [f"But {failed:,} of the fits failed, so the variance is in truth higher."] * bool(
        failed
    )
    words += ["A few fits carry that variance, so it is uncertain."] * bool(result.heavy_tailed)
    return " ".join(words)


def _percent(share: object) -> str:
    value = 100 * float(share)  # type: ignore[arg-type]
    small = np.format_float_positional(value, 2, fractional=False, trim="-")
    return f"{value:.1f}%" if value >= 10 else f"{small}%"

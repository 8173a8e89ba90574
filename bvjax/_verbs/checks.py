"""Whether learners, a source and a loss go together."""

from collections.abc import Sequence

from bvjax._families.classes import ANY_CLASSES, classes_of
from bvjax._families.families import Gaussian
from bvjax._families.family import Family, as_loss
from bvjax._host.messages import listing
from bvjax._learners.learner import Learner, require_outputs
from bvjax._sources.source import Sampler, Source


def loss_of(pairs: Sequence[tuple[Learner, Source]], loss: Family | None) -> Family:
    """The caller's `loss`, else the sources', else the learners', else Gaussian."""
    if loss is not None:
        return as_loss(loss, "loss")
    for side in (1, 0):
        asked = dict.fromkeys(own for pair in pairs if (own := pair[side].loss) is not None)
        if any(classes_of(own) for own in asked):
            asked.pop(ANY_CLASSES, None)
        if len(asked) > 1:
            raise ValueError(
                f"The deviances of {listing(asked)} cannot be compared. Choose one with `loss`."
            )
        if asked:
            return next(iter(asked))
    return Gaussian()


def check_run(learners: Sequence[Learner], sampler: Sampler, loss: Family | None) -> None:
    if loss is not None:
        sampler.check(loss.public)
    if not sampler.knows_truth and sampler.pooled is not None:
        learners[0].check(sampler.pooled)
    for learner in learners:
        require_outputs(learner, (sampler.observed(loss or Gaussian()) or sampler.test).y)
        learner.check_settings(sampler.test.x)


def refuse_reml(sampler: Sampler) -> None:
    if sampler.criterion == "reml":
        raise ValueError("REML is a criterion for `risk` and `tune` alone. Use bv.LeaveOneOut.")

"""How a fit can end, and what to do about it."""

import enum

import jax.numpy as jnp
from jax import Array


class Status(enum.IntEnum):
    """How a fit ended. `model.status` is an integer array that compares with these."""

    OK = 0
    NOT_CONVERGED = 1
    SEPARATED = 2
    ILL_CONDITIONED = 3
    INVALID = 4


class FitError(RuntimeError):
    """A fit that has no trustworthy answer."""

    def __init__(self, message: str, status: Status | None = None) -> None:
        super().__init__(message)
        self.status = status


def unless_invalid(is_valid: Array, status: Array | int = Status.OK) -> Array:
    return jnp.where(is_valid, status, Status.INVALID).astype(jnp.int32)


# Why a replicate counts as failed: a status, or this.
OUT_OF_RANGE = len(Status)

UNDETERMINED = (
    "A row cannot be estimated if the training rows lack its level, or its combination of aliased "
    "columns: mark the factor with cred(), add a penalty, or merge levels."
)

# Each cause of failure, and its remedy.
CAUSES: dict[int, tuple[str, str]] = {
    Status.NOT_CONVERGED: (
        "NOT_CONVERGED: no usable fit was found",
        "A GLM may need its default link or a penalty. Your own code must not raise or give NaN.",
    ),
    Status.SEPARATED: (
        "SEPARATED: no finite estimate exists, as for a level with no claims",
        "For a rare level in a GLM, add a penalty, mark it with cred(), or merge levels. With no "
        "claim at all, use more data.",
    ),
    Status.ILL_CONDITIONED: (
        "ILL_CONDITIONED: this precision cannot give a trustworthy answer",
        "Leave float32 for float64, centre outcomes that are far from 0, centre columns before "
        "taking their powers and products, remove nearly collinear ones, or raise a penalty or k "
        "that is nearly 0.",
    ),
    Status.INVALID: (
        "INVALID: the data or settings hold NaN or a value outside its range, or no row has weight",
        "Fit one training set outside jit and vmap to see which rows.",
    ),
    OUT_OF_RANGE: (
        "a prediction is NaN or lies outside the range of the loss",
        f"{UNDETERMINED} Otherwise use a link that keeps predictions in range, or score with "
        "loss=bv.Gaussian().",
    ),
}
CLASSES_OUT_OF_RANGE = (
    f"{UNDETERMINED} Probabilities of classes must be above 0 and sum to 1, except under "
    "loss=bv.ZeroOne()."
)

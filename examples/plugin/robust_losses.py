"""Two losses for a lossd server. Install this folder beside it, and restart it."""

from torch import Tensor

from lossd_service.losses import Real, Terms, loss, number


@loss(prediction=Real, target=Real, width=number(1.0, "The residual that pulls hardest.", gt=0))
def cauchy(prediction: Tensor, target: Tensor, width: Tensor) -> Tensor:
    """A loss that lets go of outliers.

    log(1 + ((p − t) / width)²) per element
    """
    # The terms are enough: autograd finds the gradient and the Hessian.
    return ((prediction - target) / width).square().log1p()


@loss(prediction=Real, target=Real, expectile=number(0.5, "The expectile to be predicted.", gt=0, lt=1))
def expectile(prediction: Tensor, target: Tensor, expectile: Tensor) -> Terms:
    """Asymmetric least squares.

    expectile·(p − t)² where p < t, else (1 − expectile)·(p − t)², per element
    """
    residual = prediction - target
    weight = 0.5 + (0.5 - expectile) * residual.sign()
    return Terms(
        weight * residual * residual, gradient=lambda: 2 * weight * residual, hessian=lambda: 2 * weight
    )

"""The mathematics: one file a family. Importing this package registers every loss, plug-ins' too.

What it exports is what a plug-in needs.
"""

from . import (  # noqa: F401
    binary,
    boxes,
    caffe,
    categorical,
    divergence,
    embedding,
    focal,
    forecast,
    likelihood,
    margin,
    overlap,
    penalties,
    policy,
    queries,
    ranking,
    regression,
    sequence,
    survival,
)
from .checkpoints import checkpoint
from .inputs import (
    Axes,
    Distribution,
    Finite,
    Fraction,
    Input,
    Labels,
    Logits,
    NonNegative,
    Positive,
    Probability,
    Real,
    Sign,
    Vector,
)
from .options import choice, flag, number
from .plugins import load_plugins
from .registry import LOSSES, Form, Loss, Rule, Terms, Traits, loss, sqrt

# The options that add a penalty on a linear model's coefficients.
PENALTIES = {"l1": penalties.l1_penalty, "l2": penalties.l2_penalty}

__all__ = [
    "LOSSES",
    "Axes",
    "Distribution",
    "Finite",
    "Form",
    "Fraction",
    "Input",
    "Labels",
    "Logits",
    "Loss",
    "NonNegative",
    "Positive",
    "Probability",
    "Real",
    "Rule",
    "Sign",
    "Terms",
    "Traits",
    "Vector",
    "checkpoint",
    "choice",
    "flag",
    "loss",
    "number",
    "sqrt",
]

load_plugins()

"""The mathematics: one file a family. Importing this package registers every loss."""

from . import binary, caffe, categorical, margin, penalties, regression  # noqa: F401
from .inputs import Axes, Input
from .registry import LOSSES, Form, Loss, Rule, Terms, Traits, loss

__all__ = ["LOSSES", "Axes", "Form", "Input", "Loss", "Rule", "Terms", "Traits", "loss"]

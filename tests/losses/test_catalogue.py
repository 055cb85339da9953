"""What the catalogue and the manual say of the losses is true."""

import re
import runpy
from pathlib import Path

import pytest

from lossd import NotFound
from lossd_service.engine import catalogue

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("name", catalogue.names())
def test_the_example_runs_and_offers_what_is_described(engine, name):
    about = catalogue.describe(name)
    fields = about["example"] | {"hessian": about["hessian"]}
    result = (engine.gradient if about["differentiable"] else engine.loss)(name, **fields)
    assert about["summary"] and about["formula"] and result.count > 0
    outputs = {each["name"] for each in about["inputs"] if each["differentiable"]} & fields.keys()
    assert result.gradients.keys() == outputs
    assert result.hessians.keys() == (outputs if about["hessian"] else set())


def test_the_manual_s_catalogue_is_current():
    generator = runpy.run_path(str(DOCS / "generate_losses.py"))
    assert generator["PAGE"].read_text("utf-8") == generator["render"](), "run python docs/generate_losses.py"


def foreign_names():
    for theirs, ours in re.findall(
        r"^\| (`.*?) \| `(\w+)`", (DOCS / "coming-from.md").read_text("utf-8"), re.M
    ):
        yield from ((name, ours) for name in re.findall(r"`(\w+)`", theirs))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        *foreign_names(),
        ("torch.nn.functional.mse_loss", "mse"),
        ("neg_mean_absolute_error", "mae"),
        ("softmax_cross_entropy_with_integer_labels", "cross_entropy"),
        ("reg:squarederror", "mse"),
        ("SoftmaxWithLossLayer", "softmax_loss"),
        ("hubber", "huber"),
    ],
)
def test_another_library_s_name_leads_to_ours(theirs, ours):
    with pytest.raises(NotFound, match=f"`{ours}`"):
        catalogue.describe(theirs)

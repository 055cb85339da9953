"""Every option and optional input, in every form of every loss, changes the result or is refused."""

import numpy as np
import pytest
from losses.calls import CASES, FORMS, Case, draw, other_values, per_term

from lossd import InvalidArgument
from lossd_service.engine import catalogue
from lossd_service.losses.inputs import SHARED

ROWS = WIDTH = 6  # equal, so that any axis could be that of the classes
# What to try for the fields whose values the registry does not bound.
COMMON = {
    "reduction": ["mean", "sum", "none"],
    "scale": [2.0],
    "dtype": ["float32"],
    "hessian": [True],
    "keep_axes": [[0]],
    "finish": [False],
    "n_features": [3],
    "l1": [0.5],
    "l2": [0.5],
}


def trials(case, fields, gradient):
    """For each field that the loss lists, the values of which each must act or be refused."""
    loss, about = case.loss, catalogue.describe(case.name)
    for option in about["options"]:
        name = option["name"]
        if name == "axis":
            values = [0, 7]
        elif name == "wrt":
            values = [[] if gradient else [case.form.first]]
        elif name == "ignore_index":
            values = [int(fields["target"].flat[0])] if "target" in fields else [0]
        else:
            values = COMMON.get(name) or other_values(loss.options[name])
            assert values, f"there is nothing to try for {name}"
        yield from ((name, it) for it in values if it != fields.get(name, option["default"]))
    for index, form in enumerate(loss.forms):
        for name in form.inputs.keys() - form.required:
            yield name, draw(Case(loss.name, index, {}, (name,)), ROWS, WIDTH)[name]
    yield "sample_weight", np.arange(1.0, ROWS + 1)


def settings(case):
    """Calls in which an option may show: it is enough that it does so in one."""
    fields = draw(case, ROWS, WIDTH)
    yield from (draw(case, ROWS, WIDTH, seed) for seed in range(4))
    if "target" in fields:  # whole numbers, for `ignore_index` to meet
        yield fields | {"target": np.ceil(fields["target"])}
    yield fields | {"sample_weight": np.arange(1.0, ROWS + 1) / 4}
    yield fields | {"reduction": "none"}
    yield from (draw(it, ROWS, WIDTH) for it in CASES if it.form is case.form and it.extras)
    yield fields | {name: fields[name] * 20 for name in case.outputs}
    for name in per_term(case, fields):  # ties and repeats, or too few steps
        yield fields | {name: np.ones_like(fields[name])}
    # A second axis of terms, so that there are more terms than examples, and distances within a margin.
    twice = {name: np.stack([it, it], -1) for name, it in fields.items() if np.shape(it)[:1] == (ROWS,)}
    yield fields | {name: it for name, it in twice.items() if case.form.inputs[name].axes not in SHARED}
    yield fields | {name: fields[name] / 20 for name in case.outputs}


def acted(outcome, plain):
    """Whether an option changed the outcome, or was refused. It may also end a refusal."""
    if isinstance(outcome, InvalidArgument) or isinstance(plain, InvalidArgument):
        return isinstance(outcome, InvalidArgument) != isinstance(plain, InvalidArgument)
    one, other = ({"value": np.array(it.value), **it.outputs} for it in (outcome, plain))
    return one.keys() != other.keys() or any(one[name].tobytes() != other[name].tobytes() for name in one)


@pytest.mark.parametrize("case", FORMS, ids=str)
def test_every_option_acts_or_is_refused(engine, case):
    for gradient in {False, bool(case.form.outputs)}:
        tried, shown = set(), set()
        for fields in settings(case):
            changes = list(trials(case, fields, gradient))
            plain, *changed = engine.together(
                [(case.name, gradient, fields | dict(it)) for it in [(), *([change] for change in changes)]]
            )
            for (name, value), outcome in zip(changes, changed, strict=True):
                key = name, value if isinstance(value, str) else None
                tried.add(key)
                if acted(outcome, plain):
                    shown.add(key)
        assert shown and not tried - shown, f"ignored: {tried - shown}"

"""Calls at the extremes and near a perfect fit, drawn from the registry, and their check against float64."""

import numpy as np
import torch
from losses.calls import Case, draw, per_term
from losses.driver import arrays, full_call

from lossd_service.losses import Axes

DIGITS = 1e-3  # what a result may be off by, as a share of the largest number of its row
# Small and large numbers, and those whose exponential or square is at an end of a type's range.
_SIZES = [
    0,
    1e-30,
    1e-22,
    1e-8,
    1e-3,
    0.3,
    1,
    1,
    5,
    17,
    30,
    45,
    60,
    80,
    88,
    95,
    110,
    1e4,
    1e12,
    2e19,
    1e25,
    1e36,
]
SIZES = {
    np.float32: [*_SIZES, 3e38],
    np.float64: [*_SIZES, 1e-300, 1e-170, 360, 600, 700, 740, 800, 1e100, 2e154, 1e200, 1e300],
}
# Options at their own extremes, which the registry's cases do not reach.
FURTHER = [
    *[
        Case("tweedie", form, {"power": power})
        for form in (0, 1)
        for power in (-30, 0, 1, 1.01, 1.95, 1.99, 2, 2.01, 3, 30)
    ],
    *[Case("distillation", 0, {"temperature": temperature}) for temperature in (0.01, 100, 1e6)],
]


def extreme_noise(random, shape, dtype):
    """Half the rows are of one size throughout, and the others mix sizes."""
    sizes = random.choice(SIZES[dtype], shape)
    sizes[::2] = sizes[::2][(slice(None), *[slice(1)] * (len(shape) - 1))]
    return sizes * random.uniform(0.85, 1, shape) * random.choice([-1, 1], shape)


def _drawn(case, fields, dtype, noise_for):
    """The call with its terms' real inputs drawn anew, from noise that `noise_for` makes."""
    drawn = dict(fields)
    for name in per_term(case, fields):
        if fields[name].dtype.kind == "f":
            drawn[name] = case.form.inputs[name].draw(torch.from_numpy(noise_for(name))).numpy()
    return _as(dtype, drawn)


def at_the_extremes(case, dtype, rows, width):
    fields, random = draw(case, rows, width), np.random.default_rng(0)
    return _drawn(case, fields, dtype, lambda name: extreme_noise(random, fields[name].shape, dtype))


def near_a_fit(case, dtype, rows, width):
    """An input's `draw` maps equal noise to a perfect fit. The model's output is a little off it."""
    fields, random = draw(case, rows, width), np.random.default_rng(0)
    shape = fields[case.form.first].shape

    def scaled(*sizes):
        return random.normal(size=shape) * random.choice(sizes, (rows, *[1] * (len(shape) - 1)))

    fit, off = scaled(0.3, 1, 4, 15), scaled(0.3, 1e-1, 1e-2, 1e-3, 1e-4, 1e-5)
    for name in per_term(case, fields):
        if case.form.inputs[name].axes is Axes.LABEL and fields[name].shape == shape[:-1]:
            fields[name] = fit.argmax(-1)

    def noise_for(name):
        own = fit if fields[name].shape == shape else random.normal(size=fields[name].shape)
        return own + off if name == case.form.first else own

    return _drawn(case, fields, dtype, noise_for)


def sweep(driver, exact, case, dtype=np.float32, rows=1024, width=5):
    """Checks `driver` in `dtype` against the eager engine `exact` in float64, on the same numbers.

    Every call is a `full_call` with a float64 `sample_weight`, so one compiled kernel serves them all.
    """
    with np.errstate(all="ignore"):
        for make in (at_the_extremes, near_a_fit):
            fields = make(case, dtype, rows, width)
            terms = exact_terms(exact, case, _as(np.float64, fields))
            assert np.isfinite(terms).sum() >= rows // 20, "too few of the drawn terms are valid"
            # Without the terms that overflow, and then with them: their derivatives may fit all the same.
            for kept in (np.abs(terms) < np.finfo(dtype).max / 16, ~np.isnan(terms)):
                if case.loss.traits.finish:  # its largest term would hide all others, so it goes size by size
                    ranked = np.flatnonzero(np.isfinite(terms))[np.argsort(terms[np.isfinite(terms)])]
                    choices = [np.isin(np.arange(rows), part) for part in np.array_split(ranked, 16)]
                else:
                    choices = [kept]
                for choice in choices:
                    _compare(driver, exact, case, fields | {"sample_weight": choice * 1.0}, dtype, make)


def _compare(driver, exact, case, fields, dtype, make):
    wide, limits = _as(np.float64, fields), np.finfo(dtype)
    got, expected = arrays(driver.full(case, fields)), arrays(exact.full(case, wide))
    nudged = []
    for seed in range(4):
        near = _nudged(case, wide, limits.eps, seed)
        near["sample_weight"] = wide["sample_weight"] * ~np.isnan(exact_terms(exact, case, near))
        nudged.append(arrays(exact.full(case, near)))
    for name in expected.keys() - {"sum", "count"}:
        ours, right = np.atleast_1d(got[name]), np.atleast_1d(expected[name])
        floor = _floor(case, wide, expected, name, limits).reshape(-1, *[1] * (right.ndim - 1))
        allowed = np.maximum(DIGITS * _largest(right), floor)
        # What rounding an input would do is allowed too, but not for a term near a fit.
        if make is at_the_extremes or name not in ("terms", "value"):
            moved = [np.atleast_1d(np.nan_to_num(it[name] - expected[name])) for it in nudged]
            allowed = allowed + 4 * _largest(np.abs(moved).max(0))
        wrong = (np.abs(right) < limits.max / 16) & ~(np.abs(ours - right) <= allowed)
        if name == "terms":
            wrong |= (ours < 0) & (right >= 0)
        for row in np.nonzero(wrong)[0][:1]:
            inputs = {it: fields[it][row].tolist() for it in per_term(case, fields)}
            raise AssertionError(
                f"{name} is {ours[row]}, not {right[row]}, at {inputs}: {wrong.sum()} are wrong"
            )


def _floor(case, fields, expected, name, limits):
    """The error that is let pass however small the result, for each row."""
    floor = np.array(1e3 * float(limits.tiny))
    if name.rpartition(".")[2] not in ("terms", *per_term(case, fields)):
        return floor
    if "logits" in fields:  # a probability below the type's range may multiply a huge logit
        floor = floor * np.maximum(_largest(fields["logits"]).ravel() / 100, 1)
    if name != "terms" and case.form.axes is not Axes.TERM:  # a row's pulls may cancel where its term is flat
        size = np.abs(expected["terms"])
        floor = floor + 2 * float(limits.eps) * np.minimum(size, 1) + 2 * np.finfo(float).eps * size
    return floor


def exact_terms(exact, case, fields):
    """Each term, and NaN for those that a call would be refused for, by itself or for a derivative."""
    loss, gradient, call = full_call(case, fields)
    tensors = {name: it for name, it in call.items() if isinstance(it, np.ndarray)}
    options = {name: it for name, it in call.items() if name not in tensors}
    plan = exact.engine.prepare(loss, gradient, tensors, options).plan
    numbers = plan.numbers | {"factor": 1.0}
    arguments = {name: torch.tensor(it, dtype=torch.float64) for name, it in numbers.items()}
    arguments |= {name: torch.from_numpy(it) for name, it in tensors.items()}
    for kind in ("gradients", "hessians")[: 1 + call["hessian"]]:
        arguments |= {f"{kind}.{name}": torch.empty_like(arguments[name]) for name in case.outputs}
    arguments["terms"] = torch.empty(len(fields[case.form.first]), dtype=torch.float64)
    plan.formula(arguments)
    return arguments["terms"].numpy()


def _nudged(case, fields, eps, seed):
    """Inputs moved by a few roundings: down, or up if far from a domain's end. Signs and classes stay."""
    random, nudged = np.random.default_rng(seed), dict(fields)
    for name in per_term(case, fields)[:-1]:
        if (values := fields[name]).dtype.kind == "f":
            way = np.where((np.abs(values) < 0.5) & (seed == 3), 1, -1)
            moved = values * (1 + way * float(eps) * random.uniform(0, 4, values.shape))
            nudged[name] = np.where(np.isin(values, range(-1, 10)), values, moved)
    return nudged


def _largest(values):
    """Of each row's finite magnitudes."""
    return np.abs(np.nan_to_num(values, posinf=0, neginf=0)).max(tuple(range(1, values.ndim)), keepdims=True)


def _as(dtype, fields):
    return {
        name: it.astype(dtype) if isinstance(it, np.ndarray) and it.dtype.kind == "f" else it
        for name, it in fields.items()
    }

"""How a call's tensors fall into terms.

Terms form a grid of `rows` × `inner`. Every input but the shared ones is seen as
(rows, *event, inner), where `event` is what one term takes of it. That is always a plain
reshape: with a class axis in the middle, `inner` spans the axes after it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from lossd.errors import InvalidArgument
from lossd_service.losses import Axes, Form
from lossd_service.losses.inputs import SHARED

from .fields import WEIGHT

Shape = tuple[int, ...]


@dataclass(slots=True)
class Layout:
    terms: Shape
    rows: int
    inner: int = 1
    example_axes: int = 1  # how many leading axes of the terms run over examples
    classes: int = 0
    transposed: bool = False  # in the kernel's inputs, one axis follows the class axis
    keeps_inner: bool = False  # that axis is `inner`; otherwise kernels get the grid flattened
    events: dict[str, Shape] = field(default_factory=dict)
    spread: dict[str, Shape] = field(default_factory=dict)  # inputs that stand for several terms a value

    @property
    def width(self) -> int:
        """The most numbers that a term takes of one input."""
        return max(map(math.prod, self.events.values()))

    def grid(self, name: str, array: np.ndarray) -> np.ndarray:
        if name in self.spread:
            array = np.broadcast_to(array.reshape(self.spread[name]), self.terms)
        return array.reshape(self.rows, *self.events.get(name, ()), self.inner)

    def kernel_shape(self, name: str) -> Shape:
        event = self.events.get(name, ())
        return (-1, *event, self.inner) if self.keeps_inner else (-1, *event)


class NearMiss(InvalidArgument):
    """Shapes that would fit with a small change, so this is the error to show if no form fits."""


def describe_classes(classes: int) -> str:
    return f"there are {classes} classes (0 to {classes - 1})"


def alike(one: Shape, other: Shape) -> bool:
    """Equal, but for one trailing axis of length 1 on either side."""
    return one == other or one == (*other, 1) or other == (*one, 1)


def lay_out(form: Form, shapes: Mapping[str, Shape], axis: int | None, rows: int | None = None) -> Layout:
    """Checks the shapes against the form. `axis` is None for the default -1; `rows` fixes the grid."""
    first, shape = form.first, shapes[form.first]
    layout, expected = _geometry(form, shape, axis)
    some: Shape = ()
    for name, given in shapes.items():
        axes = Axes.LEADING if name == WEIGHT else form.inputs[name].axes
        if axes is Axes.LEADING:
            _place_leading(layout, name, given)
        elif axes is Axes.COLUMN:
            _place_column(layout, name, given, shape)
        elif axes in SHARED and shape == (0,):  # any number of classes fits an empty list
            continue
        elif axes is Axes.VECTORS:
            if given != (0,) and (len(given) != 2 or given[1:] != shape[-1:]):
                raise _misfit(name, given, f"{('K', *shape[-1:])} to go with {first} of shape {shape}")
        elif axes is Axes.SOME_CLASSES:
            at = layout.example_axes
            some = some or given[at : at + 1]  # all such inputs of a call have one length
            needed = (*shape[:at], *(some or "K"), *shape[at + 1 :])
            if layout.rows and (given != needed or 0 in given):
                raise _misfit(name, given, f"{needed}, not empty, to go with {first} of shape {shape}")
            layout.events[name] = some
        elif axes is Axes.LIST:
            if not given or (given[:-1] != layout.terms and (given != (0,) or layout.rows)):
                raise _misfit(name, given, f"{(*layout.terms, 'S')} to go with {first} of shape {shape}")
            layout.events[name] = given[-1:]
        else:
            fits, event = expected[axes]
            if not any(alike(given, one) for one in fits) and not (0 in shape and 0 in given):
                error = _misfit(name, given, f"{fits[0]} to go with {first} of shape {shape}")
                raise _with_other_axis(error, shape, given) if axes is Axes.LABEL else error
            if event is not None:
                layout.events[name] = event
            if form.axes is Axes.TERM and given == layout.terms[:-1] and not layout.spread:
                layout.terms, layout.example_axes = given, len(given[:1])
    if (length := form.inputs[first].length) and layout.rows and shape[-1] != length:
        raise _misfit(first, shape, f"(…, {length})")
    if form.axes is Axes.TERM and layout.rows:
        layout.rows = rows or _rows_without_copying(layout)
        layout.inner = math.prod(layout.terms) // layout.rows
    return layout


_Expected = dict[Axes, tuple[list[Shape], Shape | None]]


def _geometry(form: Form, shape: Shape, axis: int | None) -> tuple[Layout, _Expected]:
    """The terms that the first input makes, and for each kind of input its fitting shapes and its event."""
    expected: _Expected = {}
    event: Shape
    labels: Shape
    if form.axes in (Axes.CLASSES, Axes.EXAMPLE_CLASSES):
        if shape == (0,):  # an empty list cannot show its classes
            anything: _Expected = {axes: ([shape], ()) for axes in Axes}
            return Layout(shape, 0), anything
        at = _class_axis(form.first, shape, axis)
        before, classes, after = shape[:at], shape[at], shape[at + 1 :]
        inner, examples = math.prod(after), math.prod(before)
        if form.axes is Axes.CLASSES:
            layout = Layout((*before, *after), examples, inner, at, classes, inner > 1, inner > 1)
            event, labels = (classes,), ()
        else:
            examples, outer, tail = math.prod(before[:1]), math.prod(before[1:]), (inner,) * (inner > 1)
            if examples and not outer * inner:
                raise InvalidArgument(f"{form.first} has shape {shape}, so its rows are empty", form.first)
            layout = Layout(before[:1], examples, 1, len(before[:1]), classes, inner > 1)
            event, labels = (outer, classes, *tail), (outer, *tail)
        expected[Axes.LABEL] = [(*before, *after), (*before, 1, *after)], labels
        expected[Axes.PER_CLASS] = [(classes,)], None
        expected[Axes.CLASS_PAIRS] = [(classes, classes)], None
    else:
        split = {Axes.TERM: len(shape), Axes.EXAMPLE: 1, Axes.VECTOR: -1, Axes.SEQUENCE: -2}[form.axes]
        if shape == (0,):
            split = 1
        elif len(shape) < -split:
            raise _misfit(form.first, shape, "(N, D)" if split == -1 else "(N, T, C)")
        terms, event = shape[:split], shape[split:]
        if form.axes is Axes.EXAMPLE:
            event = (math.prod(event),)
        if math.prod(terms) and not math.prod(event):
            raise InvalidArgument(f"{form.first} has shape {shape}, so its rows are empty", form.first)
        layout = Layout(terms, math.prod(terms), example_axes=len(terms[:1]))
        if form.axes is Axes.VECTOR and event:
            layout.classes, expected[Axes.PER_CLASS] = event[0], ([event], None)
        if form.axes is Axes.SEQUENCE and event:
            layout.classes = shape[_class_axis(form.first, shape, -1)]
    expected[Axes.TERM] = [layout.terms], ()
    expected[form.axes] = [shape], event
    return layout, expected


def _class_axis(name: str, shape: Shape, axis: int | None) -> int:
    if not shape:
        raise InvalidArgument(f"{name} is a single number, but needs a row of classes", name)
    if axis is None:
        if len(shape) >= 4:
            raise InvalidArgument(
                f"{name} has {len(shape)} axes, so give the class `axis`: 1 for NCHW, -1 for NHWC", "axis"
            )
        axis = -1
    if not -len(shape) <= axis < len(shape):
        raise InvalidArgument(f"axis is {axis}, but {name} has shape {shape}", "axis")
    if shape[axis] < 2:
        raise InvalidArgument(
            f"{name} has shape {shape}, but needs at least two classes along axis {axis}; "
            "for one score per example use `binary_cross_entropy`",
            name,
        )
    return axis % len(shape)


def _with_other_axis(error: InvalidArgument, shape: Shape, labels: Shape) -> InvalidArgument:
    for axis in range(len(shape)):
        if labels in ((*shape[:axis], *shape[axis + 1 :]), (*shape[:axis], 1, *shape[axis + 1 :])):
            return NearMiss(f"{error.message}; these labels would fit axis={axis}", error.field)
    return error


def _place_leading(layout: Layout, name: str, given: Shape) -> None:
    terms = layout.terms
    layout.events[name] = ()
    if alike(given, terms):
        return
    for leading in (given, given[:-1] if given[-1:] == (1,) else given):
        if leading == terms[: len(leading)]:
            layout.spread[name] = (*leading, *(1,) * (len(terms) - len(leading)))
            return
    error = _misfit(name, given, f"{terms}, the shape of the terms, or that of their leading axes")
    raise NearMiss(error.message, name)


def _place_column(layout: Layout, name: str, given: Shape, shape: Shape) -> None:
    columns = shape[-1:] if len(shape) > 1 else ()
    if not (alike(given, ()) or alike(given, shape[-1:])):
        raise _misfit(name, given, f"{columns} with one number per column, or a single number")
    layout.events[name] = ()
    layout.spread[name] = (*(1,) * (len(layout.terms) - 1), math.prod(given)) if layout.terms else ()


def _rows_without_copying(layout: Layout) -> int:
    """A grid on which spread inputs are views."""
    for spread in layout.spread.values():
        if math.prod(spread) > 1:
            return math.prod(spread if spread[-1] == 1 else layout.terms[:-1])
    return layout.rows


def _misfit(name: str, given: Shape, needed: str) -> InvalidArgument:
    return InvalidArgument(f"{name} has shape {given}, but needs {needed}".replace("'", ""), name)

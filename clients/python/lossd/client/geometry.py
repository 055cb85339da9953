"""How a call's inputs fall into terms, read from the layouts that the catalogue publishes."""

from collections.abc import Mapping
from typing import Any

from lossd.client.sparse import INDPTR, PARTS

Shape = tuple[int, ...]

_WITH_CLASSES = ("classes", "example_classes")


def with_defaults(description: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {option["name"]: option["default"] for option in description["options"]}
    return defaults | {name: value for name, value in options.items() if value is not None}


def shared_inputs(description: Mapping[str, Any]) -> set[str]:
    """The inputs of which every term needs the whole."""
    return {each["name"] for each in description["inputs"] if each["kind"] == "shared"}


class Geometry:
    """Any input that is not shared begins with the axes of the terms, around its class axis if it has one.

    Shapes that fit no layout have no terms here, and the server says what is wrong with them.
    """

    terms: Shape = ()
    separable_axes = 0  # how many leading axes of the terms a call may be cut along

    def __init__(
        self, description: Mapping[str, Any], options: Mapping[str, Any], shapes: Mapping[str, Shape]
    ) -> None:
        self.shared = shared_inputs(description)
        if len(indptr := shapes.get(INDPTR, ())) == 1:  # sparse features count as one input, of any width
            shapes = {name: it for name, it in shapes.items() if name not in PARTS} | {
                "features": (indptr[0] - 1, 1)
            }
        self._shapes = shapes
        self._class_axes: dict[str, int] = {}
        settled = with_defaults(description, options)
        for (output, axes), *others in description["layouts"]:
            shape = self._output_shape(output)
            if shape is None or (options.get("axis") is not None and axes not in _WITH_CLASSES):
                continue
            given = {name: kind for name, kind in others if name in shapes}
            if axes not in _WITH_CLASSES:
                classes = None
            elif (classes := _class_axis(shape, -1 if "features" in shapes else settled["axis"])) is None:
                continue
            if self._fit(output, axes, shape, classes, given):
                self.separable_axes = self._count_separable(description, settled, axes, classes, given)
                break

    def axis(self, name: str, term_axis: int) -> int:
        """The axis of this input that runs along the given axis of the terms."""
        return term_axis + (term_axis >= self._class_axes.get(name, term_axis + 1))

    def along(self, term_axis: int) -> dict[str, int]:
        """The inputs that vary along this axis of the terms, each with its own axis."""
        axes = {name: self.axis(name, term_axis) for name in self._shapes if name not in self.shared}
        return {name: axis for name, axis in axes.items() if self._shapes[name][axis:] not in ((), (1,))}

    def _output_shape(self, output: str) -> Shape | None:
        if "features" in self._shapes and "coefficients" in self._shapes:
            return (*self._shapes["features"][:-1], *self._shapes["coefficients"][:-1])
        return self._shapes.get(output)

    def _fit(self, output: str, axes: str, shape: Shape, classes: int | None, given: dict[str, str]) -> bool:
        like_output = [name for name, kind in given.items() if kind == axes]
        if not all(_alike(self._shapes[name], shape) for name in like_output):
            return False
        if classes is None:
            is_column = axes == "term" and any(self._shapes[name] == shape[:-1] for name in like_output)
            ends = {"term": -1 if is_column else None, "example": 1, "sequence": -2}
            self.terms = shape[: ends.get(axes, -1)]
            return True
        before, after = shape[:classes], shape[classes + 1 :]
        with_axis = [
            output,
            "offset",
            *like_output,
            *(name for name in given if given[name] == "some_classes"),
        ]
        for name in (name for name, kind in given.items() if kind == "label"):
            if not _alike(self._shapes[name], (*before, *after)):
                if not _alike(self._shapes[name], (*before, 1, *after)):
                    return False
                with_axis.append(name)
        self._class_axes = dict.fromkeys(with_axis, classes)
        self.terms = (*before, *after) if axes == "classes" else before[:1]
        return True

    def _count_separable(
        self,
        description: Mapping[str, Any],
        options: Mapping[str, Any],
        axes: str,
        classes: int | None,
        given: dict[str, str],
    ) -> int:
        count = 0 if description["term"] == "call" else len(self.terms)
        if "features" in self._shapes:
            count = min(count, len(self._shapes["features"]) - 1)
        if any(kind == "column" and self._shapes[name] not in ((), (1,)) for name, kind in given.items()):
            count = min(count, len(self.terms) - 1)
        if any(options[name] == value for name, value in (description["counts_examples"] or {}).items()):
            count = min(count, 1 if classes is None else classes)  # an example that was cut would count twice
        for k in range(count):
            if any(self._shapes[name][axis] != self.terms[k] for name, axis in self.along(k).items()):
                return k
        return count


def _class_axis(shape: Shape, axis: Any) -> int | None:
    try:
        axis = range(len(shape))[-1 if axis is None else int(float(axis))]
    except (IndexError, ValueError, OverflowError):
        return None
    return axis if shape[axis] > 1 else None


def _alike(one: Shape, other: Shape) -> bool:
    """Equal, but for one trailing axis of length 1 on either side."""
    return one in (other, (*other, 1)) or other == (*one, 1)

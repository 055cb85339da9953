"""Gathers J's second derivative at a point, from the loss's derivatives and the features."""

import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from lossd_service.losses import Axes

from ..planning.plan import Plan
from .curvature import Curvature, Matrix, Products
from .design import BLOCK, Sample, sample_rows
from .objective import Point, root_mean_square, rows_interact
from .problem import Problem

MOST_IN_MATRIX = 4096  # parameters
_PRODUCTS = 30  # about as many as a step by conjugate gradients takes


def is_matrix(plan: Plan) -> bool:
    """Whether gathering and factoring the matrix costs less than conjugate gradients would."""
    *leading, width = plan.shapes["features"]
    rows, columns = math.prod(leading), math.prod(plan.shapes["coefficients"][:-1])
    size = (width + 1) * columns
    product = 30 * plan.entries * columns + 3e6  # in the time of a multiplication in a matrix product
    gram = sample_rows(rows, width) * (plan.entries / rows) ** 2
    gram = 150 * gram + 30 * width**2 * (1 + plan.entries / BLOCK) if plan.sparse else gram
    gathering = (
        size * product if rows_interact(plan) else gram * columns ** (1 + (plan.form.axes is not Axes.TERM))
    )
    return size <= MOST_IN_MATRIX and gathering + size**3 / 3 <= _PRODUCTS * product


class Hessian:
    """A matrix comes from a sample of the rows: that slows convergence a little, and moves no minimum."""

    def __init__(self, problem: Problem) -> None:
        self._design, self._loss, self._ridge = problem.design, problem.loss, problem.penalty.l2
        self._fixed = np.broadcast_to(problem.fixed[:, None], self._ridge.shape)
        self._level = problem.level & ~problem.fixed
        self.is_matrix = is_matrix(problem.request.plan)
        self.needs_bends = self._loss.is_elementwise or not self.is_matrix
        self._sample: Sample | None = None
        self._last: tuple[np.ndarray, Matrix] | None = None  # what it was gathered at

    def use_more_rows(self) -> bool:
        """False if it used them all."""
        if self._sample is None or self._sample.is_whole:
            return False
        self._design.sample_rows = min(self._design.rows, 4 * self._design.sample_rows)
        self._sample = self._last = None
        return True

    def at(self, point: Point, reach: float, width: float) -> Curvature:
        """`reach` is a long move of an output. With a `width`, curvature is averaged over that far."""
        output = (
            point.output if self._loss.is_elementwise else np.nan_to_num(point.output, neginf=0)
        )  # masked
        size = reach if self._loss.is_elementwise else max(reach, root_mean_square(output))

        def changes_along(directions: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
            return self._loss.changes_of_slopes(point, directions, max(width, 1e-6 * size), width > 0)

        def change(direction: np.ndarray) -> np.ndarray:
            return next(changes_along([direction]))

        bends = point.bends
        if width and bends is not None and self._loss.is_elementwise:
            bends = np.maximum(bends, change(np.ones((1, 1))))

        def times(vector: np.ndarray) -> np.ndarray:
            parameters = vector.reshape(self._ridge.shape) * ~self._fixed
            move = self._design.times(parameters)
            slopes = move * bends if self._loss.is_elementwise and bends is not None else change(move)
            return (self._design.transposed_times(slopes) * ~self._fixed + self._ridge * parameters).ravel()

        if not self.is_matrix:
            if bends is None:  # their mean will do
                probe = np.random.default_rng(0).choice([-1.0, 1.0], point.output.shape)
                bends = np.full_like(probe, (probe * change(probe)).mean())
            return Products(times, (self._design.gram_diagonal(np.abs(bends)) + self._ridge).ravel())
        if self._loss.rows_interact:
            matrix = np.stack([times(unit) for unit in np.eye(self._ridge.size)])
            return self._finished((matrix + matrix.T) / 2)

        sample = self._sample = self._sample or self._design.sample()
        if self._loss.is_elementwise and bends is not None:
            own = bends[sample.rows]
            if not (self._last and (np.abs(own - self._last[0]) <= 0.05 * np.abs(own)).all()):
                self._last = own, self._gathered(zip(itertools.count(), itertools.count(), own.T))
        elif width or not self._last or np.abs(output[sample.rows] - self._last[0]).max() > 0.01 * reach:
            changes = (it[sample.rows] for it in changes_along(np.eye(point.output.shape[1])[:, None]))
            pairs = ((one, other, it[:, other]) for one, it in enumerate(changes) for other in range(one + 1))
            self._last = output[sample.rows], self._gathered(pairs)
        return self._last[1]

    def _gathered(self, pairs: Iterator[tuple[int, int, np.ndarray]]) -> Matrix:
        """From each sampled row's second derivative by each pair of its outputs."""
        assert self._sample
        matrix: np.ndarray = np.zeros(self._ridge.shape * 2)
        for one, other, bends in pairs:
            matrix[:, one, :, other] = matrix[:, other, :, one] = self._design.gram(
                self._sample, bends * self._sample.weights
            )
        matrix = matrix.reshape(self._ridge.size, -1)
        matrix[np.diag_indices_from(matrix)] += self._ridge.ravel()
        return self._finished(matrix)

    def _finished(self, matrix: np.ndarray) -> Matrix:
        """Stiffens the directions in which nothing is to move, so that the matrix has an inverse."""
        blocks, fixed = matrix.reshape(self._ridge.shape * 2), np.flatnonzero(self._fixed)
        for row in np.flatnonzero(self._level):
            blocks[row, :, row] += blocks[row, :, row].diagonal().min()
        matrix[fixed] = matrix[:, fixed] = 0
        matrix[fixed, fixed] = 1
        norm = np.ones(self._ridge.shape)
        norm[-1] = 1e-9  # as in least squares, an intercept's size hardly counts
        return Matrix(matrix, norm.ravel())

"""From a caller's arrays to a row table."""

import datetime
import decimal
import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from lossd.errors import InvalidArgument, ResourceExhausted
from lossd.report.columns import check_rows, row_table
from lossd.report.labels import Coded, id_values
from lossd.report.predictions import prediction_columns
from lossd.report.targets import counted_targets, fingerprints

FORMS = {
    "list": list,
    "numpy": np.array,
    "pandas": pd.Series,
    "category": lambda values: pd.Series(values, dtype="category"),
    "arrow": pa.array,
    "dictionary": lambda values: pa.array(values).dictionary_encode(),
    "coded": lambda values: Coded(values, np.arange(len(values))),
}
DAY = datetime.date(2020, 1, 2)


def texts(values):
    return row_table(
        [check_rows(range(len(values[1] if isinstance(values, Coded) else values)), by={"g": values})]
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("times", [1, 100])
def test_every_form_of_a_column_gives_the_same_ids(form, times):
    for values, expected in [
        ([7, -(2**63), 2**63 - 1], None),
        ([7.0, -0.0, 2.0**52], [7, 0, 2**52]),
        ([np.uint64(2**64 - 1), np.uint64(7)], [2**64 - 1, 7]),
        (
            ["7", "007", "-7", "-0", "+7", "7.0", "7\n", "", "é"],
            [7, "007", -7, "-0", "+7", "7.0", "7\n", "", "é"],
        ),
        ([str(2**64 - 1), str(2**64), "a"], [2**64 - 1, str(2**64), "a"]),
    ]:
        assert id_values(row_table([check_rows(FORMS[form](values * times))])) == (expected or values) * times


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("times", [1, 100])
def test_every_form_of_a_column_gives_the_same_slices(form, times):
    for values, expected in [
        ([7, -1], ["7", "-1"]),
        ([7.0, 0.5, math.nan, -0.0, 0.0, math.inf], ["7", "0.5", None, "0", "0", "inf"]),
        ([np.float32(0.1)], ["0.1"]),
        ([True, False], ["true", "false"]),
        (["007", "", None], ["007", "", None]),
        ([None], [None]),
        ([DAY], ["2020-01-02"]),
        (
            [np.datetime64("2020-01-02T00:00:00"), np.datetime64("2020-01-02T03:04:05")],
            [str(DAY), f"{DAY} 03:04:05"],
        ),
        ([decimal.Decimal("7.0"), decimal.Decimal("0.5")], ["7", "0.5"]),
    ]:
        assert texts(FORMS[form](values * times))["by_g"].to_pylist() == expected * times


@pytest.mark.parametrize(
    "ids",
    [
        *(
            [1, bad]
            for bad in (None, 1.5, math.nan, math.inf, True, 2**64, -(2**63) - 1, 2.0**53, [1], "\ud800")
        ),
        ["a", "x" * 4097],
        pa.array(["a", "x" * 4097]),
        pa.array([2**60, None]),
        np.float32([1, 2**24]),
        pd.Series([1, None], dtype="Int64"),
        pd.Series(["a", None]),
        Coded(["a"], np.array([0, 1])),
    ],
    ids=lambda ids: ascii(ids)[:30],
)
def test_a_bad_id_is_named(ids):
    with pytest.raises(InvalidArgument, match=r"id\[1\]") as caught:
        check_rows(ids)
    assert (caught.value.field, caught.value.index) == ("id", (1,))


@pytest.mark.parametrize(
    ("given", "field"),
    [
        ({"losses": {"mae": (np.ones(3), None)}}, "id"),
        ({"by": {"g": [1]}}, "by.g"),
        ({"by": {"g": "ab"}}, "by.g"),
        ({"by": {"g": [1, {}]}}, "by.g"),
        ({"by": {"g": np.ones((2, 2))}}, "by.g"),
        ({"by": {"g": pa.array([b"a", b"\xff"])}}, "by.g"),
        ({"by": {"": [1, 2]}}, "by"),
        ({"by": {"a\0": [1, 2]}}, "by"),
        ({"by": {str(i): [1, 2] for i in range(65)}}, "by"),
    ],
)
def test_a_bad_column_is_named(given, field):
    with pytest.raises((InvalidArgument, ResourceExhausted)) as caught:
        check_rows([1, 2], **given)
    assert caught.value.field == field


def test_values_that_are_spelled_alike_share_a_code():
    for column in (Coded(["a", "a", None], np.arange(99) % 3), np.array([0.0, -0.0, math.nan] * 33, ">f8")):
        assert len(texts(column)["by_g"].chunk(0).dictionary) == 1


def test_batches_with_other_columns_keep_their_order():
    batches = [
        check_rows([1], by={"g": ["a"]}),
        check_rows([2], by={"g": [3]}),
        check_rows(["x"]),
        check_rows([4]),
    ]
    table = row_table(batches)
    assert (id_values(table), table["by_g"].to_pylist()) == ([1, 2, "x", 4], ["a", "3", None, None])


def fingerprint(row, dtype=None, **padding):
    target = np.array([row], dtype)
    return fingerprints(target, counted_targets(target, **padding))[0]


def test_types_and_padding_leave_a_fingerprint_alone():
    assert fingerprint(1, np.uint8) == fingerprint(1.0) == fingerprint(True) == fingerprint([1], np.float16)
    assert fingerprint([0.1, -0.0, 2 - 1e-12]) == fingerprint([0.1, 0, 2], np.float32)
    assert fingerprint(-1, np.int8) == fingerprint(-1.0)
    assert {
        fingerprint([-100, 3, 4], ignore_index=-100),
        fingerprint([3, 4, math.nan], sample_weight=[[1, 2, 0]]),
        fingerprint([3, 4, 9, 9], lengths=[2]),
        fingerprint([[3, 9], [4, 9]], sample_weight=[[1, 0]], axis=1),
        fingerprint([[3, 4], [9, 9]], sample_weight=[[1, 0]], axis=-1),
    } == {fingerprint([3, 4])}
    assert fingerprint([3, 4], sample_weight=[0]) == fingerprint([3, 4], sample_weight=0) == 0


def test_other_targets_have_other_fingerprints():
    rows = [0, 1, -1, [0, 0], [0, 1], [1, 0], 2**24, 2.0**24 + 1, 2**60, 2**60 + 1, 0.1, 0.1000001, math.inf]
    assert len({0, *map(fingerprint, rows)}) == 1 + len(rows)


@pytest.mark.parametrize(
    ("measure", "given", "field", "index"),
    [
        ("auc", {"target": [0, 1], "probabilities": [0.5, 1.5]}, "probabilities", (1,)),
        ("auc", {"target": [0, 1], "logits": [[0, 0], [0, math.nan]]}, "logits", (1, 1)),
        ("auc", {"target": [0, 0.5], "logits": [0, 0]}, "target", (1,)),
        ("auc", {"target": [0, 1], "logits": [0, 0], "sample_weight": [1, -1]}, "sample_weight", (1,)),
        ("auc", {"target": [0, 1], "logits": [0, 0], "sample_weight": [1, 1, 1]}, "sample_weight", None),
        ("auc", {"target": [0], "logits": [[0, 0, 0]]}, "logits", None),
        ("auc", {"target": [0], "logits": [0, 0]}, "target", None),
        ("auc", {"target": [0]}, "probabilities", None),
        ("calibration_error", {"target": [3], "logits": [[0, 0, 0]]}, "target", (0,)),
        ("calibration_error", {"target": [[1, 1, 0]], "logits": [[0, 0, 0]]}, "target", (0,)),
        ("calibration_error", {"target": [0], "logits": [[-math.inf] * 3]}, "logits", (0,)),
        ("calibration_error", {"target": [0], "probabilities": [[0.9, 0.9]]}, "probabilities", (0,)),
    ],
)
def test_a_bad_prediction_is_named(measure, given, field, index):
    with pytest.raises(InvalidArgument) as caught:
        prediction_columns([measure], **given)
    assert (caught.value.field, caught.value.index) == (field, index)


def test_a_row_that_does_not_count_may_hold_anything():
    nan = math.nan
    columns = prediction_columns(
        ["auc"], [1, -100, 7], [[0.2, 0.8], [nan, 3], [nan, nan]], sample_weight=[2, 1, 0]
    )
    found = {name: column.tolist() for name, column in columns.items()}
    assert found == {"probability": [0.8, 0, 0], "label": [1, 0, 0], "weight": [2, 0, 0]}

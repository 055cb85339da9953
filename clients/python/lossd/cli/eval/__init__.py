"""Compute a loss over a file of predictions: CSV, TSV, JSON Lines, Parquet, .npz or safetensors.

Each NAME=VALUE is one of these (`lossd losses LOSS` lists the names):
  an input's column     target=price
  several columns       probabilities=p_cat,p_dog   or   logits='z*'  (in the file's order)
  text labels           classes=cat,dog             (in the order of the columns; of two, the negative first)
  an option             delta=2   class_weight=1,5
An input that is left out takes the column of its own name.
"""

import argparse
import codecs
import math

from lossd.cli import connection

_EPILOG = """\
examples:
  lossd eval huber runs.csv prediction=pred target=price delta=2 --by region
  lossd eval cross_entropy scores.parquet logits='z*' target=label classes=cat,dog,fox --worst 10
  cat test.jsonl | lossd eval binary_cross_entropy - probabilities=p target=y --max 0.35 --json

exit status: 0, or 1 if the loss is above --max, or 2 after an error
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s LOSS FILE [NAME=VALUE ...] [options]"
    parser.epilog = _EPILOG
    parser.add_argument("loss", metavar="LOSS", help="such as mse or cross_entropy")
    parser.add_argument("file", metavar="FILE", help="a file, a directory of Parquet parts, or - for stdin")
    parser.add_argument("pairs", metavar="NAME=VALUE", nargs="*", default=[], help="inputs and options")

    add = parser.add_argument_group("results").add_argument
    add("--by", metavar="COLUMN", help="also give the loss and the count for each value of a column")
    add("--worst", metavar="N", type=_count, default=0, help="list the N rows that cost most")
    add("--terms", metavar="FILE", help="write each row's loss to a .csv, .tsv, .jsonl or .parquet file")
    add("--show", metavar="COLUMNS", help="columns that identify rows in --worst and --terms (default: id)")
    add("--plot", metavar="FILE.png", help="draw the distribution of the rows' losses (.png, .svg or .pdf)")
    add("--json", action="store_true", help="print value, sum, count and the rest as JSON")
    add("--max", metavar="VALUE", type=_limit, help="exit with status 1 if the loss is above this")

    add = parser.add_argument_group("reading").add_argument
    add(
        "--missing",
        choices=("error", "skip"),
        default="error",
        help="what to do about a row with a missing or bad cell (default: error)",
    )
    add("--decimal", choices=("point", "comma"), help="the decimal mark (default: what the numbers show)")
    add(
        "--encoding",
        type=_encoding,
        help="of a text file, such as cp1252 (default: UTF-8, or as its BOM says)",
    )
    connection.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    connection.require("eval", "pyarrow", "tqdm", *(["matplotlib"] if args.plot else []))
    from lossd.cli.eval.command import evaluate

    return evaluate(args)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _limit(text: str) -> float:
    try:
        if math.isfinite(limit := float(text)):
            return limit
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a finite number")


def _encoding(name: str) -> str:
    try:
        "text".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is not an encoding") from None
    return codecs.lookup(name).name

"""Tell whether a new model is better than an old one, from one file of predictions or from two.

Each NAME=VALUE is as in `lossd eval`: an input's column (target=y), several columns, a number for a
constant model, classes=cat,dog, or an option. It holds for both models, unless it follows --baseline or
--candidate. Of two files the first is the baseline, and --id pairs their rows.
"""

import argparse
import os
import re

from lossd.cli import connection, flags, verdict
from lossd.cli.terminal import CommandError

_EPILOG = """\
examples:
  lossd compare preds.parquet target=y --baseline probabilities=p_old --candidate probabilities=p_new \\
      --loss binary_cross_entropy --loss auc --by region --cluster user --require no-worse --report gate.html
  lossd compare old.csv new.csv probabilities=p target=y --id id --loss brier
  lossd compare sales.csv target=price --baseline prediction=250 --candidate prediction=model --loss mae

exit status: 0, or 1 if --require is not met, or 2 after an error
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE [FILE] [NAME=VALUE ...] --loss LOSS [options]"
    parser.epilog = _EPILOG
    parser.add_argument(
        "words", metavar="FILE, NAME=VALUE", nargs="+", help="the files, and what both models share"
    )
    add = parser.add_argument_group("models").add_argument
    for side, model in (("baseline", "old"), ("candidate", "new")):
        add(
            f"--{side}",
            metavar="NAME=VALUE",
            action="append",
            default=[],
            help=f"an input of the {model} model",
        )
    add(
        "--loss",
        action="append",
        required=True,
        help="a loss, auc or calibration_error; may repeat, and carry options: 'huber delta=2 name=h2'",
    )
    verdict.add_arguments(parser)
    flags.add_slicing(parser)
    flags.add_reading(parser)
    connection.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    connection.require("eval", "pyarrow", "tqdm", "duckdb", "scipy")
    args.pairs = [word for word in args.words if re.match(r"\w+=", word) and not os.path.exists(word)]
    args.files = [word for word in args.words if word not in args.pairs]
    _check_files(args)
    verdict.check_page(args, args.files)
    from lossd.cli.compare.command import compare

    return compare(args)


def _check_files(args: argparse.Namespace) -> None:
    for file in args.files:
        flags.check_input(file)
    if len(args.files) not in (1, 2):
        raise CommandError(f"name one file or two, not {len(args.files)}")
    if args.files == ["-", "-"]:
        raise CommandError("only one of the files can be standard input")
    if len(args.files) == 2 and args.id is None:
        raise CommandError("two files need --id COLUMN, to pair their rows")
    if len(args.files) == 1 and not (args.baseline or args.candidate):
        example = "--baseline prediction=old --candidate prediction=new"
        raise CommandError(f"say which columns are which model's, as in {example}, or name a second file")

"""Compute a loss over a file of predictions: CSV, TSV, JSON Lines, Parquet, .npz or safetensors.

Each NAME=VALUE is one of these (`lossd losses LOSS` lists the names):
  an input's column     target=price
  several columns       probabilities=p_cat,p_dog   or   logits='z*'  (in the file's order)
  a constant model      prediction=12.5
  text labels           classes=cat,dog             (in the order of the columns; of two, the negative first)
  an option             delta=2   class_weight=1,5
An input that is left out takes the column of its own name.
"""

import argparse

from lossd.cli import connection, flags

_EPILOG = """\
examples:
  lossd eval huber runs.csv prediction=pred target=price delta=2 --by region
  lossd eval cross_entropy scores.parquet logits='z*' target=label classes=cat,dog,fox --worst 10
  cat test.jsonl | lossd eval binary_cross_entropy - probabilities=p target=y --max 0.35 --json
  lossd eval brier new.csv probabilities=p target=y --id id --by region --run model-b

exit status: 0, or 1 if the loss is above --max, or 2 after an error
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s LOSS FILE [NAME=VALUE ...] [options]"
    parser.epilog = _EPILOG
    parser.add_argument("loss", metavar="LOSS", help="such as mse or cross_entropy")
    parser.add_argument("file", metavar="FILE", help="a file, a directory of Parquet parts, or - for stdin")
    parser.add_argument("pairs", metavar="NAME=VALUE", nargs="*", default=[], help="inputs and options")

    add = parser.add_argument_group("results").add_argument
    add("--worst", metavar="N", type=flags.count, help="list the N rows that cost most")
    add("--terms", metavar="FILE", help="write each row's loss to a .csv, .tsv, .jsonl or .parquet file")
    add("--show", metavar="COLUMNS", action="append", help="columns for --worst and --terms (default: id)")
    add("--plot", metavar="FILE.png", help="draw the distribution of the rows' losses (.png, .svg or .pdf)")
    add("--json", action="store_true", help="print value, sum, count and the rest as JSON")
    add(
        "--max",
        metavar="VALUE",
        type=flags.finite,
        help="exit with status 1 if the whole file's loss is above this",
    )
    add("--run", metavar="NAME", help="also keep the rows in this run of the server; needs --id")
    flags.add_slicing(parser)
    flags.add_reading(parser)
    connection.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    connection.require("eval", "pyarrow", "tqdm", "duckdb", "scipy", *(["matplotlib"] if args.plot else []))
    flags.check_input(args.file)
    flags.check_output("--terms", args.terms, (".csv", ".tsv", ".txt", ".jsonl", ".parquet", ""), [args.file])
    flags.check_output("--plot", args.plot, (".png", ".svg", ".pdf"), [args.file])
    if not (args.worst or args.terms):
        flags.refuse(args, ["show"], "goes with --worst or --terms")
    if args.id is None:
        flags.refuse(args, ["run"], "needs --id COLUMN, so that a row counts once however often it is sent")
    if args.run is not None:
        args.url = args.url or connection.USUAL_URL  # a private server would take the run with it
    from lossd.cli.eval.command import evaluate

    return evaluate(args)

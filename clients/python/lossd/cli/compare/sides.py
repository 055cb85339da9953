"""The two models, as the arguments give them."""

import argparse
from collections.abc import Sequence
from typing import Any, NamedTuple

from lossd.cli import flags
from lossd.cli.scoring.request import Request, parse_pairs, parse_request
from lossd.cli.terminal import CommandError, split


class Side(NamedTuple):
    name: str
    is_candidate: bool
    request: Request


def parse_sides(client: Any, args: argparse.Namespace) -> list[Side]:
    """The baseline, and then the candidate."""
    shared, old, new = parse_pairs(args.pairs), parse_pairs(args.baseline), parse_pairs(args.candidate)
    for name in shared.keys() & old.keys() & new.keys():
        raise CommandError(f"{name}={shared[name]} would do nothing, since each model has its own {name}")
    losses = [name for text in args.loss for name in ([text] if "=" in text else split(text) or [text])]
    requests = [parse_request(client, list(dict.fromkeys(losses)), shared | own) for own in (old, new)]
    apart = old.keys() | new.keys()
    for name in apart - requests[0].inputs.keys() - requests[1].inputs.keys():
        raise CommandError(
            f"{name} must be the same for both models: give it without --baseline or --candidate"
        )
    for loss in requests[0].losses:
        loss.require_rows("a comparison")
        if len(args.files) == 1 and not apart & loss.kinds.keys():  # it would see one model twice
            outputs = " or ".join(dict.fromkeys(form[0] for form in loss.description["forms"]))
            raise CommandError(f"{loss.name} takes {outputs}, which neither --baseline nor --candidate gives")
    columns = [" ".join(value for name, value in it.inputs.items() if name in apart) for it in requests]
    names = _names(args.files, columns)
    return [Side(names[0], False, requests[0]), Side(names[1], True, requests[1])]


def _names(files: Sequence[str], columns: list[str]) -> list[str]:
    """What sets each model apart: its file, or its own columns."""
    if len(set(files)) == 2:
        return [flags.file_name(file) for file in files]
    return columns if all(columns) and columns[0] != columns[1] else ["baseline", "candidate"]

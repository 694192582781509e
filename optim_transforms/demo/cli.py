"""The command line."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import optim_transforms as ot
from optim_transforms.demo import text, training, transformer
from optim_transforms.demo.contenders import CONTENDERS, DEFAULT

_POINTS = 10  # on each learning curve


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")


def main(argv: Sequence[str] | None = None) -> None:
    """Trains with each optimizer in turn, prints a table and saves a plot."""
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        names = _check(args)
        corpus = _load(args.text)
    except ValueError as error:
        parser.error(str(error))
    try:
        from optim_transforms.demo import display
    except ModuleNotFoundError as error:
        parser.error(f'{error.name} is missing. In the checkout, run: pip install ".[demo]"')

    results: list[display.Result] = []
    for title, recipe, rate, is_schedule_free in (CONTENDERS[name] for name in names):
        trainer = training.Trainer(recipe, corpus, args.steps, is_schedule_free)
        params = transformer.init(args.seed)
        state_bytes = ot.explain(trainer.optimizer(rate), params).total_bytes
        reports = trainer.run(params, rate, args.seed, every=max(args.steps // _POINTS, 1))
        try:
            curve = display.follow(title, reports, args.steps)
        except KeyboardInterrupt:
            sys.exit("Interrupted.\n" + display.table(results))
        results.append(display.Result(title, rate, state_bytes, curve))
    print(display.table(results))
    display.plot(results, args.out)
    print(f"Saved the plot as {args.out}")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="python -m optim_transforms",
        description="Train a small byte-level transformer with several optimizers, and compare.",
    )
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="the text (default: Python's help topics)")
    add(
        "--optimizers",
        nargs="+",
        default=DEFAULT,
        metavar="NAME",
        help=f"any of {', '.join(CONTENDERS)} (default: {' '.join(DEFAULT)})",
    )
    add("--steps", type=int, default=training.STEPS, help="for each (default: %(default)s)")
    add("--seed", type=int, default=0, help="for the weights and batches (default: %(default)s)")
    add(
        "--out",
        type=Path,
        default=Path("optim_transforms.png"),
        metavar="FILE",
        help="the PNG to write (default: %(default)s)",
    )
    return parser


def _check(args: argparse.Namespace) -> list[str]:
    """Refuses bad options before any training. Returns the optimizers' names."""
    names = ",".join(args.optimizers).lower().replace(",", " ").split()
    for name in names or [""]:
        if name not in CONTENDERS:
            raise ValueError(f"unknown optimizer {name!r}. Choose from {', '.join(CONTENDERS)}.")
    for option, least in (("steps", 1), ("seed", 0)):
        if (value := getattr(args, option)) < least:
            raise ValueError(f"--{option} must be at least {least}, got {value}")
    if args.out.suffix.lower() != ".png" or args.out.is_dir():
        raise ValueError(f"--out must name a .png file, got {args.out}")
    if not args.out.parent.is_dir() or not os.access(args.out.parent, os.W_OK):
        raise ValueError(f"cannot write {args.out}: its folder is missing or read-only")
    return list(dict.fromkeys(names))


def _load(path: Path | None) -> text.Corpus:
    try:
        data = text.python_manual() if path is None else path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if len(data) < text.LEAST_BYTES:
        raise ValueError(f"{path} is too short: {len(data)} bytes, of at least {text.LEAST_BYTES}")
    return text.split(data)

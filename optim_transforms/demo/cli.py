"""The command line."""

import argparse
import os
import signal
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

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
        _check_output(args.out, args.text)
    except ValueError as error:
        parser.error(str(error))
    try:
        from optim_transforms.demo import display
    except ModuleNotFoundError as error:
        parser.error(f'{error.name} is missing. In the checkout, run: pip install ".[demo]"')

    every = max(args.steps // _POINTS, 1)
    results: list[display.Result] = []

    def farewell() -> str:
        if not results:
            return "\nInterrupted."
        return "\nInterrupted.\n" + display.table(results)

    before = _exit_on_interrupt(farewell)
    try:
        for contender in (CONTENDERS[name] for name in names):
            params = transformer.init(args.seed)
            state_bytes = ot.explain(contender.optimizer(args.steps), params).total_bytes
            reports = training.train(contender, params, corpus, args.seed, args.steps, every)
            curve = display.follow(contender.title, reports, args.steps)
            result = display.Result(
                title=contender.title,
                rate=contender.settings["rate"],
                state_bytes=state_bytes,
                curve=curve,
            )
            results.append(result)
    finally:
        signal.signal(signal.SIGINT, before)
    print(display.table(results), flush=True)
    try:
        args.out.write_bytes(display.plot(results))
    except OSError as error:
        parser.error(f"cannot write {args.out}: {error.strerror}")
    print(f"Saved the plot as {args.out}", flush=True)


def _exit_on_interrupt(message: Callable[[], str]) -> Any:
    """Makes Ctrl-C print `message()` and end the process. Returns the handler that it replaces.

    A KeyboardInterrupt would not do. Python drops one that is raised inside a callback of the
    garbage collector, such as JAX's.
    """

    def stop(number: int, frame: FrameType | None) -> None:
        os.write(2, f"{message()}\n".encode())
        os._exit(128 + number)

    return signal.signal(signal.SIGINT, stop)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="python -m optim_transforms",
        description="Train a small byte-level transformer with several optimizers, and compare.",
    )
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="up to 1 GiB (default: Python's help topics)")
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
        value = getattr(args, option)
        if value < least:
            raise ValueError(f"--{option} must be at least {least}, got {value}")
    return list(dict.fromkeys(names))


def _check_output(out: Path, source: Path | None) -> None:
    """Finds out by trying whether `out` can be written, and leaves it as it was."""
    try:
        if out.suffix.lower() != ".png" or out.is_dir() or out.is_fifo():
            raise ValueError(f"--out must name a .png file, got {out}")
        existed = out.exists()
        if existed and source and out.samefile(source):
            raise ValueError(f"--out would overwrite the text, {source}")
        out.open("ab").close()
        if not existed:
            os.remove(os.path.realpath(out))
    except OSError as error:
        raise ValueError(f"cannot write {out}: {error.strerror}") from None


def _load(path: Path | None) -> text.Corpus:
    if path is None:
        return text.split(text.python_manual())
    try:
        size = path.stat().st_size  # 0 for a pipe or a device, which only reading can measure
        with path.open("rb") as file:
            data = bytearray()
            while max(size, len(data)) <= text.MOST_BYTES:
                more = file.read(2**20)
                if not more:
                    break
                data += more
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if max(size, len(data)) > text.MOST_BYTES:
        raise ValueError(f"{path} is too long: the limit is {text.MOST_BYTES:,} bytes")
    if len(data) < text.LEAST_BYTES:
        raise ValueError(f"{path} is too short: {len(data)} bytes, of at least {text.LEAST_BYTES}")
    return text.split(data)

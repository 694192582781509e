import os
import signal
import subprocess
import sys
import tracemalloc

import chex
import jax
import numpy as np
import pytest

import optim_transforms as ot
from optim_transforms import demo
from optim_transforms.demo import cli, text, transformer
from optim_transforms.demo.contenders import CONTENDERS
from optim_transforms.demo.training import Contender
from tests.helpers import FULL


@FULL
def test_trains_prints_a_table_and_saves_a_plot(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_bytes(b"\xff the quick brown fox jumps. " * 20)
    cli.main(["--text", "text", "--optimizers", "adamw,Muon", "--steps", "20", "--seed", "3"])
    printed = capsys.readouterr()
    _, *rows, _ = (line.split() for line in printed.out.splitlines())
    assert [row[0] for row in rows] == ["AdamW", "Muon"]
    assert all(float(row[2]) < 2 for row in rows)
    assert "20/20" in printed.err
    assert (tmp_path / "optim_transforms.png").read_bytes().startswith(b"\x89PNG")


def refusal(arguments, capsys):
    with pytest.raises(SystemExit) as stop:
        cli.main(arguments)
    assert stop.value.code != 0
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--text", "missing"], "cannot read missing"),
        (["--text", "."], "cannot read ."),
        (["--text", "short"], "too short: 5 bytes"),
        (["--optimizers", "adamw", "tiger"], "unknown optimizer 'tiger'. Choose from sgd"),
        (["--steps", "0"], "--steps must be at least 1"),
        (["--steps", "many"], "invalid int"),
        (["--seed", "-1"], "--seed must be at least 0"),
        (["--out", "missing/plot.png"], "cannot write"),
        (["--out", "short"], "must name a .png"),
        (["--out", "link.png"], "cannot write link.png"),
        (["--out", "loop.png"], "cannot write loop.png"),
        (["--out", "x" * 300 + ".png"], "cannot write xxx"),
        (["--text", "text.png", "--out", "text.png"], "would overwrite the text"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short").write_text("short")
    (tmp_path / "text.png").write_text("long " * 100)
    (tmp_path / "link.png").symlink_to("missing/plot.png")
    (tmp_path / "loop.png").symlink_to("loop.png")
    assert message in refusal(arguments, capsys)
    assert len(list(tmp_path.iterdir())) == 4


def test_a_text_larger_than_memory_gets_one_line(tmp_path, capsys):
    (huge := tmp_path / "huge").touch()
    os.truncate(huge, 2**40)
    assert "the limit is 1,073,741,824 bytes" in refusal(["--text", str(huge)], capsys)


def test_an_endless_text_gets_one_line(monkeypatch, capsys):
    monkeypatch.setattr(text, "MOST_BYTES", 1000)
    assert "the limit is 1,000 bytes" in refusal(["--text", "/dev/zero"], capsys)


def test_checking_the_output_leaves_files_and_links_as_they_were(tmp_path):
    (tmp_path / "old.png").write_text("old")
    (tmp_path / "link.png").symlink_to("target.png")
    for name in ("old.png", "link.png", "new.png"):
        cli._check_output(tmp_path / name, None)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link.png", "old.png"]
    assert (tmp_path / "old.png").read_text() == "old"


def interrupted(folder, options, arguments, cue):
    """What the demo prints after the first `cue` in its errors, at which it gets a Ctrl-C."""
    command = [sys.executable, *options, "-m", "optim_transforms", *arguments]
    command += ["--out", folder / "plot.png"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, bufsize=0) as process:
        seen = b""
        while cue not in seen and (more := process.stderr.read(4096)):
            seen += more
        process.send_signal(signal.SIGINT)
        rest = process.stderr.read().decode()
    assert process.returncode == 130
    assert not list(folder.iterdir())
    return rest


@FULL
def test_an_interrupt_in_training_keeps_the_finished_rows(tmp_path):
    arguments = ["--optimizers", "sign_sgd", "muon", "--steps", "2"]
    header, row = (
        interrupted(tmp_path, [], arguments, b"Muon").split("Interrupted.\n")[1].splitlines()
    )
    assert header.startswith("optimizer")
    assert row.startswith("Sign descent")


@FULL
@pytest.mark.parametrize("name", CONTENDERS)
def test_each_contender_accepts_its_settings_and_keeps_its_dtypes(name):
    tx, params = CONTENDERS[name].optimizer(400), transformer.init(0, width=32)
    state = jax.eval_shape(tx.init, params)
    updates, after = jax.eval_shape(tx.update, params, state, params)
    chex.assert_trees_all_equal_shapes_and_dtypes((updates, after), (params, state))


@pytest.mark.parametrize(("decays", "last"), [(True, [2 / 18, 1 / 18]), (False, [1, 1])])
def test_the_schedule_has_the_length_of_its_run(decays, last):
    schedule = Contender("", lambda rate: rate, {"rate": 3.0}, decays=decays).optimizer(20)
    rates = [schedule(step) / 3 for step in (0, 1, 2, 18, 19)]
    np.testing.assert_allclose(rates, [0.5, 1, 1, *last], rtol=1e-6)


def test_a_missing_extra_gets_one_line(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tqdm", None)
    monkeypatch.delitem(sys.modules, "optim_transforms.demo.display", raising=False)
    monkeypatch.delattr(demo, "display", raising=False)
    assert 'tqdm is missing. In the checkout, run: pip install ".[demo]"' in refusal([], capsys)


def test_no_paragraph_of_the_default_text_repeats():
    paragraphs = [tuple(paragraph.split()) for paragraph in text.python_manual().split(b"\n\n")]
    assert len(set(paragraphs)) == len(paragraphs) > 1000


def test_training_and_validation_do_not_overlap_in_the_shortest_text():
    corpus = text.split(b"t" * (text.LEAST_BYTES * 9 // 10) + b"v" * (text.LEAST_BYTES // 10))
    assert set(corpus.validation.flat) == {ord("v")}
    assert set(text.sample(corpus, np.random.default_rng(0), 5000).flat) == {ord("t")}


def test_muon_takes_exactly_the_hidden_matrices():
    found = {name.split("/")[-1] for name, m in ot.find_matrices(transformer.init(0)).items() if m}
    assert found == {"query", "key", "value", "out", "up", "down"}


def test_a_small_text_takes_little_memory(tmp_path):
    (path := tmp_path / "text").write_bytes(b"x" * 400)
    tracemalloc.start()
    cli._load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22


def test_a_fifo_for_the_plot_is_refused(tmp_path, capsys):
    os.mkfifo(path := tmp_path / "plot.png")
    assert "--out must name a .png file" in refusal(["--out", str(path)], capsys)

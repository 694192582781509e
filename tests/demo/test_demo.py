import sys

import numpy as np
import pytest

import optim_transforms as ot
from optim_transforms import demo
from optim_transforms.demo import cli, text, transformer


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
    ],
)
def test_bad_input_gets_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short").write_text("short")
    assert message in refusal(arguments, capsys)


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

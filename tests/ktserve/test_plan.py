"""What `ktserve plan` prints."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from ktcore.hardware import parse_size
from ktserve.cli import parse_plan
from ktserve.plan import show_plan
from tests.engine.placement.full_size import write_r1_header


@pytest.fixture
def r1(tmp_path):
    write_r1_header(tmp_path / "r1.gguf")
    return str(tmp_path / "r1.gguf")


def printed(capsys, *arguments):
    show_plan(*parse_plan(arguments))
    return capsys.readouterr().out


def ktserve(*arguments):
    command = [Path(sys.executable).with_name("ktserve"), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)


def test_the_table_for_one_card(r1, capsys):
    text = printed(capsys, r1, "--gpus", "24GB", "--ram", "512GB")
    rows = {title: cells for title, *cells in (re.split(r"\s{2,}", line.strip()) for line in text.splitlines())}
    assert "61 layers, 8 of 256 experts per token" in text
    assert rows["RAM"] == ["cuda:0"]
    assert rows["routed experts"] == ["368.7 GB", "-"]
    assert rows["attention"] == ["-", "6.7 GB"]
    assert [cells for title, cells in rows.items() if title.startswith("KV pool")] == [["-", "10.7 GB"]]
    assert rows["staging of experts"][0] == "256.0 MB" and rows["channel to the workers"][1] == "-"
    short, full = (cells[1] for title, cells in rows.items() if title.startswith("expert cache"))
    assert 9 * 2**30 < parse_size(short) < 12 * 2**30 and (full == "-" or parse_size(full) < 2**30)
    assert re.search(r"Of the 14848 experts, the cache holds \d{3} in 4\d% of the VRAM beside a short context", text)
    assert rows["free"] == ["512.0 GB", "24.0 GB"]
    assert rows["read per token"][0] == "11.5 GB"
    assert "Context that fits: 163840 tokens" in text


def test_a_smaller_card_fits_a_shorter_context(r1, capsys):
    text = printed(capsys, r1, "--gpus", "16GB", "--ram", "512GB")
    assert 0 < int(re.search(r"Context that fits: (\d+) tokens, of the model's 163840", text)[1]) < 163840


def test_it_says_what_stays_in_the_files(r1, capsys):
    assert "368.7 GB of routed experts stay in their files" in printed(capsys, r1, "--gpus", "none", "--ram", "64GB")


def test_it_says_when_rules_have_no_card_to_use(r1, tmp_path, capsys):
    rules = tmp_path / "rules.yaml"
    rules.write_text("- match: {name: lm_head}\n  replace: {kwargs: {generate_device: cuda}}\n")
    text = printed(capsys, r1, "--gpus", "none", "--ram", "512GB", "--optimize-config-path", str(rules))
    assert "everything runs on the CPU" in text


def test_what_does_not_fit_still_prints_the_table_and_fails_with_the_flag(r1):
    done = ktserve("plan", r1, "--gpus", "24GB", "--ram", "512GB", "--cache-lens", "1000000")
    (message,) = done.stderr.splitlines()
    assert done.returncode != 0
    assert "KV pool, 1000000 tokens" in done.stdout
    assert re.search("cuda:0 is too small.*lower --cache-lens", message)


def test_a_bad_model_is_one_line(r1):
    Path(r1).write_bytes(Path(r1).read_bytes().replace(b"blk.7.attn_q_b", b"blk.7.attn_q_x"))
    done = ktserve("plan", r1, "--gpus", "none")
    (message,) = done.stderr.splitlines()
    assert done.returncode != 0
    assert f"{r1}: the model has no tensor for blk.7.attn_q_b" in message


def test_an_unknown_key_is_named_beside_the_plan(r1):
    Path(r1).write_bytes(Path(r1).read_bytes().replace(b"attention.key_length", b"attention.key_lenxth"))
    done = ktserve("plan", r1, "--gpus", "none", "--ram", "512GB")
    assert done.returncode == 0
    assert "WARNING ignoring the model's settings 'deepseek2.attention.key_lenxth'" in done.stderr

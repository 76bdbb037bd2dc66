"""A benchmark refuses what it cannot measure before it loads anything."""

import sys

import pytest

from benchmarks import draft_depth, expert_cache


@pytest.mark.parametrize(
    ("benchmark_module", "arguments", "cause"),
    [
        (draft_depth, ["qwen3.5-35b", "--depth", "11"], "--depth must be at least 12"),
        (expert_cache, ["model.gguf"], "a safetensors folder or a hub name"),
    ],
)
def test_the_error_names_the_cause(benchmark_module, arguments, cause, tmp_path, monkeypatch, capsys):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["benchmark", *arguments])
    with pytest.raises(SystemExit):
        benchmark_module.main()
    assert cause in capsys.readouterr().err

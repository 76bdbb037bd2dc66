"""--quantize, and the file in which it keeps its work."""

import errno
import os
import shutil

import gguf
import numpy as np
import pytest

from engine.weights import quantize
from ktcore.errors import PermanentError, UserError
from ktcore.files.gguf_header import read_gguf_header
from tests.engine.gguf_files import convert
from tests.engine.rig import (
    FLOAT32_ERROR,
    assert_close,
    assert_within_int8_rounding,
    open_path,
    prompt_logits,
    read_weights,
    write_weights,
)


@pytest.fixture
def flags(tmp_path):
    return {"quantize": "q8_0", "cache_dir": tmp_path / "cache"}


def converted_file(folder, flags):
    cache = open_path(folder, **flags).quantize_cache
    cache.ensure()
    return cache.path


@pytest.mark.parametrize("kind", ["q8_0", "q4_0"])
@pytest.mark.parametrize(
    ("family", "overrides"),
    [("granitemoe", {"tie_word_embeddings": True}), ("deepseek_v3", {}), ("qwen3_next", {}), ("gpt_oss", {})],
)
def test_the_result_is_the_model_that_a_gguf_of_that_type_holds(tiny, tmp_path, flags, family, overrides, kind):
    folder, _ = tiny(family, **overrides)
    rounded = (
        convert(folder).rounded(lambda name: "F32" if "ssm_ba" in name else kind.upper()).write(tmp_path / "float.gguf")
    )
    expected, flags["quantize"] = prompt_logits(rounded, "reference"), kind
    assert_close(prompt_logits(folder, "reference", **flags), expected, FLOAT32_ERROR)
    assert_within_int8_rounding(folder, expected, **flags)


def test_routers_norms_and_rows_that_fit_no_block_stay_as_they_are(tiny, flags):
    tensors = open_path(tiny("qwen2_moe", moe_intermediate_size=48).folder, **flags).tensors
    kept = ("ffn_gate_inp", "ffn_gate_inp_shexp", "attn_norm", "attn_q.bias", "ffn_down_exps")
    assert {tensors[f"blk.0.{name}"].format for name in kept} == {"F32"}
    assert tensors["blk.0.ffn_up_exps"].format == tensors["token_embd"].format == "Q8_0"


def test_it_converts_only_when_weights_are_read_and_only_once(tiny, flags):
    folder, _ = tiny("llama")
    open_path(folder, **flags)
    assert not flags["cache_dir"].exists()
    first = converted_file(folder, flags).stat()
    second = converted_file(folder, flags).stat()
    assert (second.st_ino, second.st_mtime_ns) == (first.st_ino, first.st_mtime_ns)


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda data: b"", id="empty"),
        pytest.param(lambda data: data[:-100], id="truncated"),
        pytest.param(lambda data: bytes(len(data)), id="zeroed"),
        pytest.param(lambda data: data.replace(b"attn_q", b"attn_x"), id="other tensors"),
        pytest.param(lambda data: data.replace(b"version\4\0\0\0\2", b"version\4\0\0\0\1"), id="older version"),
    ],
)
def test_a_damaged_file_is_made_again(tiny, flags, damage):
    folder, _ = tiny("llama")
    path = converted_file(folder, flags)
    whole = path.read_bytes()
    assert damage(whole) != whole
    path.write_bytes(damage(whole))
    assert converted_file(folder, flags).read_bytes() == whole


@pytest.mark.parametrize("mmap", ["none", "all"])
@pytest.mark.parametrize("name", ["token_embd", "blk.1.ffn_down_exps", "output", "checksums"])
def test_one_flipped_bit_in_the_data_is_never_served(tiny, flags, caplog, name, mmap):
    folder, _ = tiny("qwen3_moe")
    expected, path = prompt_logits(folder, mmap=mmap, **flags), converted_file(folder, flags)
    whole, entry = path.read_bytes(), read_gguf_header(path).tensors[name]
    damaged = bytearray(whole)
    damaged[entry.offset + entry.nbytes - 1] ^= 0x40
    path.write_bytes(damaged)
    np.testing.assert_array_equal(prompt_logits(folder, mmap=mmap, **flags), expected)
    assert path.read_bytes() == whole
    assert "is damaged" in caplog.text


def test_two_readers_of_a_damaged_file_convert_once(tiny, flags):
    folder, _ = tiny("llama")
    path = converted_file(folder, flags)
    with path.open("r+b") as file:
        file.seek(read_gguf_header(path).tensors["output"].offset)
        file.write(bytes(64))
    first, second = (open_path(folder, **flags).quantize_cache.ensure()["output"] for _ in range(2))
    rows, remade = first.read(0), path.stat()
    np.testing.assert_array_equal(second.read(0), rows)
    assert os.path.samestat(path.stat(), remade)


def test_nothing_is_converted_for_a_disk_that_has_no_room(tiny, flags, monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(PermanentError, match=r"converting to Q8_0 needs [\d,]+ bytes.* has 1,000 free.*--cache-dir"):
        converted_file(tiny("llama").folder, flags)


def test_changed_weights_are_converted_again(tiny, flags):
    folder, _ = tiny("llama")
    before, weights = prompt_logits(folder, "reference", **flags), read_weights(folder)
    write_weights(folder, weights | {"lm_head.weight": -weights["lm_head.weight"]})
    np.testing.assert_array_equal(prompt_logits(folder, "reference", **flags), -before)


def test_a_folder_that_cannot_be_made_names_the_flag(tiny, tmp_path, flags):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"cannot write .*file/cache.*--cache-dir"):
        converted_file(tiny("llama").folder, flags | {"cache_dir": tmp_path / "file" / "cache"})


def test_a_full_disk_leaves_no_partial_file(tiny, flags, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", fail)
    with pytest.raises(PermanentError, match="No space left"):
        converted_file(tiny("llama").folder, flags)
    assert {path.suffix for path in flags["cache_dir"].iterdir()} <= {".lock"}


def test_a_file_that_does_not_read_back_is_reported(tiny, flags, monkeypatch):
    monkeypatch.setattr(quantize.QuantizeCache, "_write", lambda self, path: path.touch())
    with pytest.raises(UserError, match="--cache-dir"):
        converted_file(tiny("llama").folder, flags)


def test_a_gguf_is_never_requantised(tiny, tmp_path, flags):
    with pytest.raises(UserError, match=r"--quantize .*model\.gguf is GGUF"):
        open_path(convert(tiny("llama").folder).write(tmp_path / "model.gguf"), **flags)

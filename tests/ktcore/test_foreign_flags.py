import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from ktcore.errors import UserError
from ktcore.files import naming
from ktcore.files.checkpoint import open_checkpoint
from ktcore.files.locate import locate_model
from ktcore.flags import FlagError, FlagParser
from ktcore.foreign_flags.ktransformers import EARLIER_SERVER, SGLANG
from ktcore.foreign_flags.llama_server import IK_LLAMA, LLAMA_SERVER
from ktcore.foreign_flags.reference import with_current_tables
from ktcore.foreign_flags.rows import Becomes, Combined, Refused
from ktcore.foreign_flags.translation import FOREIGN_FLAGS, warn_of_foreign_variables
from ktcore.settings import Settings
from ktcore.settings.reference import flag_name
from tests.mock_hub import mock_hub

ROWS = (*SGLANG, *EARLIER_SERVER, *LLAMA_SERVER, *IK_LLAMA)


def parse(line):
    return FlagParser("ktserve run").parse(shlex.split(line))[0]


def faults(line):
    with pytest.raises(FlagError) as error:
        parse(line)
    return error.value.faults


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "-m a.gguf -c 4096 -t 8 -np 3 -ub 256",
            "a.gguf --cache-lens 4096 --cpu-infer 8 --max-batch-size 3 --chunk-size 256",
        ),
        ("--ctx_size=64 --threads=2 -n 9 -a x", "--cache-lens 64 --cpu-infer 2 --max-new-tokens 9 --model-name x"),
        ("-c 0 -t -1 -np -1 -n -1 --reasoning-budget -1 --mmap -s -1", ""),
        ("--mmap all --reasoning-budget 5", "--mmap=all --reasoning-budget=5"),
        ("-ngl 0", "--backend cpu"),
        ("-ngl 99 --n-cpu-moe 20 -ot '.ffn_.*_exps.=CPU' -mla 3 -fmoe --dry-multiplier 0.0", ""),
        ("-ctk q8_0 -ctv q8_0", "--kv-dtype int8"),
        ("-ctv f16 -ctk q4_0", "--kv-dtype f16"),
        ("-hf org/repo:Q4_K_M", "--gguf-path org/repo:Q4_K_M"),
        ("-hf org/repo", "--gguf-path org/repo:latest"),
        ("-hff b.gguf -hf org/repo:Q8_0", "--gguf-path org/repo:b.gguf"),
        ("-fa off --no-mmap --webui -cram 512", "--no-flash-attn --mmap none --web --host-cache 512MB"),
        ("--temp -1 --repeat-penalty 1.1 --alias 'a, b'", "--temperature 0 --repetition-penalty 1.1 --model-name a"),
        ("--chat-template {x}.jinja", "--chat-template-file {x}.jinja"),
        ("-c 32 -c 64", "--cache-lens 64"),
        ("-ngl 0 -ngl 99 -c 32 -c 0 -fa off -fa on -ctk f16 -ctk q8_0", "--kv-dtype int8"),
        ("--device none --top-k -1", "--backend cpu --top-k 0"),
        ("-m a ''", "a"),
        ("--api-key k a", "a --api-key k"),
        ("--cache-lens 32 -c 64", "--cache-lens 32"),
        ("--alias '' -c ''", ""),
        ("--max-total-tokens 64 --context-length 32", "--cache-lens 64"),
        ("--context-length 32 --tp 4 --kv-cache-dtype fp8_e4m3", "--cache-lens 32 --kv-dtype int8"),
        ("--kt-cpuinfer 8 --kt-threadpool-count 2", "--cpu-infer 8 --expert-workers 2"),
        ("--kt-num-gpu-experts 0 --kt-gpu-prefill-token-threshold 400", "--gpu-experts 0 --stream-experts 400"),
        ("--model hf --kt-weight-path q4 --kt-method llamafile", "--gguf-path q4 --model-path hf"),
        ("--kt-weight-path fp8 --kt-method FP8 --model-path fp8/ --tokenizer-path fp8", "fp8"),
        ("python3 -m sglang.launch_server --model a", "a"),
        ("python -u -m sglang.launch_server --model a", "a"),
        ("-m sglang.launch_server --model a", "a"),
        ("./build/bin/llama-server -m a", "a"),
    ],
)
def test_a_foreign_line_means_one_of_ours(theirs, ours):
    assert parse(theirs) == parse(ours)


def test_the_effort_joins_the_templates_other_variables():
    settings = parse("""--reasoning-effort low --chat-template-kwargs '{"a": 1}'""")
    assert json.loads(settings.chat_template_kwargs) == {"reasoning_effort": "low", "a": 1}


@pytest.mark.parametrize("flags", ["-fa", "-fa on", "--jinja", "--kt-numa-nodes 0 1", "--cuda-graph-bs 1 2 4", "--fit"])
def test_no_flag_swallows_the_model_or_leaves_a_second(flags):
    assert parse(f"{flags} m") == parse(f"m {flags}") == Settings(model="m")


@pytest.mark.parametrize(
    ("line", "notice"),
    [
        (
            "--kt-max-deferred-experts-per-token 2",
            "--kt-max-deferred-experts-per-token 2 is off: no expert is deferred",
        ),
        ("-ser 6,1", "-ser is off"),
        ("--cpu-moe -ot exps=CPU", "--cpu-moe, -ot exps=CPU have no effect: routed experts are always in RAM"),
        ("-ot attn=CUDA1,exps=CPU", "--optimize-config-path"),
        ("-ctk q4_0 -ctv q4_0", "becomes --kv-dtype int8"),
        ("--cache-lens 32 -c 64", "-c gives way to --cache-lens"),
        ("--model a --kt-weight-path b", "none from a"),
        ("--model a b", "--model is ignored"),
    ],
)
def test_what_is_not_honoured_exactly_gets_a_notice(caplog, line, notice):
    parse(line)
    (message,) = caplog.messages
    assert notice in message


def test_no_flag_of_the_tables_is_passed_over_in_silence(caplog):
    parser = FlagParser("ktserve run")
    for flag, (row, operands) in FOREIGN_FLAGS.items():
        if row.otherwise is None or isinstance(row.otherwise, Becomes | Combined):
            continue
        caplog.clear()
        words = [flag, *("77" for operand in operands if not operand.startswith("[")), "--model", "m"]
        if isinstance(row.otherwise, Refused):
            with pytest.raises(UserError, match=f"^{flag}( 77)? is refused: "):
                parser.parse(words)
        else:
            assert parser.parse(words)[0].model == "m"
            assert caplog.messages[0].startswith(f"{flag} ")


def test_the_tables_agree_with_each_other_and_with_our_flags():
    spellings = [spelling for row in ROWS for spelling in row.operands()]
    assert len(spellings) == len(set(spellings))
    ours = set(map(flag_name, Settings.model_fields))
    assert ours & set(spellings) == {flag for flag, (row, _) in FOREIGN_FLAGS.items() if row.otherwise is None}
    outcomes = [outcome for row in ROWS for outcome in (row.otherwise, *row.cases.values())]
    assert {outcome.setting for outcome in outcomes if isinstance(outcome, Becomes)} <= set(Settings.model_fields)


def test_every_fault_is_reported_at_once(caplog):
    found = faults("m --zzz a b --lora x -c many --jinja=no --port 0 --web=maybe --cpu-moe --top-p 2 -t")
    starts = ["unknown flag --zzz", "argument --web", "--jinja takes no", "-t needs a value", "--lora is refused"]
    starts += ["--port should", "--top-p should", "-c (--cache-lens) should be a valid integer, not 'many'"]
    assert len(found) == len(starts)
    assert all(any(fault.startswith(start) for fault in found) for start in starts)
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--kt-method AMXINT4", "--quantize q4_0"),
        ("--kt-method SYCL_GPTQ_INT4", "GPTQ weights cannot be read"),
        ("m --tokenizer-path other", "--tokenizer-path is refused"),
        ("--chat-template chatml", "--chat-template-file"),
        ("--mirostat 2", "--mirostat 2 is refused"),
        ("--lora-paths a=x b=y", "merge them"),
        ("-hff a.gguf", "needs -hf"),
        ("-m a.gguf --jinja true", "-m names the model, but a word after --jinja belongs to no flag"),
        ("llama-server.exe -hf org/repo", "-hf names the model, but a word at the start"),
        ("--api-key -m a.gguf", "--api-key: expected one argument"),
    ],
)
def test_a_refusal_says_what_to_do(line, words):
    (fault,) = faults(line)
    assert words in fault


def test_no_message_has_a_secret(caplog, monkeypatch):
    monkeypatch.setenv("LLAMA_API_KEY", "hunter2")
    warn_of_foreign_variables()
    told = " ".join(faults("--hf-token hunter2 --admin-key hunter2 --password=hunter2") + caplog.messages)
    assert "LLAMA_API_KEY" in told
    assert "hunter2" not in told


@pytest.mark.parametrize(
    "line",
    ["-m a --api-key k hunter2", "a --api_key k hunter2", "--model a --api-key k hunter2", "a '--api-key hunter2'"],
)
def test_a_misplaced_key_is_neither_shown_nor_taken_for_a_model(line):
    with pytest.raises(FlagError, match="--api-key") as error:
        FlagParser("ktserve run").parse_models(shlex.split(line))
    assert "hunter2" not in str(error.value)


def test_several_models_may_follow_the_key():
    models, _ = FlagParser("ktserve run").parse_models(["--api-key", "k", "a", "b"])
    assert [each.model for each in models] == ["a", "b"]


@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("--", "lists the flags"),
        ("--ctx-sise", "did you mean --ctx-size?"),
        ("--ngl", "did you mean -ngl?"),
        ("--prot", "did you mean --port?"),
        ("--topk", "did you mean --top-k?"),
        ("--no-wbe", "did you mean --no-web?"),
        ("--context-size", "--cache-lens sets the context"),
        ("--gpus", "lists the flags"),
        ("--cache", "lists the flags"),
        ("--n_ctx", "--cache-lens sets the context"),
        ("--max-model-len", "--cache-lens sets the context"),
        *(
            (flag, "lists the flags")
            for flag in ("--cache-size", "--top-a", "--force", "--workers", "--min-batch-size")
        ),
    ],
)
def test_only_a_slip_gets_a_suggestion(flag, advice):
    (fault,) = faults(f"{flag} 4")
    assert fault.endswith(advice)


@pytest.mark.parametrize(
    ("quants", "chosen"), [("F16 Q4_K_M Q8_0", ["Q4_K_M"]), ("F16 Q8_0", ["Q8_0"]), ("F16 Q2_K", ["F16", "Q2_K"])]
)
def test_the_default_quant_is_llama_cpps(quants, chosen):
    names = [f"m-{quant}.gguf" for quant in quants.split()]
    assert naming.gguf_models(names, "latest") == [f"m-{quant}.gguf" for quant in chosen]


def test_a_repository_without_a_quant_downloads_the_default_one(tmp_path, monkeypatch):
    with mock_hub(tmp_path, monkeypatch) as hub:
        hub.repos["org/m"] = dict.fromkeys(("m-F16.gguf", "m-Q4_K_M.gguf", "m-Q8_0.gguf"), b"weights")
        files = locate_model(parse("-hf org/m --speculate off"))
    assert [shard.name for shard in files.gguf_shards] == hub.downloads == ["m-Q4_K_M.gguf"]


def test_converted_amx_weights_are_recognised_without_their_flag(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    save_file({"blk.1.ffn_up_exps.0.numa.0.weight": np.zeros(8, np.int8)}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"AMX weights cannot be read.*--quantize q8_0"):
        open_checkpoint(locate_model(parse(f"--kt-weight-path {tmp_path}")))


def test_the_page_has_the_current_tables():
    page = (Path(__file__).parents[2] / "docs/moving.md").read_text()
    assert page == with_current_tables(page), "run: python -m ktcore.foreign_flags.reference docs/moving.md"

"""KTransformers' flags: those of SGLang's launch_server, and those of its earlier server that are not also ours."""

from ktcore.foreign_flags import outcomes as shared
from ktcore.foreign_flags.rows import OFF, ON, Becomes, Combined, Harmless, Off, Refused, Row

AMX_ADVICE = (
    "KTransformers' converted AMX weights cannot be read; serve the original model, "
    "with --quantize q8_0 for INT8 or --quantize q4_0 for INT4, or a GGUF of it"
)
_FORMAT_IN_FILES = Harmless("the weights' format is read from their files")
_ONE_REPLICA = Refused("ktserve runs one replica; start a server for each, behind a router")

SGLANG = (
    Row("--kt-weight-path PATH", Combined("weights", "Names all the weights. `--model` then supplies only the config")),
    Row(
        "--kt-method NAME",
        Refused("the method is not known; leave it out, and the weights' format is read from their files"),
        {
            "LLAMAFILE": Combined("gguf", "Picks GGUF, where `--kt-weight-path` has safetensors too"),
            "BF16|FP8|FP8_PERCHANNEL|RAWINT4|MXFP4|MXFP8|NVFP4": _FORMAT_IN_FILES,
            "AMXINT4|AMXINT8|MOE_INT4|MOE_INT8": Refused(AMX_ADVICE),
            "*GPTQ*": Refused("GPTQ weights cannot be read; serve a GGUF, or the original model with --quantize q4_0"),
        },
    ),
    Row("--tokenizer-path PATH", Combined("tokenizer", "No effect if it is the model's own path, and else refused")),
    Row("--served-model-name NAME", Becomes("model_name")),
    Row("--kt-cpuinfer N", Becomes("cpu_infer")),
    Row("--kt-threadpool-count N", Becomes("expert_workers")),
    Row("--kt-numa-nodes N...", Harmless("the workers take the nodes whose CPUs they may use; --cpus narrows those")),
    Row("--kt-num-gpu-experts N", Becomes("gpu_experts")),
    Row("--kt-gpu-experts-ratio X", Harmless("experts fill the spare VRAM, unless --gpu-experts gives a count")),
    Row("--kt-enable-dynamic-expert-update", Becomes("expert_cache", "adaptive")),
    Row(
        "--kt-expert-placement-strategy NAME, --init-expert-location PATH, --record-kt-gpu-expert-distribution, "
        "--expert-distribution-recorder-mode NAME",
        Harmless("a card starts with the experts that were busiest in earlier runs, which --routing-counts keeps"),
    ),
    Row("--kt-gpu-prefill-token-threshold N", Becomes("stream_experts"), {"0": Becomes("stream_experts", "off")}),
    Row(
        "--kt-max-deferred-experts-per-token N",
        Off("no expert is deferred, since that changes the answers"),
        {"0": shared.ALREADY_SO},
    ),
    Row("--max-total-tokens N", Becomes("cache_lens")),
    Row(
        "--context-length N",
        Becomes("cache_lens", notice="all requests share those tokens, and one may use them all", gives_way=True),
    ),
    Row("--chunked-prefill-size N", Becomes("chunk_size"), {"-1": shared.CHOSEN_AT_START}),
    Row("--max-prefill-tokens N", Harmless("--chunk-size is the only limit on a step's tokens")),
    Row("--max-running-requests N", Becomes("max_batch_size")),
    Row("--max-queued-requests N", Becomes("max_queue")),
    Row("--watchdog-timeout SECONDS", Becomes("step_timeout")),
    Row(
        "--kv-cache-dtype TYPE",
        Refused("the type is not known; --kv-dtype takes f16, int16 or int8"),
        {"auto|bf16|bfloat16": Becomes("kv_dtype", "auto"), "fp8*|fp4*": shared.NEAREST_CACHE},
    ),
    Row("--disable-cuda-graph", Becomes("use_cuda_graph", "false")),
    Row("--tp/--tp-size/--tensor-parallel-size N, --pp-size N, --ep/--ep-size N", shared.ALL_CARDS),
    Row("--dp/--dp-size/--data-parallel-size N", _ONE_REPLICA, {"1": shared.ALREADY_SO}),
    Row("--nnodes N", shared.ONE_MACHINE, {"1": shared.ALREADY_SO}),
    Row("--mem-fraction-static X", shared.PLANNED_VRAM),
    Row("--dtype TYPE, --load-format NAME", _FORMAT_IN_FILES),
    Row("--quantization NAME", Harmless("weights run as they are stored, unless --quantize converts them")),
    Row(
        "--attention-backend NAME, --fp8-gemm-backend NAME, --moe-runner-backend NAME, --sampling-backend NAME, "
        "--grammar-backend NAME, --cuda-graph-bs N..., --cuda-graph-max-bs N, --page-size N, "
        "--disable-shared-experts-fusion, --disable-custom-all-reduce, --enable-p2p-check, --enable-torch-compile",
        shared.OWN_KERNELS,
    ),
    Row("--enable-mixed-chunk, --enable-metrics, --enable-cache-report", shared.ALREADY_SO),
    Row(
        "--tool-call-parser NAME, --reasoning-parser NAME", Harmless("the chat template decides how replies are parsed")
    ),
    Row("--trust-remote-code", Harmless("no code from a model's repository is ever run")),
    Row("--skip-server-warmup", Harmless("the warm-up always runs, since it checks the configuration")),
    Row("--disable-radix-cache", shared.PREFIXES_STAY_CACHED),
    Row("--random-seed N", shared.SEED),
    Row(
        "--speculative-algorithm NAME, --speculative-num-steps N, --speculative-eagle-topk N, "
        "--speculative-num-draft-tokens N, --speculative-draft-model-path PATH",
        shared.OWN_DRAFTS,
    ),
    Row("--json-model-override-args JSON", shared.FIXED_METADATA),
    Row("--is-embedding", shared.KIND_FROM_FILES),
    Row("--enable-lora, --lora-paths TEXT..., --lora-backend NAME, --kt-expert-lora-path PATH", shared.NO_ADAPTERS),
)

EARLIER_SERVER = (
    Row(
        "--backend-type NAME, --type NAME, --architectures NAME, --mode NAME, "
        f"--cache-q4/--no-cache-q4 [{ON}|{OFF}], --cache-8bit/--no-cache-8bit [{ON}|{OFF}]",
        Harmless("the model's files, --backend and --kv-dtype decide that"),
    ),
)

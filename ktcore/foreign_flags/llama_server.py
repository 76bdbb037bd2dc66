"""The flags of llama.cpp's llama-server, and those that ik_llama.cpp adds."""

from ktcore.foreign_flags import outcomes as shared
from ktcore.foreign_flags.rows import OFF, ON, Becomes, Combined, Harmless, Off, Refused, Row

_ON_CPU = Becomes("backend", "cpu")
_EXPERTS_IN_RAM = Harmless("routed experts are always in RAM, and spare VRAM caches the busiest (--gpu-experts)")
_PLACED_BY_PLAN = Harmless("a card holds all but the routed experts, unless --optimize-config-path has other rules")
_CHOSEN_DEVICES = Harmless("--backend and --visible-devices choose the devices")
_NO_SUCH_SAMPLER = Refused("that sampler is missing; use --temperature, --top-p, --top-k, --min-p and the penalties")
_IN_EACH_REQUEST = Refused("it has no server-wide default here; send it in each request")
_NOT_ENFORCED = Refused("the server does not constrain every reply; send `response_format` in each request")
_ALWAYS_PARSED = Refused("reasoning and tool calls are always parsed; /v1/completions gives the raw text")

_MODEL = (
    Row("-m PATH", Becomes("model")),
    Row("-hf/-hfr/--hf-repo NAME", Becomes("gguf_path", "{}:latest"), {"*:*": Becomes("gguf_path")}),
    Row("-hff/--hf-file FILE", Combined("hub_file", "Picks that file of the `-hf` repository")),
    Row("-hft/--hf-token TOKEN", Refused("every user can read a command line; set HF_TOKEN")),
    Row("-cl/--cache-list", Refused("run `ktserve list`")),
    Row("--offline", Refused("set HF_HUB_OFFLINE=1")),
    Row("-mu/--model-url URL, -dr/--docker-repo NAME", Refused("download the file and give its path, or a hub name")),
    Row(
        "-a/--alias NAME",
        Becomes("model_name"),
        {"*,*": Becomes("model_name", "{first}", "a model has one name, and a server of one model answers to any")},
    ),
    Row(
        "--models-dir PATH, --models-preset PATH, --models-max N, --models-autoload",
        Refused("name the models as in `ktserve run BIG SMALL`, or let llama-swap load them on demand"),
    ),
    Row(
        "--lora PATH, --lora-scaled TEXT..., --lora-init-without-apply, --control-vector PATH, "
        "--control-vector-scaled TEXT..., --control-vector-layer-range START END",
        shared.NO_ADAPTERS,
    ),
    Row("-mm PATH", Becomes("mmproj")),
    Row("-mmu/--mmproj-url URL", Refused("download the file and give its path to --mmproj")),
    Row("--no-mmproj/--no-mmproj-auto", Becomes("vision", "false")),
    Row("--no-mmproj-offload", Becomes("encoder_device", "cpu")),
    Row("--mmproj-auto, --mmproj-offload", shared.ALREADY_SO),
    Row("--image-min-tokens N", Harmless("the model's own image processor enlarges a small image")),
    Row("--embedding/--embeddings, --rerank/--reranking", shared.KIND_FROM_FILES),
    Row("--pooling NAME", Refused("an embedder is pooled as its own files declare; leave it out")),
    Row(
        "--override-kv TEXT, --rope-scaling NAME, --rope-scale X, --rope-freq-base X, --rope-freq-scale X, "
        "--yarn-orig-ctx N, --yarn-ext-factor X, --yarn-attn-factor X, --yarn-beta-slow X, --yarn-beta-fast X",
        shared.FIXED_METADATA,
    ),
)

_SIZES = (
    Row("-c/--ctx-size N", Becomes("cache_lens"), {"0": Harmless("the context is the model's, as far as it fits")}),
    Row("-np/--parallel N", Becomes("max_batch_size"), {"-1": shared.CHOSEN_AT_START}),
    Row("-ub/--ubatch-size N", Becomes("chunk_size")),
    Row("-b/--batch-size N", Harmless("--chunk-size (-ub) limits a step's tokens, and --max-batch-size its requests")),
    Row("-n/--predict/--n-predict N", Becomes("max_new_tokens"), {"-1|-2": shared.ALREADY_SO}),
    Row(
        "-ctk/--cache-type-k TYPE, -ctv/--cache-type-v TYPE",
        Refused("the type is not known; --kv-dtype takes f16, int16 or int8"),
        {
            "f16": Becomes("kv_dtype", "f16"),
            "bf16|f32": Becomes("kv_dtype", "auto", "the KV cache has 16 bits at most"),
            "q8_0": shared.INT8_CACHE,
            "q4_0|q4_1|iq4_nl|q5_0|q5_1|q6_0|q8_KV": shared.NEAREST_CACHE,
        },
    ),
    Row(
        "-cram/--cache-ram MIB",
        Becomes("host_cache", "{}MB"),
        {"0": Becomes("host_cache"), "-1": Harmless("the cache in RAM needs a size, which --host-cache gives")},
    ),
    Row("--slot-save-path PATH", Harmless("there are no slots to save; --disk-cache keeps prefixes across restarts")),
    Row("--no-cache-prompt", shared.PREFIXES_STAY_CACHED),
    Row("--context-shift, --keep N", Off("no token is dropped from a full context; the reply ends with `length`")),
    Row("--cache-reuse N", Off("only an exact prefix is reused, since shifted entries change the answers")),
    Row("-cb/--cont-batching, -kvu/--kv-unified, --cache-prompt, --no-context-shift", shared.ALREADY_SO),
    Row(
        "-nocb/--no-cont-batching, -no-kvu/--no-kv-unified, --swa-full, -ctxcp/--ctx-checkpoints/--swa-checkpoints N, "
        "-cms/--checkpoint-min-step N, -sps/--slot-prompt-similarity X, -dt/--defrag-thold X",
        Harmless("there are no slots: all requests share one batch and one paged KV pool"),
    ),
)

_HARDWARE = (
    Row("-t/--threads N", Becomes("cpu_infer"), {"-1|0": shared.CHOSEN_AT_START}),
    Row("-tb/--threads-batch N, --threads-http N", Harmless("--cpu-infer (-t) is the only count of threads")),
    Row(
        "--numa NAME, -C/--cpu-mask MASK, -Cr/--cpu-range RANGE, --cpu-strict N, --prio N, --prio-batch N, --poll N",
        Harmless("threads follow the NUMA nodes by themselves; --cpus narrows the CPUs, and nice sets a priority"),
    ),
    Row("-ngl/--gpu-layers/--n-gpu-layers N", _PLACED_BY_PLAN, {"0": _ON_CPU}),
    Row("-dev/--device NAME", _CHOSEN_DEVICES, {"none": _ON_CPU}),
    Row("-sm/--split-mode NAME, -ts/--tensor-split SHARES, -mg/--main-gpu N", shared.ALL_CARDS),
    Row("-cmoe/--cpu-moe, -ncmoe/--n-cpu-moe N", _EXPERTS_IN_RAM),
    Row("-ot/--override-tensor RULES", _PLACED_BY_PLAN, {"*=*,*": _PLACED_BY_PLAN, "*exps*=CPU": _EXPERTS_IN_RAM}),
    Row("-nkvo/--no-kv-offload, -kvo/--kv-offload, --op-offload/--no-op-offload, --no-host", _PLACED_BY_PLAN),
    Row("-ncffn/--n-cpu-ffn N", _PLACED_BY_PLAN),
    Row(
        f"-fit/--fit [{ON}|{OFF}], -fitt/--fit-target MIB, -fitc/--fit-ctx N, --moe-cache-mib MIB", shared.PLANNED_VRAM
    ),
    Row(f"-fa/--flash-attn [{ON}|{OFF}|auto|-1]", shared.OWN_KERNELS, {OFF: Becomes("no_flash_attn", "true")}),
    Row("--repack, -nr/--no-repack, --check-tensors, -bs/--backend-sampling", shared.OWN_KERNELS),
    Row("--no-mmap", Becomes("mmap", "none")),
    Row(
        "--mmap",
        None,
        {"": Harmless("weights run from their files only if they do not fit in RAM, or with --mmap all")},
    ),
    Row("--mlock, -lm/--load-mode NAME", Harmless("weights are loaded into RAM if they fit, and are not locked there")),
    Row("--warmup/--no-warmup", Harmless("the warm-up always runs, since it checks the configuration")),
    Row("--sleep-idle-seconds N", Harmless("the model stays loaded; llama-swap can stop an idle server")),
    Row("--rpc HOSTS", shared.ONE_MACHINE),
    Row(
        "--spec-type NAME",
        shared.OWN_DRAFTS,
        {
            "none": Becomes("speculate", "off"),
            "*mtp*ngram*|*ngram*mtp*": Becomes("speculate", "mtp+ngram"),
            "draft-mtp|mtp": Becomes("speculate", "mtp"),
            "ngram*": Becomes("speculate", "ngram"),
        },
    ),
    Row(
        "-md/--model-draft/--spec-draft-model PATH",
        shared.OWN_DRAFTS,
        {"mtp-*.gguf|*/mtp-*.gguf": Becomes("mtp_path")},
    ),
    Row(
        "-hfd/-hfrd/--hf-repo-draft/--spec-draft-hf NAME, "
        "--draft/--draft-n/--draft-max/--spec-draft-n-max N, --draft-min/--draft-n-min/--spec-draft-n-min N, "
        "--draft-p-min/--spec-draft-p-min X, -ngld/--gpu-layers-draft/--n-gpu-layers-draft/--spec-draft-ngl N, "
        "-devd/--device-draft/--spec-draft-device NAME, -cd/--ctx-size-draft N, -td/--threads-draft N, "
        "-ctkd/--cache-type-k-draft/--spec-draft-type-k TYPE, -ctvd/--cache-type-v-draft/--spec-draft-type-v TYPE, "
        "--spec-ngram-mod-n-min N, --spec-ngram-mod-n-max N, --spec-ngram-mod-n-match N, --spec-default",
        shared.OWN_DRAFTS,
    ),
)

_REPLIES = (
    Row("--temp X", Becomes("temperature"), {"-[0-9]*": Becomes("temperature", "0")}),
    Row("--top-k N", None, {"-1": Becomes("top_k", "0")}),
    Row(
        "--repeat-penalty X",
        Becomes("repetition_penalty", notice="it counts the whole context, and not only the last 64 tokens"),
        {"1": Becomes("repetition_penalty")},
    ),
    Row(
        "--repeat-last-n N",
        Refused("the repetition penalty always counts the whole context; leave it out"),
        {"-1": shared.ALREADY_SO},
    ),
    Row("-s/--seed N", shared.SEED),
    Row("--frequency-penalty X", _IN_EACH_REQUEST, {"0": shared.ALREADY_SO}),
    Row("-l/--logit-bias TEXT, --ignore-eos", _IN_EACH_REQUEST),
    Row(
        "--dry-multiplier X, --xtc-probability X, --mirostat N, --dynatemp-range X",
        _NO_SUCH_SAMPLER,
        {"0": shared.ALREADY_SO},
    ),
    Row("--typical/--typical-p X", _NO_SUCH_SAMPLER, {"1": shared.ALREADY_SO}),
    Row("--top-nsigma/--top-n-sigma X, --adaptive-target X", _NO_SUCH_SAMPLER, {"-1": shared.ALREADY_SO}),
    Row(
        "--dry-base X, --dry-allowed-length N, --dry-penalty-last-n N, --dry-sequence-breaker TEXT, "
        "--xtc-threshold X, --mirostat-lr X, --mirostat-ent X, --dynatemp-exp X",
        Harmless("it tunes a sampler that is off"),
    ),
    Row("--samplers NAMES, --sampler-seq/--sampling-seq TEXT", Refused("the samplers' order is fixed; leave it out")),
    Row("--grammar TEXT, --grammar-file PATH, -j/--json-schema JSON, -jf/--json-schema-file PATH", _NOT_ENFORCED),
    Row("--jinja", Harmless("the model's Jinja template is always used")),
    Row("--no-jinja", Refused("there are no built-in templates; leave it out, or give --chat-template-file")),
    Row(
        "--chat-template NAME",
        Refused("there are no built-in templates; leave it out for the model's own, or give --chat-template-file"),
        {"*.jinja|*.jinja2|*.j2": Becomes("chat_template_file")},
    ),
    Row("-rea on|off|auto", Becomes("reasoning")),
    Row("--reasoning-budget N", None, {"-1": shared.ALREADY_SO}),
    Row("--reasoning-effort LEVEL", Combined("effort", "Adds `reasoning_effort` to `--chat-template-kwargs`")),
    Row("--reasoning-format NAME", _ALWAYS_PARSED, {"auto|deepseek": shared.ALREADY_SO}),
    Row("--skip-chat-parsing, -sp/--special", _ALWAYS_PARSED),
    Row("--no-prefill-assistant", shared.ALREADY_SO),
    Row("--prefill-assistant", Refused("send `continue_final_message` in each request that needs it")),
    Row("--reasoning-budget-message TEXT", Refused("a thought is closed with no added text; leave it out")),
    Row(
        "--reasoning-preserve/--no-reasoning-preserve",
        Refused("the template decides which thoughts it keeps; set its variable with --chat-template-kwargs"),
    ),
    Row("--spm-infill", Refused("the model's FIM tokens decide the order; leave it out")),
)

_SERVING = (
    Row("--ssl-key-file PATH", Becomes("ssl_keyfile")),
    Row("--ssl-cert-file PATH", Becomes("ssl_certfile")),
    Row("--cors-origins ORIGINS", Becomes("allowed_origins"), {"localhost": shared.ALREADY_SO}),
    Row("-to/--timeout SECONDS", Becomes("client_timeout")),
    Row("--ui/--webui", Becomes("web", "true")),
    Row("--no-ui/--no-webui", Becomes("web", "false")),
    Row("--metrics, --no-slots, -no-ag/--no-agent, --no-ui-mcp-proxy/--no-webui-mcp-proxy", shared.ALREADY_SO),
    Row("--slots, --props", Harmless("/metrics and the page of --web show the server's state")),
    Row("--api-prefix PREFIX, --path PATH", Refused("the routes are fixed; put a reverse proxy in front")),
    Row(
        "--tools NAMES, -ag/--agent, --mcp-servers-config PATH, --ui-mcp-proxy/--webui-mcp-proxy",
        Refused("the server runs no tools; let the client run them"),
    ),
    Row("-v/--verbose/--log-verbose", Becomes("log_level", "debug")),
    Row("--log-disable", Becomes("log_level", "error")),
    Row("-lv/--verbosity/--log-verbosity N", Harmless("--log-level sets how much is logged")),
    Row(
        f"--log-file PATH, --log-colors [{ON}|{OFF}|auto], --log-prefix/--no-log-prefix, "
        "--log-timestamps/--no-log-timestamps, --perf/--no-perf",
        shared.LOGS,
    ),
)

LLAMA_SERVER = (*_MODEL, *_SIZES, *_HARDWARE, *_REPLIES, *_SERVING)

IK_LLAMA = (
    Row("-mtp/--multi-token-prediction", Becomes("speculate", "mtp")),
    Row("-no-mtp/--no-multi-token-prediction", Becomes("speculate", "ngram")),
    Row("-no-fa", Becomes("no_flash_attn", "true")),
    Row("-ser/--smart-expert-reduction N,X", Off("no expert is dropped, since that changes the answers")),
    Row(
        "-mla/--mla-use N, -amb/--attention-max-batch N, -fmoe/--fused-moe, -no-fmoe/--no-fused-moe, "
        "-no-fug/--no-fused-up-gate, -rtr/--run-time-repack, -thp/--transparent-huge-pages, -mqkv/--merge-qkv, "
        "-muge/--merge-up-gate-experts, -ger/--grouped-expert-routing, -gr/--graph-reuse, -no-gr/--no-graph-reuse, "
        "-khad/--k-cache-hadamard, -vq/--validate-quants, -cuda/--cuda-params TEXT, "
        "-no-ooae/--no-offload-only-active-experts",
        shared.OWN_KERNELS,
    ),
)

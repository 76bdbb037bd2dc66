"""Outcomes that several tables share."""

from ktcore.foreign_flags.rows import Becomes, Harmless, Refused

CHOSEN_AT_START = Harmless("it is chosen at start")
ALREADY_SO = Harmless("that is what ktserve does by default")
OWN_KERNELS = Harmless("ktserve picks and tunes its own kernels")
OWN_DRAFTS = Harmless("drafts come from --speculate, which uses no second model and never changes a reply")
LOGS = Harmless("the log goes to standard error, in one format")
ALL_CARDS = Harmless("the layers are split over every visible card; --visible-devices narrows those")
PREFIXES_STAY_CACHED = Harmless("prefixes are still cached; a request's `cache_salt` keeps its own apart")
PLANNED_VRAM = Harmless("VRAM is divided by measurement at start; `ktserve plan` shows how")
SEED = Harmless("a request with no `seed` of its own gets a random one")
NO_ADAPTERS = Refused("adapters are not applied; merge them into the weights, and serve those")
FIXED_METADATA = Refused("RoPE and the other hyperparameters come from the model's files alone; change them there")
KIND_FROM_FILES = Harmless("a model is served as an embedder or a reranker if its files say that it is one")
ONE_MACHINE = Refused("a model runs on one machine; leave it out")

# Keys and values share one type here. If the line asks for two, the more exact one wins.
INT8_CACHE = Becomes("kv_dtype", "int8", "that one type holds both keys and values", gives_way=True)
NEAREST_CACHE = Becomes("kv_dtype", "int8", "that is the smallest type of KV cache here", gives_way=True)

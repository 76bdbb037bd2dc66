"""Bounds on requests, far above real use."""

MAX_BODY_BYTES = 32 * 2**20
MAX_JSON_DEPTH = 64
MAX_JSON_VALUES = 5_000_000
MAX_JSON_PARTS = 2**21  # objects, arrays and fields, which cost more than other values
SMALL_BODY_BYTES = 2**20
MAX_OPEN_BODY_BYTES = 2**30  # over all open requests, counting what each has beyond a small body
MAX_PROMPTS = 2048
MAX_ENCODED_INPUTS = 2048  # to embed or to rerank
MAX_ENCODED_CHARACTERS = 2**21  # in each of those
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 256
MAX_LOGPROBS = 20
MAX_CHOICES_PER_PROMPT = 128
MAX_CHOICES = 2048  # over all of a request's prompts
MAX_SUBMITTED_TOKENS = 2**25  # of prompts, over all choices, as the scheduler holds a copy for each
MAX_HELD_LOGPROBS = 2**24  # in a reply that is not streamed, alternatives included
MAX_DETOKENIZED_BYTES = 64 * 2**20
MAX_MESSAGES = 65536
MAX_OTHER_FILES = 4096  # that an editor sends beside the open one
MAX_TOOLS = 2048
MAX_NAME_LENGTH = 1024  # of a tool, a call's id or a cache salt
MAX_SCHEMA_BYTES = 2**20  # of each JSON schema
MAX_LOGIT_BIASES = 4096

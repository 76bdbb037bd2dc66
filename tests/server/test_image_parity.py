"""A served reply about two images has the logprobs that transformers gives, with chunks that end inside an image."""

import base64

import numpy as np
import pytest
import torch
import transformers

from tests.engine.gguf_files import convert
from tests.server.harness import serving
from tests.tiny_mmproj import mmproj_of, write_mmproj
from tests.tiny_vision import encoded, picture, reference_inputs, save_tiny_vision_model

pytestmark = pytest.mark.slow

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
DOWNLOAD_PATIENCE_S = 1800
CONTENT = ["Compare", picture(112, 40), "with", picture(24, 56, 1), "please."]
NUM_TOKENS, TOP = 4, 5
# The cpu backend rounds keys and values to 16 bits in each layer. A tiny model has 2 layers, and SmolVLM has 30.
TINY_TOLERANCE, SMOLVLM_TOLERANCE = 0.001, 0.01


def part_of(item):
    if isinstance(item, str):
        return {"type": "text", "text": item}
    url = f"data:image/png;base64,{base64.b64encode(encoded(item)).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def served(server, content=CONTENT):
    """The prompt's length, and the highest logprobs at each token of the greedy reply."""
    options = {"max_tokens": NUM_TOKENS, "temperature": 0, "logprobs": True, "top_logprobs": TOP}
    messages = [{"role": "user", "content": [part_of(item) for item in content]}]
    reply = server.client.chat.completions.create(model="any", messages=messages, **options)
    scores = [[each.logprob for each in token.top_logprobs] for token in reply.choices[0].logprobs.content]
    return reply.usage.prompt_tokens, np.array(scores)


def expected(model, inputs):
    options = {"max_new_tokens": NUM_TOKENS, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    logits = torch.cat(model.generate(**inputs, **options).logits)
    return inputs["input_ids"].shape[1], logits.log_softmax(-1).topk(TOP).values.numpy()


def assert_same(result, reference, tolerance):
    assert result[0] == reference[0]
    np.testing.assert_allclose(result[1], reference[1], rtol=0, atol=tolerance)


def smolvlm_reference():
    """With two tiles on the longer side, which is what --image-max-tokens 320 allows."""
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, size={"longest_edge": 1024})
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    parts = [part_of(item) if isinstance(item, str) else {"type": "image"} for item in CONTENT]
    text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    images = [item for item in CONTENT if not isinstance(item, str)]
    return expected(model, processor(text=text, images=images, return_tensors="pt"))


def test_smolvlm():
    with serving("run", SMOLVLM, "--image-max-tokens", 320, "--chunk-size", 48, patience=DOWNLOAD_PATIENCE_S) as server:
        result = served(server)
    assert_same(result, smolvlm_reference(), SMOLVLM_TOLERANCE)


def test_a_gguf_with_deepstack_and_mrope(tmp_path):
    family, folder = "qwen3_vl_moe", tmp_path / "folder"
    model = save_tiny_vision_model(family, folder)
    write_mmproj(tmp_path / "mmproj-F32.gguf", *mmproj_of(folder))
    gguf = convert(folder).write(tmp_path / "model.gguf")
    with serving("run", gguf, "--model-path", folder, "--chunk-size", 16, "--max-batch-size", 4) as server:
        result, with_another = served(server), served(server, [CONTENT[0], picture(112, 40, 2), *CONTENT[2:]])
    assert_same(result, expected(model, reference_inputs(family, folder, CONTENT)), TINY_TOLERANCE)
    assert np.abs(with_another[1] - result[1]).max() > 10 * TINY_TOLERANCE

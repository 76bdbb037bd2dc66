"""`ktserve run` with a file of keys."""

import signal

import openai
import pytest

from tests.server.harness import serving, wait_until
from tests.server.scoring import cached_tokens, complete, random_prompt


def test_names_keep_their_own_pages_in_the_pool_and_on_disk_while_keys_are_replaced(tiny_moe, tmp_path):
    def num_cached(key):
        server.client = server.client_with_key(key)
        return cached_tokens(complete(server, random_prompt(40, seed=1), max_tokens=1))

    def reload(text, words):
        keys.write_text(text)
        server.processes[0].send_signal(signal.SIGHUP)
        wait_until(lambda: words in server.log)

    (keys := tmp_path / "keys").write_text("hush-a # ada\nhush-b # bob\nhush-c")
    with serving("run", tiny_moe.folder, "--api-key-file", keys, "--disk-cache", tmp_path / "pages") as server:
        assert [num_cached(key) for key in ("hush-a", "hush-b", "hush-c", "hush-b")] == [0, 0, 0, 32]
        reload("hush-new # ada\nhush-d # dee", "reloaded the API keys")
        assert num_cached("hush-new") == 32
        with pytest.raises(openai.AuthenticationError):
            num_cached("hush-a")

        reload("", "the API keys stay as they were")
        wait_until(lambda: len(list(tmp_path.glob("pages/*/*.page"))) == 6)  # two for each name
        server.daemon("kt-scheduler").kill()  # its successor has an empty pool, and no use for the broken file
        wait_until(lambda: server.metric("ktserve:restarts_total", daemon="scheduler") == 1)
        assert [num_cached(key) for key in ("hush-d", "hush-new")] == [0, 32]
        assert server.metric("prompt_tokens_cached_by_source_total", source="disk") == 32
        assert "hush" not in server.log

"""A gateway with a file of keys: who gets in, and what is logged, counted and cached under which name."""

import json
import os
import signal

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gateway.generation.cache_salt import salt_for
from gateway.server.keyring import Keyring
from ktcore.settings import Settings
from tests.gateway.harness import chat_body, running_gateway, wait_until

ODD_NAME = 'Zoë "z" ended=\\n{}\x1b'
KEYS = f"hush-ada # ada priority=-5\nhush-ada-2 # ada\nhush-odd # {ODD_NAME}\nhush-plain\n"


@pytest.fixture(scope="module")
def key_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys"
    path.write_text(KEYS)
    return path


@pytest.fixture(scope="module")
def shared_server(model_folder, key_file):
    with running_gateway(model_folder, api_key_file=key_file, log_level="debug") as gateway, gateway.scheduled() as it:
        yield gateway, it
        assert "hush" not in gateway.log_path.read_text() + gateway.http.get("/metrics").text


def chat(http, key, **options):
    return http.post("/v1/chat/completions", json=chat_body(**options), headers={"x-api-key": key})


def counts(http, name):
    return {
        family.name: sample.value
        for family in text_string_to_metric_families(http.get("/metrics").text)
        for sample in family.samples
        if sample.labels.get("key_name") == name
    }


def reload(gateway):
    """The line that it logs."""

    def lines():
        return [line for line in gateway.log_path.read_text().splitlines() if "SIGHUP" in line]

    before = len(lines())
    gateway.process.send_signal(signal.SIGHUP)
    wait_until(lambda: len(lines()) > before)
    return lines()[-1]


def test_the_log_and_the_counters_carry_the_name(gateway, http):
    before, reply = counts(http, ODD_NAME), chat(http, "hush-odd", n=2).json()
    usage = reply["usage"]
    assert {name: count - before[name] for name, count in counts(http, ODD_NAME).items()} == {
        "ktserve:key_prompt_tokens": usage["prompt_tokens"],
        "ktserve:key_cached_tokens": usage["prompt_tokens_details"]["cached_tokens"],
        "ktserve:key_generation_tokens": usage["completion_tokens"],
    }
    [line] = [line for line in gateway.log_path.read_text().splitlines() if reply["id"] in line]
    assert f" key_name={json.dumps(ODD_NAME)} " in line


def test_no_salt_of_a_client_reaches_another_names_pages(http, scheduler):
    def salt(key, **options):
        chat(http, key, **options).raise_for_status()
        return scheduler.next_submit().cache_salt

    assert (salt("hush-plain"), salt("hush-plain", cache_salt="mine")) == ("", "mine")
    adas = salt("hush-ada")
    assert salt("hush-ada-2") == adas
    others = [salt(key, cache_salt=guess) for key in ("hush-plain", "hush-odd") for guess in ("", "ada", adas)]
    assert len({adas, salt("hush-ada", cache_salt="mine"), *others}) == 8


def test_a_name_and_a_salt_cannot_run_into_each_other():
    parts = ["", "a", "aa", '", "', "\0", "a\0", '\0["a", ""]', "\ud800"]
    assert len({salt_for(name, salt) for name in parts for salt in parts}) == len(parts) ** 2


def test_sighup_takes_a_good_file_and_no_other(gateway, http, key_file):
    def statuses():
        return [chat(http, key).status_code for key in ("hush-ada", "hush-new", "", "#hush-ada")]

    key_file.unlink()
    assert "stay as they were" in reload(gateway)
    os.mkfifo(key_file)
    assert "not a regular file" in reload(gateway)
    key_file.unlink()
    for content in ("", "#hush-ada", "hush-new # a\nhush-new # b"):
        key_file.write_text(content)
        assert "stay as they were" in reload(gateway)
        assert statuses() == [200, 401, 401, 401]

    key_file.write_text("hush-new # newcomer\nhush-plain")
    assert reload(gateway).endswith("1 added, 3 removed, 2 in all")
    assert set(counts(http, "newcomer").values()) == {0}
    assert statuses() == [401, 200, 401, 401]
    key_file.write_text(KEYS)
    reload(gateway)


def test_each_key_has_its_own_allowance_and_an_id_that_survives_a_reload(tmp_path):
    (tmp_path / "keys").write_text(KEYS)
    keys = Keyring(Settings(api_key_file=tmp_path / "keys"))
    first, second = keys.find(b"hush-ada"), keys.find(b"hush-ada-2")
    assert (first.most_urgent_priority, second.most_urgent_priority) == (-5, 0) and first.id != second.id
    keys.reload()
    assert keys.find(b"hush-ada") == first


def test_a_key_with_a_comma_is_one_key(caplog):
    keys = Keyring(Settings(api_key="hush,hush2"))
    keys.reload()
    assert (bool(keys.find(b"hush,hush2")), keys.find(b"hush")) == (True, None)
    assert "one on each line of --api-key-file" in caplog.text and "hush" not in caplog.text


def test_the_operator_may_let_names_share_pages(model_folder, key_file):
    with (
        running_gateway(model_folder, api_key_file=key_file, share_prefix_cache=True) as gateway,
        gateway.scheduled() as scheduler,
    ):
        for key, salt in [("hush-ada", ""), ("hush-odd", ""), ("hush-ada", "mine")]:
            chat(gateway.http, key, cache_salt=salt).raise_for_status()
            assert scheduler.next_submit().cache_salt == salt

import os

import pytest

from ktcore.api_keys import KeyEntry, read_api_keys
from ktcore.errors import UserError
from ktcore.flags import FlagParser

TEAM = "# the team\nkey-one  # José Díaz\n\n  #key-old  # gone\nkey-two\t#ci priority=5\nkey-three\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "keys").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_api_keys(tmp_path / "keys")

    return read


@pytest.mark.parametrize(
    "content",
    [
        TEAM,
        TEAM.replace("\n", " \r\n").encode("utf-8-sig"),
        TEAM.replace("\n", "\r").rstrip(),
        TEAM.encode("utf-16"),
        TEAM.encode("cp1252"),
        TEAM.replace("é ", "e\u0301\u00a0 "),
        TEAM.replace("key-two", "\ufeffkey-two"),
        TEAM + "key-one # José Díaz\n",
    ],
)
def test_a_file_means_the_same_however_it_was_saved(read, content):
    assert read(content) == [KeyEntry("key-one", "José Díaz"), KeyEntry("key-two", "ci", 5), KeyEntry("key-three")]


@pytest.mark.parametrize("key", ["a#b", "a b", "#ab", "a#", "a,b", '"ab"', "priority=1", "sésame"])
def test_a_file_of_one_line_is_that_key(read, key):
    assert read(f"\n{key}\n") == [KeyEntry(key)]


@pytest.mark.parametrize(
    ("comment", "name", "priority"),
    [
        ("#", "", 0),
        ("## ada # laptop", "ada # laptop", 0),
        ("# priority=-3", "", -3),
        ("# ada, Priority = -10", "ada", -10),
        ("# high priority", "high priority", 0),
    ],
)
def test_a_comment_gives_a_name_and_a_priority(read, comment, name, priority):
    assert read(f"key {comment}") == [KeyEntry("key", name, priority)]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "holds no key"),
        ("# hush", "holds no key"),
        ("#hush  # ada", "holds no key"),
        ("#hush keys go here", "holds no key"),
        ("hush # ada\n\nhush # bob", "line 3: this key is on line 1"),
        ("hush # ada priority=high", "line 1: priority= must end the line"),
        ("hush # priority=1 ada", "line 1: priority= must end the line"),
        ("hush # " + "x" * 201, "may have 200 characters"),
        ("hush # hush", "line 1: this key is also in a name"),
        ("new # ada (was hush-hush)\nhush-hush # ada", "line 2: this key is also in a name"),
    ],
)
def test_a_mistake_is_placed_and_no_key_is_quoted(read, content, words):
    with pytest.raises(UserError, match=words) as error:
        read(content)
    assert "hush" not in str(error.value)


def test_our_clients_take_the_first_key_and_daemons_are_given_only_the_path(read, tmp_path):
    assert "key-one" not in repr(read(TEAM))
    settings, _ = FlagParser("kt").parse(["--api-key-file", str(tmp_path / "keys")])
    assert settings.api_key.get_secret_value() == "key-one"
    variables = settings.to_variables()
    assert (variables["KT_API_KEY_FILE"], variables.get("KT_API_KEY")) == (str(tmp_path / "keys"), None)


def test_a_pipe_gives_one_key_for_good():
    def parse(content):
        read_end, write_end = os.pipe()
        os.write(write_end, content)
        os.close(write_end)
        with os.fdopen(read_end):
            models, _ = FlagParser("kt").parse_models(["big", "small", "--api-key-file", f"/dev/fd/{read_end}"])
            return models[1].to_variables()

    variables = parse(b"secret\n")
    assert (variables["KT_API_KEY"], variables.get("KT_API_KEY_FILE")) == ("secret", None)
    with pytest.raises(UserError, match="can be read only once"):
        parse(b"one\ntwo\n")

import itertools
import secrets

import pytest

QUESTION = {"id": "q", "role": "user", "content": "\n  Why'); DROP TABLE records; -- \0 🌍\nSecond line"}
REPLY = {"id": "r", "role": "assistant", "content": "So.", "reasoning": "Hm.", "figures": {"tokens_per_second": 9.5}}
BLANK = {"reasoning": "", "figures": {}}


def create(http, **body):
    return "/conversations/" + http.post("/conversations", json=body).raise_for_status().json()["id"]


def named(letters):
    return [{"id": letter, "role": "user", "content": letter} for letter in letters]


def contents(http, path):
    return "".join(message["content"] for message in http.get(path).json()["messages"])


def titles(http, **query):
    return [chat["title"] for chat in http.get("/conversations", params=query).json()["data"]]


def test_a_chat_comes_back_as_it_was_sent_and_is_titled_by_its_question(http):
    path = create(http, messages=[QUESTION])
    http.post(f"{path}/messages", json={"messages": [REPLY]})
    chat = http.get(path).json()
    assert chat["messages"] == [QUESTION | BLANK, REPLY]
    assert chat["title"] == "Why'); DROP TABLE records; -- \0 🌍"
    assert http.delete(path).json()["deleted"]
    assert (http.get(path).status_code, http.get(path).json()["error"]["code"]) == (404, "not_found")


def test_regenerating_replaces_the_last_reply(http):
    path = create(http, messages=[QUESTION, REPLY])
    again = REPLY | {"id": "s", "content": "Thus."}
    assert http.post(f"{path}/messages", json={"messages": [again], "keep": 1}).status_code == 200
    assert http.post(f"{path}/messages", json={"messages": named("t"), "keep": 10**30}).status_code == 409
    assert http.get(path).json()["messages"] == [QUESTION | BLANK, again]


def test_saves_may_arrive_twice_and_in_any_order(http):
    """A question, its reply, and a regeneration, from a page that has had no answer to any of them."""
    saves = [
        {"messages": named("q")},
        {"messages": named("qr")},
        {"messages": named("qs"), "keep": 0, "replacing": ["r"]},
    ]
    for order in itertools.permutations(saves):
        chat_id = f"chat_{secrets.token_hex(15)}"
        for save in order * 2:
            path = create(http, id=chat_id, **save)
        assert (path, contents(http, path)) == (f"/conversations/{chat_id}", "qs")


def test_a_late_save_brings_no_deleted_chat_back(http):
    save = {"id": f"chat_{secrets.token_hex(15)}", "messages": named("q")}
    path = create(http, **save)
    http.delete(path)
    refusal = http.post("/conversations", json=save)
    assert (refusal.status_code, refusal.json()["error"]["code"], http.get(path).status_code) == (404, "not_found", 404)


def test_a_save_replaces_only_the_messages_that_it_names(http):
    path = create(http, messages=named("abc"))
    refusal = http.post(f"{path}/messages", json={"messages": named("d"), "keep": 1, "replacing": ["b"]})
    assert (refusal.status_code, refusal.json()["error"]["param"], contents(http, path)) == (409, "replacing", "abc")
    http.post(f"{path}/messages", json={"messages": named("d"), "keep": 1, "replacing": ["b", "c"]})
    assert contents(http, path) == "ad"


def test_messages_without_ids_are_given_their_own(http):
    path = create(http, messages=[{"role": "user", "content": "x"}] * 2)
    http.post(f"{path}/messages", json={"messages": http.get(path).json()["messages"] + named("y")})
    assert contents(http, path) == "xxy"


@pytest.mark.parametrize(
    ("body", "param"), [({"id": f"thread_{'0' * 30}"}, "id"), ({"messages": named(["a/b"])}, "messages[0].id")]
)
def test_bad_ids_are_named(http, body, param):
    response = http.post("/conversations", json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_the_list_starts_with_the_chat_last_written_in(http):
    first, second, _ = (create(http, title=title) for title in "abc")
    http.post(f"{first}/messages", json={"messages": [QUESTION]})
    http.patch(second, json={"title": "B"})
    assert titles(http, limit=3) == ["a", "c", "B"]
    assert titles(http, limit=2, after=first.rpartition("/")[2]) == ["c", "B"]
    page = http.get("/conversations?limit=1").json()
    assert page["stored"] and page["has_more"]


@pytest.mark.parametrize(
    "figures", ['{"speed": NaN}', '{"note": "%s"}' % ("x" * 20000), "[]"], ids=["nan", "big", "[]"]
)
def test_bad_figures_are_named(http, figures):
    response = http.post("/conversations", content=f'{{"messages": [{{"role": "user", "figures": {figures}}}]}}')
    assert (response.status_code, response.json()["error"]["param"]) == (400, "messages[0].figures")


def tree(http, path):
    return {message["id"]: message["parent"] for message in http.get(f"{path}/tree").json()["messages"]}


def test_versions_are_kept_and_one_is_in_use(http):
    path = create(http, messages=named("abc"), model="big")
    edit = [named("d")[0] | {"parent": "a"}, *named("e")]
    http.post(f"{path}/messages", json={"messages": edit})
    assert (contents(http, path), tree(http, path)) == ("ade", {"a": "", "b": "a", "c": "b", "d": "a", "e": "d"})

    newer = create(http, title="Newer")
    http.post(f"{path}/messages", json={"messages": [], "current": "c", "model": "small"})
    http.post(f"{path}/messages", json={"messages": edit, "current": "e", "model": "big"})  # a late repetition
    assert (contents(http, path), http.get(path).json()["model"]) == ("abc", "small")
    assert titles(http, limit=1) == [http.get(newer).json()["title"]]  # looking at a version is not writing


def test_what_keep_sets_aside_stays_as_a_version(http):
    path = create(http, messages=named("abc"))
    http.post(f"{path}/messages", json={"messages": named("cd"), "keep": 1})
    assert (contents(http, path), tree(http, path)) == ("acd", {"a": "", "b": "a", "c": "a", "d": "c"})


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"messages": [named("b")[0] | {"parent": "b"}]}, "parent"),
        ({"messages": named("b"), "current": "x"}, "current"),
        ({"messages": named("b"), "keep": 1, "replacing": ["x"], "current": "x"}, "current"),
    ],
)
def test_a_save_that_names_a_missing_message_changes_nothing(http, body, param):
    path = create(http, messages=named("a"))
    refusal = http.post(f"{path}/messages", json=body)
    assert (refusal.status_code, refusal.json()["error"]["param"], tree(http, path)) == (409, param, {"a": ""})


def test_an_image_is_stored_beside_its_message_and_goes_with_its_chat(http):
    image, images = {"id": "a", "url": "data:image/png;base64,AAAA"}, [{"id": "a", "name": "shot.png"}]
    chat_id = f"chat_{secrets.token_hex(15)}"
    path = create(http, id=chat_id, messages=[named("a")[0] | {"images": images}])
    assert http.get(f"{path}/images/a").status_code == 404
    assert [http.post(f"{path}/images", json=image).status_code for _ in range(2)] == [200, 200]
    assert (http.get(f"{path}/images/a").json(), http.get(path).json()["messages"][0]["images"]) == (image, images)
    for url in ("/metrics", "data:image/svg+xml;base64,AAAA", "data:image/png;base64,<"):
        assert http.post(f"{path}/images", json={"id": "b", "url": url}).json()["error"]["param"] == "url"
    http.delete(path)
    assert (http.get(f"{path}/images/a").status_code, http.post(f"{path}/images", json=image).status_code) == (404, 404)


def test_search_finds_all_words_in_titles_and_in_any_version(http):
    def found(words, **query):
        page = http.get("/conversations", params={"search": words, **query}).json()
        return [(chat["title"], chat["excerpt"]) for chat in page["data"]], page["has_more"]

    text = f"{'x' * 50} is 100% (C++)\nCafe\u0301 {'y' * 80}"
    path = create(http, title="Quokka one", messages=[{"role": "user", "content": text}])
    http.post(f"{path}/messages", json={"messages": named("b"), "keep": 0})
    others = [create(http, title="Quokka two" if number == 22 else "Filler") for number in range(25)]
    first, second = ("Quokka one", ""), ("Quokka two", "")
    assert found(" QUOKKA ") == ([second, first], False)
    assert found("quokka", limit=1) == ([second], True)
    assert found("quokka", after=others[22].rpartition("/")[2]) == ([first], False)
    assert found("quokka", before=path.rpartition("/")[2]) == ([second], False)
    assert found("CAFÉ quokka (c++)") == ([("Quokka one", f"…{'x' * 15} is 100% (C++) Café {'y' * 69}…")], False)
    assert found("quokka 1%0") == found("quokka .*") == found("quokka content") == ([], False)

"""The page on a server with a text model and one that reads images, through a real encoder."""

import base64
import contextlib
import io

import pytest
from PIL import Image

from tests.gateway.dialects.agent import prompt_of
from tests.gateway.dialects.test_images import CONTEXT, FAMILY, VOCAB_SIZE, running_encoder
from tests.gateway.harness import ScriptedScheduler, running_gateway, says, wait_until
from tests.gateway.web.actions import BREAK_SAVES, address_of, await_stored, box, button, expect, expect_messages, send
from tests.tiny_vision import encoded, picture, save_tiny_vision_model

pytestmark = pytest.mark.slow

PNG = encoded(picture(48, 20, seed=1))
HAND_OVER = """(box, [kind, name, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], name));
    const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
    box.dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
}"""


@pytest.fixture(scope="module")
def server(thinking_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("choice")
    save_tiny_vision_model(FAMILY, folder / "eyes")
    (folder / "settings").write_text(f"[text]\nKT_MODEL={thinking_model}\n[eyes]\nKT_MODEL={folder / 'eyes'}\n")
    with contextlib.ExitStack() as stack:
        gateway = stack.enter_context(
            running_gateway("", settings_file=folder / "settings", web=True, vision=True, state_dir=folder)
        )
        runtime_dir = gateway.scheduler_socket.parent
        wait_until(gateway.health)
        stack.enter_context(running_encoder(folder / "eyes", runtime_dir / "text"))  # it uses the first model's folder
        text = ScriptedScheduler(runtime_dir / "text" / "scheduler.sock", CONTEXT)
        eyes = ScriptedScheduler(runtime_dir / "eyes" / "scheduler.sock", CONTEXT, VOCAB_SIZE)
        stack.callback(text.close)
        stack.callback(eyes.close)
        gateway.await_health(200)
        yield gateway, text, eyes


@pytest.fixture
def page(server, visit):
    gateway, text, eyes = server
    text.reset()
    eyes.reset()
    eyes.script = says([40, 41])
    return visit(gateway.port)


def choice(page):
    return page.get_by_role("combobox", name="Model")


def choose_eyes(page):
    choice(page).select_option("eyes")
    expect(button(page, "Attach images")).to_be_visible()


def sent_images(page, text):
    with page.expect_request(lambda request: request.url.endswith("/chat/completions")) as sent:
        send(page, text)
    parts = [part for turn in sent.value.post_data_json["messages"] for part in turn["content"] if "image_url" in part]
    return [base64.b64decode(part["image_url"]["url"].partition(",")[2]) for part in parts]


def test_each_chat_remembers_its_model_while_the_server_has_it(server, page, visit):
    gateway, *_ = server
    send(page, "First")
    await_stored(page, gateway.http, "First", "Hello")
    first = address_of(page)
    page.get_by_role("link", name="New chat").click()
    expect_messages(page)
    choose_eyes(page)
    send(page, "Second")
    expect(page.locator(".figures")).to_contain_text("eyes ·")
    page.get_by_role("link", name="First").click()
    expect(choice(page)).to_have_value("text")
    expect(button(page, "Attach images")).to_be_hidden()

    choice(page).select_option("eyes")
    wait_until(lambda: gateway.http.get(first).json()["model"] == "eyes")
    elsewhere = visit(gateway.port, page.url)
    expect(choice(elsewhere)).to_have_value("eyes")
    gateway.http.post(f"{first}/messages", json={"messages": [], "model": "retired"})
    elsewhere.reload()
    expect_messages(elsewhere, "First", "Hello")
    expect(choice(elsewhere)).to_have_value("text")
    send(elsewhere, "More")
    expect_messages(elsewhere, "First", "Hello", "More", "Hello")


def test_images_are_attached_pasted_and_dropped_and_outlive_reloads(server, page, visit):
    gateway, text, eyes = server
    photo, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6  # turned by a quarter
    Image.new("RGB", (4800, 3600), "teal").save(photo, "JPEG", exif=exif)
    choose_eyes(page)
    with page.expect_file_chooser() as chooser:
        button(page, "Attach images").click()
    chooser.value.set_files({"name": "photo.jpg", "mimeType": "image/jpeg", "buffer": photo.getvalue()})
    for event in (["paste", "pasted", PNG], ["drop", "spare", PNG], ["drop", "notes.png", b"text"]):
        box(page).evaluate(HAND_OVER, [*event[:2], list(event[2])])
    expect(page.get_by_text("notes.png is not an image")).to_be_visible()
    page.reload()
    button(page, "Remove spare").click()

    page.evaluate(BREAK_SAVES, [False, False])  # so the images reach the store by way of the outbox
    shrunk, untouched = sent_images(page, "Look")
    assert (Image.open(io.BytesIO(shrunk)).size, untouched) == ((1732, 2309), PNG)
    assert len({span.digest for span in eyes.next_submit().images}) == 2
    expect(page.locator(".figures")).to_be_visible()
    page.reload()
    expect(page.locator("#thread img")).to_have_count(2)

    elsewhere = visit(gateway.port, page.url)
    expect(elsewhere.get_by_role("img", name="pasted")).to_have_js_property("naturalWidth", 48)
    box(elsewhere).evaluate(HAND_OVER, ["paste", "later", list(PNG)])
    assert sent_images(elsewhere, "") == [shrunk, PNG, PNG]
    expect(elsewhere.locator(".figures")).to_have_count(2)
    address = address_of(elsewhere)
    wait_until(lambda: len(gateway.http.get(address).json()["messages"]) == 4)
    later = gateway.http.get(address).json()["messages"][2]["images"][0]["id"]
    assert gateway.http.get(f"{address}/images/{later}").is_success

    choice(elsewhere).select_option("text")
    expect(elsewhere.get_by_text("it is not sent this conversation's images")).to_be_visible()
    send(elsewhere, "And now?")
    assert prompt_of(text.next_submit()).count("[An image was left out here.]") == 3

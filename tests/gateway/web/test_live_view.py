"""The live view, in Chromium."""

import json
import os
import re
import signal
import socket
import threading

import pytest

from ktcore.messages import NotServing, PlacementReport, Profile, Progress, Serving
from tests.gateway.harness import VOCAB_SIZE, chat_body
from tests.mock_hub import mock_hub
from tests.server.harness import unstarted_server, wait_until
from tests.tiny_models import save_tiny_model

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow

# `ktserve`, whose conversion goes on only once it can open a pipe
HELD_CONVERSION = """
import os, ktserve.cli, engine.weights.progress as progress
enter = progress.LoadProgress.__enter__
progress.LoadProgress.__enter__ = lambda self: (enter(self), open(os.environ["GATE"]).close())[0]
ktserve.cli.main()
"""


def test_a_model_of_deepseeks_size(visit, gateway, scheduler):
    weights = {"cpu": {"routed experts": 370 << 30}, "cuda:0": {"attention": 7 << 30}}
    scheduler.send(Serving(1000, VOCAB_SIZE, layout=PlacementReport("cuda", 62, 2, "none", 1000, weights, [])))
    scheduler.send(Progress([], 3, 4, 0.25))
    load = [(layer, [0, 4 if layer == 4 else 1, 0, 0 if layer == 4 else 3, *[1] * 252]) for layer in range(3, 64)]
    scheduler.send(Profile(0.01, 0.03, expert_load=load, num_steps=1, step_seconds=0.05))
    scheduler.send(Profile(expert_cache_hits=3, expert_cache_lookups=4))
    page = visit(gateway.port, "/web/#live")
    expect(page.get_by_role("meter", name="Routed experts")).to_have_attribute("aria-valuetext", "30 ms · 60%")
    expect(page.locator("#step dl > div")).to_have_text(["a whole step50 ms"])
    expect(page.get_by_role("meter", name="Expert cache hit rate")).to_have_attribute("aria-valuenow", "75")
    expect(page.get_by_text("requests hold 250 of 1,000 tokens")).to_be_visible()
    expect(page.get_by_role("row", name="routed experts").get_by_role("cell")).to_have_text(["370 GB", "–"])
    heat_map = page.get_by_role("img", name="256 experts in each of 61 layers")
    opacities = "canvas => [...canvas.getContext('2d').getImageData(0, 1, 5, 1).data].filter((_, i) => i % 4 == 3)"
    assert heat_map.evaluate(opacities) == [0, 255, 0, 0, 64]
    for key in ("ArrowDown", "ArrowDown", "ArrowRight"):
        heat_map.press(key)
    expect(page.get_by_text("Layer 4, expert 1: 4× an even share")).to_be_visible()


def test_the_speed_chart_has_a_scale(visit, gateway, scheduler):
    page = visit(gateway.port, "/web/#live")
    expect(page.locator(".chart span")).to_have_text(["2", "0", "2 min ago", "now"])
    drawn = page.evaluate("""async () => {
        const { Throughput } = await import("./js/live/throughput.js");
        const [svg, label] = ["throughput", "throughput-top"].map((id) => document.getElementById(id));
        const chart = new Throughput(svg, label);
        for (const [clock, total] of [[0, 0], [1, 25], [2, 35]]) chart.add(clock, total);
        return [label.textContent, svg.querySelector("polyline").getAttribute("points")];
    }""")
    assert drawn == ["50", "119,20 120,32"]  # 25 tokens a second is halfway up


def test_a_frozen_server_is_offline_and_its_figures_are_marked_old(visit, gateway, scheduler):
    page = visit(gateway.port, "/web/#live")
    expect(page.get_by_text("tokens made")).to_be_visible()
    with gateway.frozen():
        expect(page.locator("#state")).to_have_text("Offline")
        expect(page.get_by_text("The server does not answer.")).to_be_visible()
        expect(page.get_by_text("These figures are not live.")).to_be_visible()
        expect(page.locator(".cards")).to_have_css("filter", "grayscale(1)")
    expect(page.locator("#state")).to_have_text("Serving")
    expect(page.get_by_text("These figures are not live.")).to_be_hidden()


def test_a_request_during_a_restart_is_shown_waiting(visit, gateway, scheduler):
    page = visit(gateway.port, "/web/#live")
    waiting = page.locator("#queue dl > div", has_text="waiting").locator("dd")
    scheduler.send(Progress([], 0, 0, 0.0))
    scheduler.send(NotServing("the engine stopped"))
    expect(page.get_by_text("the engine stopped")).to_be_visible()
    page.evaluate("body => void fetch('../v1/chat/completions', { method: 'POST', body })", json.dumps(chat_body()))
    expect(waiting).to_have_text("1")
    scheduler.send(Serving(1000, VOCAB_SIZE))
    expect(waiting).to_have_text("0")


def test_separate_daemons_from_loading_to_a_reply(visit, tmp_path):
    save_tiny_model("granitemoe", tmp_path / "tiny")
    flags = [tmp_path / "tiny", "--web", "--cpu-infer=1", "--expert-workers=1", "--cache-lens=256"]
    flags += ["--host-cache=1MB", "--disk-cache", tmp_path / "pages"]
    with unstarted_server() as server:
        server.start("kt-scheduler", *flags)
        wait_until(lambda: any(server.runtime_root.glob("*/loading.sock")))
        server.start("kt-engine", *flags)
        wait_until(lambda: "waiting for the expert worker" in server.log)
        server.start("kt-gateway", *flags)  # after the engine's last word
        wait_until(server.health)
        page = visit(server.port, "/web/#live")
        expect(page.get_by_label("Load progress")).to_contain_text("waiting for the expert worker")
        engine = server.processes[1]
        engine.send_signal(signal.SIGSTOP)
        server.start("kt-experts", *flags)
        expect(page.get_by_role("progressbar", name="kt-experts 0")).to_have_attribute("aria-valuenow", "100")
        engine.send_signal(signal.SIGCONT)
        expect(page.get_by_role("status")).to_have_text("Serving")
        expect(page.get_by_text("Expert workers: 1")).to_be_visible()

        def has_measured_the_disk():
            server.client.completions.create(model="m", prompt=list(range(1, 70)), max_tokens=2)
            return all(tier["used_bytes"] for tier in server.http.get("/status").json()["tiers"])

        wait_until(has_measured_the_disk, pause=0.3)
        for tier in ("Host cache", "Disk cache"):
            expect(page.get_by_role("meter", name=tier)).to_have_attribute(
                "aria-valuetext", re.compile(r"^[1-9].* of ")
            )
        expect(page.get_by_role("img", name="Recent use of")).to_be_visible()
        server.kill_all()
        expect(page.get_by_role("status")).to_have_text("Offline")


def test_the_printed_link_shows_the_download_and_the_conversion(visit, tmp_path, monkeypatch):
    save_tiny_model("granitemoe", tmp_path / "tiny")
    os.mkfifo(gate := tmp_path / "gate")
    flags = ["--web", "--quantize=q8_0", "--cpu-infer=1", "--cache-lens=256", "--api-key=k"]
    folders = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "KT_STATE_DIR": str(tmp_path / "state")}
    with mock_hub(tmp_path / "hub", monkeypatch) as hub, unstarted_server() as server:
        hub.repos["org/m"] = {path.name: path.read_bytes() for path in (tmp_path / "tiny").iterdir()}
        hub.held["model.safetensors"] = may_download = threading.Event()
        monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "600")  # it is held for as long as the browser takes
        server.start("python", "-c", HELD_CONVERSION, "run", "org/m", *flags, GATE=str(gate), **folders)
        wait_until(lambda: f"Watch it load at {server.url}/web/#live" in server.log)
        socket.create_connection(("127.0.0.1", server.port)).close()
        assert (server.health(), server.http.get("/status").status_code) == (503, 401)

        page = visit(server.port, "/web/#live")
        page.get_by_label("API key").fill("k")
        page.keyboard.press("Enter")
        bar = page.get_by_role("progressbar", name="ktserve")
        expect(bar).to_have_attribute("aria-valuetext", re.compile(r"downloading org/m: \d+% of"))
        may_download.set()
        expect(bar).to_have_attribute("aria-valuetext", re.compile(r"converting: 0% of"))
        gate.open("w").close()
        expect(page.locator("#state")).to_have_text("Serving")
        expect(page.get_by_text("tokens made")).to_be_visible()
        expect(page.locator("#store-note")).to_have_text("None yet.")  # the list was asked for again

        server.daemon("kt-gateway").kill()  # its successor opens the port for itself
        wait_until(lambda: "restarting it" in server.log and server.health() == 200)

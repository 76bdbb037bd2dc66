"""The live view, in Chromium."""

import re
import signal

import pytest

from ktcore.messages import PlacementReport, Profile, Progress, Serving
from tests.gateway.harness import VOCAB_SIZE
from tests.server.harness import unstarted_server, wait_until
from tests.tiny_models import save_tiny_model

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow


def test_a_model_of_deepseeks_size(visit, gateway, scheduler):
    weights = {"cpu": {"routed experts": 370 << 30}, "cuda:0": {"attention": 7 << 30}}
    scheduler.send(Serving(1000, VOCAB_SIZE, layout=PlacementReport("cuda", 62, 2, "none", 1000, weights, [])))
    scheduler.send(Progress([], 3, 4, 0.25))
    load = [(layer, [0, 4 if layer == 4 else 1, 0, 0 if layer == 4 else 3, *[1] * 252]) for layer in range(3, 64)]
    scheduler.send(Profile(0.01, 0.03, expert_load=load, num_steps=1, step_seconds=0.05))
    page = visit(gateway.port, "/web/#live")
    expect(page.get_by_role("meter", name="Routed experts")).to_have_attribute("aria-valuetext", "30 ms · 60%")
    expect(page.get_by_text("requests hold 250 of 1,000 tokens")).to_be_visible()
    expect(page.get_by_role("row", name="routed experts").get_by_role("cell")).to_have_text(["370 GB", "–"])
    heat_map = page.get_by_role("img", name="256 experts in each of 61 layers")
    opacities = "canvas => [...canvas.getContext('2d').getImageData(0, 1, 5, 1).data].filter((_, i) => i % 4 == 3)"
    assert heat_map.evaluate(opacities) == [0, 255, 0, 0, 64]
    for key in ("ArrowDown", "ArrowDown", "ArrowRight"):
        heat_map.press(key)
    expect(page.get_by_text("Layer 4, expert 1: 4× an even share")).to_be_visible()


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

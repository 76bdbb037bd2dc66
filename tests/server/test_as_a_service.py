"""Real daemons, with the test in systemd's place."""

import contextlib
import signal
import socket
import subprocess
import sys

import pytest

from tests.ports import free_port
from tests.server.harness import PATIENCE_S, unstarted_server, wait_until
from tests.server.scoring import complete


class NotifySocket(socket.socket):
    def __init__(self, path):
        super().__init__(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.bind(str(path))
        self.settimeout(PATIENCE_S)
        self.variables = {"NOTIFY_SOCKET": str(path), "WATCHDOG_USEC": "300000000"}

    def read_until(self, wanted):
        lines = []
        while wanted not in lines:
            lines += self.recv(4096).decode().splitlines()
        return lines


@pytest.fixture
def server():
    with unstarted_server() as server:
        yield server


def test_the_supervisor_is_a_notify_service(server, tiny_moe):
    with NotifySocket(server.runtime_root / "systemd") as systemd:
        flags = ["--cpu-infer", 1, "--drain-timeout", 100]
        supervisor = server.start("ktserve", "run", tiny_moe.folder, *flags, **systemd.variables)
        before_ready = systemd.read_until("READY=1")
        assert any(line.startswith("STATUS=kt-engine: ") for line in before_ready)
        assert "WATCHDOG=1" not in before_ready
        assert server.health() == 200
        systemd.read_until("WATCHDOG=1")
        supervisor.terminate()
        assert int(systemd.read_until("STOPPING=1")[-1].removeprefix("EXTEND_TIMEOUT_USEC=")) > 100e6
        assert supervisor.wait(PATIENCE_S) == 0


@pytest.mark.slow
def test_daemons_share_one_file_talk_over_tcp_and_report_to_systemd(server, tiny_moe, tmp_path):
    subprocess.run([sys.executable, "-c", "from ktserve.cli import main; main()", "keys", tmp_path / "k"], check=True)
    (tmp_path / "api-key").write_text("open-sesame\n")
    (tmp_path / "settings").write_text(
        f"KT_MODEL={tiny_moe.folder}\nKT_CPU_INFER=1\nKT_EXPERT_WORKERS=1\nKT_STEP_TIMEOUT=77\n"
        f"KT_SCHEDULER_URL=tcp://127.0.0.1:{free_port()}\nKT_ENGINE_URL=tcp://127.0.0.1:{free_port()}\n"
        f"KT_LINK_KEY_FILE={tmp_path / 'k'}\nKT_API_KEY_FILE={tmp_path / 'api-key'}\nKT_LOG_LEVEL=debug\n"
    )
    with contextlib.ExitStack() as stack:
        for name in ("kt-gateway", "kt-experts", "kt-engine", "kt-scheduler"):
            systemd = stack.enter_context(NotifySocket(server.runtime_root / name))
            server.start(name, KT_SETTINGS_FILE=str(tmp_path / "settings"), **systemd.variables)
            before_ready = systemd.read_until("READY=1")
            assert "WATCHDOG_USEC=77000000" in before_ready and "WATCHDOG=1" not in before_ready
            systemd.read_until("WATCHDOG=1")
        server.wait_until_healthy()
        (folder,) = server.runtime_root.glob("ktserve-*")
        assert {path.name for path in folder.glob("*.sock")} == {"experts-0.sock", "loading.sock"}
        assert server.http.get("/v1/models").status_code == 401
        server.client = server.client_with_key("open-sesame")
        assert complete(server, [1, 2, 3]).usage.completion_tokens == 12

        gateway, *others, scheduler = server.processes
        scheduler.kill()
        wait_until(lambda: server.health() == 503)
        successor = server.start("kt-scheduler", KT_SETTINGS_FILE=str(tmp_path / "settings"))
        assert complete(server, [1, 2, 3]).usage.completion_tokens == 12

        for process in (gateway, successor, *reversed(others)):
            process.send_signal(signal.SIGTERM)
            assert process.wait(PATIENCE_S) == 0
        assert list(folder.iterdir()) == []
        assert "open-sesame" not in server.log

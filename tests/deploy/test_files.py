"""What deploy/ ships, checked by the programs that will read it."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import yaml

from ktcore.daemon import EXIT_NOT_NEEDED, EXIT_PERMANENT_ERROR
from ktcore.flags import FlagParser
from ktcore.settings import Settings

DEPLOY = Path(__file__).parents[2] / "deploy"
UNITS = ["ktserve.target", "kt-gateway.service", "kt-scheduler.service", "kt-engine.service", "kt-experts@0.service"]
UNITS += ["kt-encoder.service"]
MODEL_SERVICES = ["kt-scheduler@big.service", "kt-engine@big.service", "kt-model-experts@big.service"]


def test_the_settings_file_works_as_shipped_and_with_every_line_in_use(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    assert FlagParser("kt").parse(["--settings-file", str(DEPLOY / "ktserve.conf")])[0].expert_workers == 0
    (tmp_path / "api-key").write_text("secret")
    text = re.sub(r"^#(?=\w+=)", "", (DEPLOY / "ktserve.conf").read_text(), flags=re.MULTILINE)
    (tmp_path / "all").write_text(text.replace("/etc/ktserve", str(tmp_path)))
    settings = FlagParser("kt").parse(["--settings-file", str(tmp_path / "all")])[0]
    assert settings.api_key.get_secret_value() == "secret"
    for name in ("host", "port", "max_queue", "step_timeout", "recovery_timeout", "drain_timeout", "log_level"):
        assert getattr(settings, name) == Settings.model_fields[name].default


def test_the_settings_file_for_several_models_works_with_every_line_in_use(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    (tmp_path / "all").write_text(re.sub(r"(?m)^#(?=\w+=)", "", (DEPLOY / "ktserve-models.conf").read_text()))
    models, _ = FlagParser("kt").parse_models(["--settings-file", str(tmp_path / "all")])
    found = [(each.model_name, each.expert_workers, each.visible_devices) for each in models]
    assert found == [("big", 1, "0"), ("small", 0, None), ("search", 0, None)]


def test_the_pod_names_real_settings_and_has_time_to_drain():
    pod = next(yaml.safe_load_all((DEPLOY / "kubernetes/ktserve.yaml").read_text()))["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    settings = Settings(**{item["name"].removeprefix("KT_").lower(): item["value"] for item in container["env"]})
    assert container["ports"][0]["containerPort"] == settings.port
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] > pause + settings.drain_timeout


def test_the_pod_outlasts_a_first_download_of_a_terabyte_at_50_megabits():
    pod = next(yaml.safe_load_all((DEPLOY / "kubernetes/ktserve.yaml").read_text()))["spec"]["template"]["spec"]
    probe = pod["containers"][0]["startupProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] > 8e12 / 50e6


def test_systemd_does_not_restart_after_a_permanent_error():
    lines = (DEPLOY / "systemd/kt-.service.d/common.conf").read_text().splitlines()
    assert f"RestartPreventExitStatus={EXIT_PERMANENT_ERROR}" in lines


def test_an_encoder_with_nothing_to_do_has_not_failed_and_is_not_restarted():
    lines = (DEPLOY / "systemd/kt-encoder.service").read_text().splitlines()
    assert {f"SuccessExitStatus={EXIT_NOT_NEEDED}", f"RestartPreventExitStatus={EXIT_NOT_NEEDED}"} <= set(lines)


@pytest.fixture
def analyze(tmp_path):
    """Runs systemd-analyze on a copy of the units that names this environment's commands."""
    shutil.copytree(DEPLOY / "systemd", tmp_path, dirs_exist_ok=True)
    for unit in tmp_path.glob("*.service"):
        unit.write_text(unit.read_text().replace("/opt/ktserve/bin", sysconfig.get_path("scripts")))

    def run(*words, units):
        command = ["systemd-analyze", *words, *(tmp_path / unit for unit in units)]
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    return run


@pytest.mark.slow
def test_systemd_accepts_the_units_without_a_warning(analyze, tmp_path):
    verdict = analyze("verify", units=UNITS)
    assert (verdict.returncode, verdict.stdout) == (0, "")
    with (tmp_path / "kt-.service.d/common.conf").open("a") as shared:
        shared.write("Mistyped=yes\n")
    assert "Mistyped" in analyze("verify", units=UNITS[-1:]).stdout  # so the shared file was read


@pytest.mark.slow
def test_systemd_accepts_the_units_for_several_models(analyze, tmp_path):
    # On the command line, a colon would divide a file's name from the unit's. So a target wants the worker.
    wanted = "Wants=ktserve-model@big.target kt-model-experts@big:0.service"
    (tmp_path / "all.target").write_text(f"[Unit]\nRequires=ktserve-models.target\n{wanted}\n")
    verdict = analyze("verify", units=["all.target", "ktserve-model@big.target", *MODEL_SERVICES])
    assert (verdict.returncode, verdict.stdout) == (0, "")


@pytest.mark.slow
def test_the_sandbox_allows_pinning_and_memory_policies():
    settings = (DEPLOY / "systemd/kt-.service.d/common.conf").read_text()
    (line,) = re.findall(r"^SystemCallFilter=(.*)", settings, re.MULTILINE)
    pending, allowed = line.split(), set()
    while pending:
        allowed.add(name := pending.pop())
        if name.startswith("@"):
            listing = subprocess.run(["systemd-analyze", "syscall-filter", name], capture_output=True, text=True).stdout
            pending += set(re.findall(r"^ +([@\w-]+)$", listing, re.MULTILINE)) - allowed
    assert {"sched_setaffinity", "mbind", "set_mempolicy", "futex"} <= allowed


@pytest.mark.slow
def test_the_sandbox_is_tight(analyze):
    verdict = analyze("security", "--offline=true", "--threshold=30", units=UNITS[1:] + MODEL_SERVICES)
    assert verdict.returncode == 0, verdict.stdout

import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "module",
    [
        "ktserve.cli",
        "ktserve.plan",
        "engine.daemon",
        "engine.experts.daemon",
        "ktserve.encoder_daemon",
        "engine.placement.preflight",
    ],
)
def test_no_import_cycle_depends_on_where_a_process_starts(module):
    result = subprocess.run([sys.executable, "-c", f"import {module}"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("command", ["ktserve", "kt-gateway"])
@pytest.mark.parametrize("file", ["scheduler/__init__.py", "engine.py"])
def test_another_projects_package_of_the_same_name_is_refused_without_running_it(tmp_path, command, file):
    stranger = tmp_path / file
    stranger.parent.mkdir(exist_ok=True)
    stranger.write_text("raise SystemExit('the stranger ran')\n")
    # An editable install's finder comes before PYTHONPATH, so the stranger's goes in front of both.
    script = (
        "import sys; from importlib.machinery import PathFinder; from importlib.metadata import entry_points\n"
        "class Stranger:\n"
        "    def find_spec(name, path, target=None):\n"
        f"        return None if path else PathFinder.find_spec(name, [{str(tmp_path)!r}])\n"
        "sys.meta_path.insert(0, Stranger)\n"
        f"entry_points(group='console_scripts')[{command!r}].load()()"
    )
    result = subprocess.run([sys.executable, "-P", "-c", script, "--help"], capture_output=True, text=True)
    assert result.returncode == os.EX_CONFIG
    assert f"at {stranger} belongs to another project; install ktserve in a virtual environment" in result.stderr

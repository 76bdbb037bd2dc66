"""The CPU time that a server takes while nobody asks it anything.

python -m benchmarks.idle MODEL [flags] [--seconds 30]
"""

import json
import sys
import time
import urllib.request
from pathlib import Path

from engine.placement.preflight import preflight
from ktcore.files.locate import locate_model, with_local_paths
from ktcore.flags import FlagParser
from ktserve.private_server import on_loopback, running_server

_SETTLING_SECONDS = 3


def descendants(process: Path) -> list[Path]:
    pids = [pid for listing in process.glob("task/*/children") for pid in listing.read_text().split()]
    return [member for pid in pids for member in (Path("/proc", pid), *descendants(Path("/proc", pid)))]


def cpu_seconds(process: Path) -> float:
    """From the scheduler's nanoseconds: the ticks in /proc/PID/stat are too coarse for this."""
    return sum(int(thread.read_text().split()[0]) for thread in process.glob("task/*/schedstat")) / 1e9


def generate_once(url: str) -> None:
    """So that every thread pool exists, and has had the chance to keep spinning."""
    body = json.dumps({"prompt": "Hello", "max_tokens": 8}).encode()
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/v1/completions", body).close()


def main() -> None:
    parser = FlagParser("python -m benchmarks.idle", description=__doc__)
    parser.add_option("--seconds", type=float, help="how long to watch (default: 30)")
    settings, options = parser.parse(sys.argv[1:])
    files = locate_model(settings)
    planned = preflight(with_local_paths(settings, files), files)
    planned = planned.model_copy(update={"api_key": None, "api_key_file": None})
    with running_server(on_loopback(planned)) as url:
        generate_once(url)
        time.sleep(_SETTLING_SECONDS)
        before, started = {process: cpu_seconds(process) for process in descendants(Path("/proc/self"))}, time.time()
        time.sleep(options.get("seconds", 30))
        shares = {process: (cpu_seconds(process) - used) / (time.time() - started) for process, used in before.items()}
        for process, share in shares.items():
            print(f"{(process / 'comm').read_text().strip():14}{share:7.2%}")
        print(f"{'all':14}{sum(shares.values()):7.2%} of one core")


if __name__ == "__main__":
    main()

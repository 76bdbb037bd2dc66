"""The process that renders. It reads a JSON string on each line, and answers each with a line of JSON."""

import json
import resource
import signal
import sys
import time

from gateway.web.markdown.rendering import render

# Lexers and parsers can take quadratic time. Past either limit the process ends, and the page shows the text plain.
MAX_CPU_SECONDS = 3
MAX_MEMORY_BYTES = 2**30


def main() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # the gateway has gone
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
        started = time.process_time()
        rendering = render(json.loads(line))
        print(
            json.dumps({**rendering, "cpu_seconds": time.process_time() - started}, separators=(",", ":")), flush=True
        )


if __name__ == "__main__":
    main()

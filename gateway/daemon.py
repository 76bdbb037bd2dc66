"""The kt-gateway process."""

import os

from gateway.server.listening import check_tls_files, listen
from ktcore.daemon import run_daemon
from ktcore.settings import Settings


def serve(settings: Settings) -> None:
    check_tls_files(settings)
    with listen(settings) as listener:
        # The cores belong to the engine: the tokenizer must not start a thread on each.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        # Imported only now, so that a taken port is reported at once.
        from gateway.server.run import run_server

        run_server(settings, listener)


def main() -> None:
    run_daemon("kt-gateway", serve, reads_api_keys=True)


if __name__ == "__main__":
    main()

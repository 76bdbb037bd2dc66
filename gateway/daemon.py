"""The kt-gateway process."""

import os
import sys
from collections.abc import Sequence

from gateway.server.listening import check_tls_files, listen
from ktcore.daemon import run_for_all_models
from ktcore.settings import Settings


def serve(settings: Settings) -> None:
    serve_all([settings])


def serve_all(models: Sequence[Settings]) -> None:
    check_tls_files(models[0])
    with listen(models[0]) as listener:
        # The cores belong to the engine: the tokenizer must not start a thread on each.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        # transformers loads Pillow wherever it is installed, unless it seems to be missing. Only kt-encoder needs it.
        sys.modules.setdefault("PIL", None)  # type: ignore[arg-type]
        # Imported only now, so that a taken port is reported at once.
        from gateway.server.run import serve_models

        serve_models(models, listener)


def main() -> None:
    run_for_all_models("kt-gateway", serve_all)


if __name__ == "__main__":
    main()

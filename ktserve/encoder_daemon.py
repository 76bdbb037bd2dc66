"""The kt-encoder command. It is here since room on a card depends on the engines' plans, which `encoder` cannot see."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from encoder.daemon import serve
from engine.placement.sharing import plan_encoders
from ktcore import notify
from ktcore.daemon import EXIT_NOT_NEEDED, run_for_all_models
from ktcore.settings import Settings

logger = logging.getLogger(__name__)


def _serve_all(models: Sequence[Settings]) -> None:
    plan = plan_encoders(models)
    if not plan.placed:
        logger.info("no model has a vision tower, or is an embedder or a reranker, so there is nothing to do")
        notify.ready()  # or systemd would call this start a failure
        raise SystemExit(EXIT_NOT_NEEDED)
    serve(models[0], [replace(model, settings=plan.settle(model.settings, model.name)) for model, _ in plan.placed])


def main() -> None:
    run_for_all_models("kt-encoder", _serve_all, reads_api_keys=False)


if __name__ == "__main__":
    main()

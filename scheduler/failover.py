"""Carries the open requests from one engine to the next."""

from ktcore.messages import EngineReady, RequestUpdate
from scheduler.policy import CRASHES_TO_SUSPECT, Scheduler
from scheduler.request import Request, error_update

_KILLS_THE_ENGINE = "this request crashed or hung the engine each time that it was tried, the last time alone"


class EngineFailover:
    """Owns every open request: through the scheduler while there is an engine, and by itself between two."""

    def __init__(self, stream_gap_seconds: float = 0) -> None:
        self.scheduler: Scheduler | None = None  # there is one exactly while there is an engine
        self._stream_gap_seconds = stream_gap_seconds
        self._stranded: dict[str, Request] = {}  # in order of arrival
        self._model_id: str | None = None

    @property
    def counts(self) -> tuple[int, int, float]:
        """Running requests, waiting requests and KV usage."""
        if self.scheduler is None:
            return 0, len(self._stranded), 0.0
        return self.scheduler.num_running, self.scheduler.num_waiting, self.scheduler.kv_usage

    def submit(self, request: Request) -> RequestUpdate | None:
        """Accept a request, or return the update that refuses it."""
        if self.scheduler:
            return _resume(self.scheduler, request) if request.submit.output else self.scheduler.submit(request)
        if request.id in self._stranded:
            return error_update(request.id, "the request id is already in use")
        self._stranded[request.id] = request
        return None

    def cancel(self, request_id: str) -> None:
        if self.scheduler:
            self.scheduler.cancel(request_id)
        self._stranded.pop(request_id, None)

    def lose_engine(self) -> list[RequestUpdate]:
        """Returns the end of the request that is to blame, if one is."""
        if self.scheduler is None:
            return []
        requests, self.scheduler = self.scheduler.abandon(), None
        self._stranded = {request.id: request for request in requests if request.num_crashes <= CRASHES_TO_SUSPECT}
        return [error_update(request.id, _KILLS_THE_ENGINE) for request in requests if request.id not in self._stranded]

    def gain_engine(self, engine: EngineReady) -> list[RequestUpdate]:
        """Returns the ends of the requests that this engine cannot serve."""
        self.scheduler = Scheduler(engine, self._stream_gap_seconds)
        stranded, self._stranded = self._stranded, {}
        is_same_model, self._model_id = self._model_id in (None, engine.model_id), engine.model_id
        if not is_same_model:
            return [error_update(request_id, "the engine restarted with another model") for request_id in stranded]
        return [refusal for request in stranded.values() if (refusal := _resume(self.scheduler, request))]


def _resume(scheduler: Scheduler, request: Request) -> RequestUpdate | None:
    # A new engine may have found less memory for its pool. Most replies end long before they would miss it.
    if len(request.tokens) < scheduler.limits.context_length:
        request.max_tokens = min(request.max_tokens, scheduler.limits.context_length - len(request.submit.prompt))
    return scheduler.submit(request)

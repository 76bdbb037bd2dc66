"""Run a prepared request on the scheduler, as one stream of events, and account for it."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, replace

from gateway.errors import ApiError
from gateway.events import Event, Finish, Usage
from gateway.generation.cache_salt import salt_for
from gateway.generation.image_sources import ImageReader
from gateway.generation.images import RequestImages
from gateway.generation.job import Job
from gateway.generation.model import ServedModel
from gateway.generation.sharing import allowed_priority, client_of
from gateway.link.dispatcher import Dispatcher
from gateway.link.encoder_client import EncoderClient
from gateway.link.scheduler_client import SchedulerClient
from gateway.link.submission import Inbox
from gateway.observability.metrics import Metrics
from gateway.observability.request_log import CLIENT_LEFT, log_generation, log_refusal
from gateway.request import Caller, GenerationRequest, images_of, num_answered_images
from ktcore.messages import Submit

# While a request has a backlog, nothing in its loop need wait. So it lets the others run after this long.
_LONGEST_TURN_SECONDS = 0.01
# A plain request with more is a batch job. Keeping its steps short would slow every prompt, its own too, for nobody.
_MOST_PACED_CHOICES = 4


@dataclass(frozen=True)
class Generator:
    model: ServedModel
    scheduler: SchedulerClient
    metrics: Metrics
    encoder: EncoderClient | None = None  # set if the model reads images

    @property
    def reads_images(self) -> bool:
        return self.encoder is not None

    async def describe_images(
        self, request: GenerationRequest, caller: Caller, context_length: int | None = None
    ) -> RequestImages | None:
        """None if the request has none. Without `context_length`, they need not fit the context."""
        if not (found := images_of(request.prompts)):
            return None
        assert self.encoder is not None
        client = [*client_of(request, caller), uuid.uuid4().hex]
        images = RequestImages(self.encoder, self.model.name, client, found)
        hosts, num_answered = self.scheduler.settings.media_host_list, num_answered_images(request.prompts)
        reader = ImageReader(found, hosts, num_answered, caller.hold_bytes)
        await images.describe(reader, request.prompt_field, context_length)
        return images

    @contextlib.contextmanager
    def generating(
        self, request: GenerationRequest, jobs: list[Job], caller: Caller, *, is_streamed: bool = True
    ) -> Iterator[AsyncIterator[Event]]:
        """However the block is left, nothing of the request keeps running, and the log says how it ended."""
        submits = self._submits(request, jobs, caller, is_paced=is_streamed or len(jobs) <= _MOST_PACED_CHOICES)
        with contextlib.ExitStack() as stack:
            try:
                sources = [job.row_source for job in jobs]
                inbox = stack.enter_context(self.scheduler.running(submits, caller.arrived, sources))
            except ApiError as refusal:
                log_refusal(caller, refusal)
                raise
            generation = _Generation(request, jobs, inbox, self.scheduler.dispatcher, self.metrics)
            try:
                yield generation.events()
            except Exception as error:
                generation.note_failure(error)
                raise
            finally:
                generation.abandon_the_unfinished()
                prompts = self._prompts_to_log(jobs[:: request.choices_per_prompt])
                log_generation(caller, generation.usage(), inbox.submissions, generation.ending(), prompts)
                if caller.key:
                    self.metrics.record_usage(caller.key.name, generation.usage())

    def _submits(self, request: GenerationRequest, jobs: list[Job], caller: Caller, *, is_paced: bool) -> list[Submit]:
        key_name = "" if self.scheduler.settings.share_prefix_cache else caller.key_name
        salt, priority = salt_for(key_name, request.cache_salt), allowed_priority(request, caller)
        path = [*client_of(request, caller), uuid.uuid4().hex]
        return [
            replace(job.submit, cache_salt=salt, client_path=path, priority=priority, is_paced=is_paced) for job in jobs
        ]

    def _prompts_to_log(self, jobs: list[Job]) -> list[str]:
        return [job.detokenizer.prompt_text() for job in jobs] if self.scheduler.settings.log_prompts else []


class _Generation:
    def __init__(
        self, request: GenerationRequest, jobs: list[Job], inbox: Inbox, dispatcher: Dispatcher, metrics: Metrics
    ) -> None:
        self._choices_per_prompt = request.choices_per_prompt
        self._detokenizers = [job.detokenizer for job in jobs]
        self._inbox = inbox
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._unfinished = set(range(len(jobs)))
        self._failure: ApiError | None = None

    async def events(self) -> AsyncIterator[Event]:
        turn_began = time.monotonic()
        try:
            while self._unfinished:
                must_wait = self._inbox.unread.empty()
                index, update = await self._dispatcher.read(self._inbox)
                if must_wait:
                    turn_began = time.monotonic()
                if index not in self._unfinished:
                    continue  # it was on its way when a stop string ended the choice
                for event in self._detokenizers[index].process_update(update):
                    if isinstance(event, Finish):
                        self._finish(index, event)
                    yield event
                    if time.monotonic() - turn_began > _LONGEST_TURN_SECONDS:
                        await asyncio.sleep(0)
                        turn_began = time.monotonic()
        except Exception as error:
            self.note_failure(error)  # a stream reports it to the client, so it never leaves the block
            raise
        yield self.usage()

    def note_failure(self, error: Exception) -> None:
        """Keeps a copy, as the error's traceback leads back here."""
        if isinstance(error, ApiError):
            self._failure = ApiError(error.status, error.message, param=error.param, code=error.code)
        else:
            self._failure = ApiError(500, f"an unexpected {type(error).__name__}")

    def abandon_the_unfinished(self) -> None:
        for index in self._unfinished:
            self._metrics.record_end(self._inbox.submissions[index], "error" if self._failure else "abort")

    def usage(self) -> Usage:
        # A prompt's later choices find it in the cache only because its first has just put it there.
        firsts = self._detokenizers[:: self._choices_per_prompt]
        return Usage(
            prompt_tokens=sum(each.num_prompt_tokens for each in firsts),
            completion_tokens=sum(each.num_output_tokens for each in self._detokenizers),
            cached_tokens=sum(each.num_cached_tokens for each in firsts),
            reasoning_tokens=sum(each.num_reasoning_tokens for each in self._detokenizers),
        )

    def ending(self) -> str | ApiError:
        if self._failure is not None:
            return self._failure
        if self._unfinished:
            return CLIENT_LEFT
        return "; ".join(dict.fromkeys(each.ending for each in self._detokenizers))

    def _finish(self, index: int, finish: Finish) -> None:
        self._unfinished.remove(index)
        submission = self._inbox.submissions[index]
        self._dispatcher.end(submission)
        self._metrics.record_end(submission, "length" if finish.reason == "length" else "stop")

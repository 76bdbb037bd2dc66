"""A real gateway process on a tiny model folder, and a scripted scheduler for it to talk to."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import httpx
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ktcore.link import Listener, PeerJoined
from ktcore.messages import Cancel, Progress, RequestUpdate, Serving, Submit, TokenScore
from ktcore.vocabulary.alphabet import to_byte_level
from tests.ports import free_port

# Each byte is the token with its own value, so `list(text.encode())` tokenizes.
TURN, END = 256, 257
VOCAB_SIZE = 300  # the model's, which exceeds the tokenizer's
CONTEXT = 200
TEMPLATE = (
    "{% for m in messages %}{% if m.content == 'forbidden' %}{{ raise_exception('Not that word') }}{% endif %}"
    "{% if m.role != 'developer' %}<|im_start|>{{ m.role }}:{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
THINKING_TEMPLATE = "{# <think></think> #}" + TEMPLATE
PATIENCE = 60


def write_model(folder, template=TEMPLATE):
    folder.mkdir()
    tokenizer = Tokenizer(models.BPE({to_byte_level(bytes([byte])): byte for byte in range(256)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>", "chat_template": template}))
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.5, "top_k": 7}))
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").write_bytes(b"the gateway never reads this")
    return folder


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)


def score_of(token, num_logprobs):
    """The token itself is the likeliest, and the next ids follow."""
    ranks = range(num_logprobs)
    return TokenScore(-0.5, [token + rank for rank in ranks], [-0.5 - rank for rank in ranks])


def says(output, *, finishes=True, tokens_per_update=1):
    """A script that answers with these tokens or this text, honouring the cap as a scheduler does."""
    wanted = list(output.encode()) if isinstance(output, str) else output

    def script(submit):
        tokens = (wanted + [END] * finishes)[: submit.max_tokens]
        reason = "stop" if tokens[-1:] == [END] else "length"
        num_logprobs = submit.sampling.num_logprobs
        prompt_scores = [score_of(token, num_logprobs) for token in submit.prompt[1:] if submit.score_prompt]
        batches = [tokens[i : i + tokens_per_update] for i in range(0, len(tokens), tokens_per_update)] or [[]]
        return [
            RequestUpdate(
                submit.request_id,
                batch,
                num_cached_tokens=len(submit.prompt) // 2,
                scores=[score_of(token, num_logprobs) for token in batch if num_logprobs is not None],
                prompt_scores=prompt_scores if index == 0 else [],
                finish_reason=reason if finishes and index == len(batches) - 1 else None,
            )
            for index, batch in enumerate(batches)
        ]

    return script


def stays_silent(submit):
    return []


class ScriptedScheduler:
    def __init__(self, path, context=CONTEXT, vocab_size=VOCAB_SIZE):
        self._serving = Serving(context, vocab_size)
        self._listener = Listener(path)
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._peer = None
        self.reset()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def reset(self):
        self.script = says("Hello")
        self.submits = queue.Queue()
        self.cancelled = set()

    def next_submit(self):
        return self.submits.get(timeout=PATIENCE)

    def await_cancel(self, submit):
        wait_until(lambda: submit.request_id in self.cancelled)

    def send(self, message):
        with self._lock:
            self._listener.send(self._peer, message)

    def close(self):
        if not self._closed.is_set():
            self._closed.set()
            self._thread.join()
            self._listener.close()

    def _run(self):
        while not self._closed.wait(0.005):
            with self._lock:
                for peer, message in self._listener.receive():
                    self._peer = peer
                    self._handle(message)

    def _handle(self, message):
        if isinstance(message, PeerJoined):
            self.send(self._serving)
        elif isinstance(message, Cancel):
            self.cancelled.add(message.request_id)
        elif isinstance(message, Submit):
            updates = self.script(message)
            self.submits.put(message)
            for update in updates:
                self.send(Progress([update], 0, 0, 0.0))


class PoolPerThread(httpx.BaseTransport):
    """In a shared pool, one thread can take the reply to another for a hang-up, and close that connection."""

    def __init__(self, verify):
        self._pools = defaultdict(lambda: httpx.HTTPTransport(verify=verify, trust_env=False))

    def handle_request(self, request):
        return self._pools[threading.get_ident()].handle_request(request)

    def close(self):
        for pool in self._pools.values():
            pool.close()


@dataclass
class Gateway:
    process: subprocess.Popen
    http: httpx.Client
    port: int
    scheduler_socket: Path
    log_path: Path

    def health(self):
        assert self.process.poll() is None, self.log_path.read_text()
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/health").status_code

    def await_health(self, status):
        wait_until(lambda: self.health() == status)

    @contextlib.contextmanager
    def scheduled(self, context=CONTEXT, vocab_size=VOCAB_SIZE):
        with contextlib.closing(ScriptedScheduler(self.scheduler_socket, context, vocab_size)) as scheduler:
            self.await_health(200)
            yield scheduler

    @contextlib.contextmanager
    def frozen(self):
        """The kernel still takes connections and their bytes, and the gateway finds them all at once."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def running_gateway(model, *, tls=None, prelude="", **settings):
    """`tls` is the client's SSL context, for a gateway that is given a certificate. `prelude` is code to run first."""
    script = f"{prelude}\nimport gateway.daemon\ngateway.daemon.main()"
    program = ["-c", script] if prelude else ["-m", "gateway.daemon"]
    with tempfile.TemporaryDirectory(prefix="kt-") as runtime_dir:
        settings = {"model": model, "port": free_port(), "runtime_dir": runtime_dir} | settings
        environment = {name: value for name, value in os.environ.items() if not name.startswith("KT_")}
        environment |= {f"KT_{name.upper()}": str(value) for name, value in settings.items()}
        log_path = Path(runtime_dir) / "log"
        with log_path.open("w") as log:
            process = subprocess.Popen([sys.executable, *program], env=environment, stderr=log)
        url = f"{'https' if tls else 'http'}://127.0.0.1:{settings['port']}"
        pools = PoolPerThread(verify=tls or False)
        try:
            with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False, transport=pools) as http:
                yield Gateway(process, http, settings["port"], Path(runtime_dir) / "scheduler.sock", log_path)
        finally:
            process.kill()
            process.wait()


def chat_body(content="Hi", **options):
    return {"model": "any", "messages": [{"role": "user", "content": content}], **options}


def stream_data(response):
    """Each data line of an event stream as it arrives, parsed unless it is [DONE]."""
    for line in response.iter_lines():
        if line.startswith("data: "):
            data = line.removeprefix("data: ")
            yield data if data == "[DONE]" else json.loads(data)

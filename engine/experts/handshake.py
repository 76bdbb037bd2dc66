"""How an engine and a worker agree on a channel: one message each way over a Unix socket.

The engine sends the terms with the channel's memfd attached. The worker answers with its own terms. Both
go ahead only if the two are equal. After that the socket is silent, and closes when either side dies.
A worker that holds the MTP layer also accepts the terms of the model without it, and answers with those.
An engine that streams experts also attaches the staging ring's memfd and a socket for its requests.
"""

import hashlib
import socket
from dataclasses import astuple, dataclass

import msgpack

import cpp_ext
from engine.model import Model
from engine.placement.devices import layers_for_workers
from engine.placement.rules import rules_of
from ktcore.messages import PROTOCOL_VERSION
from ktcore.settings import Settings

MAX_MESSAGE_BYTES = 4096
MISMATCH = "another release, model, rule file, --speculate or --expert-workers"

_CHANNEL_VERSION = 2  # of its layout and of the slices, which the messages between the other daemons do not depend on


def open_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


@dataclass(frozen=True)
class Terms:
    version: int
    model: str
    workers: int
    layers: tuple[int, ...]  # whose experts they hold

    def encode(self, capacity: int) -> bytes:
        """Only the engine knows the most tokens in a step, so that is stated and not compared."""
        message: bytes = msgpack.packb([astuple(self), capacity])
        return message

    def accept(self, message: bytes) -> int | None:
        """The capacity in the peer's message, if its terms are these."""
        try:
            terms, capacity = msgpack.unpackb(message, use_list=False)
        except (ValueError, TypeError):
            return None
        return capacity if terms == astuple(self) and isinstance(capacity, int) else None


def terms_for(model: Model, settings: Settings) -> Terms:
    layout = sorted((name, tensor.format, tensor.shape) for name, tensor in model.tensors.items())
    digest = hashlib.sha256(repr((_CHANNEL_VERSION, layout)).encode())
    # Two releases of one architecture have the same layout. Two quantisations of one release have the same routers too.
    for name in ("ffn_gate_inp", "ffn_down_exps"):
        digest.update(model.tensors[f"blk.{min(model.description.expert_layers)}.{name}"].read(0).tobytes())
    layers = (
        layers_for_workers(model, rules_of(settings)) if settings.backend == "cuda" else model.description.expert_layers
    )
    return Terms(PROTOCOL_VERSION, digest.hexdigest(), settings.expert_workers, tuple(layers))


def channel_shape(model: Model, capacity: int, workers: int) -> cpp_ext.ChannelShape:
    active = max(experts.routing.active for experts in model.description.expert_layers.values())
    return cpp_ext.ChannelShape(capacity, model.description.hidden_size, active, workers)

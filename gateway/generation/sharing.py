"""Whose share of the server a request runs on, and how urgently."""

import hashlib

from gateway.request import Caller, GenerationRequest

_PRIORITIES = range(-(2**63), 2**63)  # what msgpack can carry


def client_of(request: GenerationRequest, caller: Caller) -> tuple[str, ...]:
    return client_named(request.user, caller)


def client_named(user: str, caller: Caller) -> tuple[str, ...]:
    """Its key and then its user, of those that it has. A user is any text, so only a digest of it is passed on."""
    key = (f"key {caller.key.id}",) if caller.key else ()
    if not user:
        return key
    return *key, f"user {hashlib.sha256(user.encode(errors='surrogatepass')).hexdigest()[:32]}"


def allowed_priority(request: GenerationRequest, caller: Caller) -> int:
    """A priority beyond the key's allowance is clamped, so a client that always sends one works with every key."""
    most_urgent = caller.key.most_urgent_priority if caller.key else request.priority
    return min(max(request.priority, most_urgent, _PRIORITIES[0]), _PRIORITIES[-1])

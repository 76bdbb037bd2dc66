"""What the server has been doing lately. Prometheus works that out from counters; the live view has no history."""

from collections import deque
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from gateway.observability.stats import ChoiceStats
from ktcore.messages import Profile, Progress, TierFill

# What each profile leaves of the earlier ones' expert load: half is gone after about a minute of work.
_LOAD_KEPT = 0.99
_PROFILES_KEPT = 5


@dataclass(frozen=True)
class Speeds:
    """A rate is None where there was too little to time."""

    first_token_seconds: float
    prefill_tokens_per_second: float | None
    decode_tokens_per_second: float | None


def step_parts(profile: Profile) -> dict[str, float]:
    parts = {
        "attention": profile.attention_seconds,
        "experts": profile.expert_seconds,
        "hand_off": profile.hand_off_seconds,
    }
    parts["other"] = profile.step_seconds - sum(parts.values())
    return {part: max(0.0, seconds) for part, seconds in parts.items()}  # a difference of two clocks can dip below zero


class Activity:
    def __init__(self) -> None:
        self.num_running = self.num_waiting = 0
        self.kv_usage = 0.0
        self.tiers: list[TierFill] = []
        self.last_reply: Speeds | None = None
        self.expert_load: dict[int, NDArray[np.float64]] = {}  # by layer
        self._profiles: deque[Profile] = deque(maxlen=_PROFILES_KEPT)

    def record_load(self, progress: Progress) -> None:
        self.num_running, self.num_waiting = progress.num_running, progress.num_waiting
        self.kv_usage = progress.kv_usage

    def record_reply(self, choice: ChoiceStats) -> None:
        self.last_reply = Speeds(
            choice.first_token_at - choice.arrived_at,
            _rate(len(choice.submit.prompt) - choice.num_cached_tokens, choice.first_token_at - choice.admitted_at),
            _rate(len(choice.output) - 1, choice.last_token_at - choice.first_token_at),
        )

    def record_profile(self, profile: Profile) -> None:
        self.tiers = profile.tiers
        self._profiles.append(replace(profile, expert_load=[]))
        for layer, counts in profile.expert_load:
            if any(counts):
                self.expert_load[layer] = self.expert_load.get(layer, 0.0) * _LOAD_KEPT + np.array(counts, np.float64)

    def mean_step(self) -> dict[str, float] | None:
        if not (num_steps := sum(profile.num_steps for profile in self._profiles)):
            return None
        parts = [step_parts(profile) for profile in self._profiles]
        return {name: sum(seconds[name] for seconds in parts) / num_steps for name in parts[0]}

    def expert_bytes_per_second(self) -> float | None:
        seconds = sum(profile.expert_seconds for profile in self._profiles)
        return _rate(sum(profile.expert_bytes for profile in self._profiles), seconds)

    def expert_cache_hit_rate(self) -> float | None:
        lookups = sum(profile.expert_cache_lookups for profile in self._profiles)
        return sum(profile.expert_cache_hits for profile in self._profiles) / lookups if lookups else None


def _rate(amount: float, seconds: float) -> float | None:
    return amount / seconds if amount > 0 and seconds > 0 else None

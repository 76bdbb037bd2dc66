"""What `ktserve doctor` finds out about the driver and the host. Later stages check the kernels."""

from functools import partial

from benchmarks.trial.context import Trial
from ktcore.settings import Settings
from ktserve.doctor import cards, host
from ktserve.doctor.findings import Findings, guarded

_REHEARSED_BYTES = 1 << 16


def run(trial: Trial) -> None:
    def card() -> Findings:
        yield from cards.examine_driver(trial.card, _REHEARSED_BYTES if trial.is_rehearsal else cards.COPIED_BYTES)

    probes = {"CPU": host.processor, "CPU kernels": host.native_kernels, "card": card}
    probes |= {"RAM": host.memory, "NUMA": host.numa, "huge pages": host.huge_pages}
    if not trial.is_rehearsal:
        probes["RAM's rate"] = partial(host.bandwidth, Settings())
    for title, probe in probes.items():
        with trial.part(title):
            for finding in guarded("error", probe):
                trial.record(finding.subject, finding.text)
                if finding.status == "FAIL":
                    trial.fail(finding.text)

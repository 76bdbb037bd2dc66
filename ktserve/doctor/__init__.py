"""`ktserve doctor`: checks this machine, and prints a report that can go in a bug ticket as it is."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from ktcore.flags import FlagParser
from ktserve.doctor import host
from ktserve.doctor.findings import Findings, guarded

_DESCRIPTION = """Check this machine's CPU, memory and cards, and print a report for a bug ticket.
No model is needed. Given one, the cards' kernels are checked at its shapes and formats.
The flags are those of `ktserve run`. The exit status is 1 if a check fails."""


def doctor_parser() -> FlagParser:
    return FlagParser("ktserve doctor", description=_DESCRIPTION)


def run_doctor(arguments: list[str]) -> int:
    settings, _ = doctor_parser().parse(arguments)

    def examine_cards() -> Findings:
        from ktserve.doctor import cards  # even a torch that cannot be imported leaves the rest of the report

        return cards.examine(settings)

    sections: dict[str, dict[str, Callable[[], Findings]]] = {
        "Software": {"versions": host.software},
        "CPU": {"model": host.processor, "kernels": host.native_kernels},
        "Memory": {
            "RAM": host.memory,
            "NUMA nodes": host.numa,
            "huge pages": host.huge_pages,
            "shared memory": host.shared_memory,
            "bandwidth": partial(host.bandwidth, settings),
        },
        "Cards": {"cards": examine_cards},
    }
    statuses: Counter[str] = Counter()
    for title, probes in sections.items():
        print(title)
        for subject, probe in probes.items():
            for finding in guarded(subject, probe):
                print(finding, flush=True)  # if a kernel crashes the process, the last line says where
                statuses[finding.status] += 1
        print()
    print(f"{statuses['FAIL']} failed, {statuses['slow']} slow")
    return 1 if statuses["FAIL"] else 0

"""Joins the parts: finds or starts a server, runs the workloads and prints the report."""

from dataclasses import replace

from engine.model import fetch_model
from engine.placement.preflight import preflight
from ktcore.files.locate import with_local_paths
from ktcore.settings import Settings
from ktserve.bench.bandwidth import bytes_per_token, machine_bandwidth
from ktserve.bench.client import Client
from ktserve.bench.options import BenchOptions
from ktserve.bench.report import Bandwidth, Report, print_json, print_table
from ktserve.bench.target import discover
from ktserve.bench.workloads import Workloads
from ktserve.private_server import on_loopback, running_server


def run_bench(settings: Settings, options: BenchOptions) -> None:
    report = _measure_url(options.url, settings, options) if options.url else _measure_model(settings, options)
    (print_json if options.json else print_table)(report)


def _measure_model(settings: Settings, options: BenchOptions) -> Report:
    if "speculate" not in settings.model_fields_set:  # replies to random words repeat themselves, which flatters drafts
        settings = settings.model_copy(update={"speculate": "off"})
    files = fetch_model(settings)
    planned = preflight(with_local_paths(settings, files), files)
    nbytes, bandwidth = bytes_per_token(planned, files), machine_bandwidth(planned)  # while the memory is still free
    with running_server(on_loopback(planned)) as url:
        report = _measure_url(url, planned, options)
    if settings.speculate != "off":
        note = "Drafts give several tokens for one read of the weights, so no share of the bandwidth is given."
        return replace(report, notes=[*report.notes, note])
    rate = report.workloads["decode"]["tokens_per_second"]
    return replace(report, bandwidth=Bandwidth(nbytes, bandwidth, rate * nbytes / bandwidth)) if rate else report


def _measure_url(url: str, settings: Settings, options: BenchOptions) -> Report:
    client = Client(url, settings.api_key.get_secret_value() if settings.api_key else None)
    target = discover(client, settings.model_name, options.time_limit)
    workloads = Workloads(target, options)
    figures = workloads.run()
    notes = workloads.notes
    if target.probe_tokens is None:
        notes.append("The server reports no usage, so a prompt's words and a reply's pieces are counted as tokens.")
    return Report(target.dialect.model, figures, notes)

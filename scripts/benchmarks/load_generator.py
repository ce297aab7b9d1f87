"""Measures load generators against a server whose timing is known.

usage: .venv/bin/python scripts/benchmarks/load_generator.py --tokenizer DIR [PEERS]

The servers have the first core and the client the others. TTFT error is the mean that a client
reports minus the mean in the server's own log. CPU costs are differences between two runs, so that
start-up is left out. The clients take turns in each round, since a machine's speed drifts.
"""

import argparse
import contextlib
import json
import os
import resource
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
from servers import CLIENT_CORES, Load, built_refserver, refserver, router, start

RUN_SECONDS = 900
COLUMNS = (
    "TTFT error at 512, ms", "At 4096", "Through the router", "CPU µs a chunk", "Prompts, CPU s",
    "MiB",
)  # fmt: skip


STREAMS_512 = Load(512, 1024, osl=128)
STREAMS_4096 = Load(4096, 8192, osl=64, itl_ms=80)
ROUTED = Load(8, 160, osl=32, ttft_ms=10, itl_ms=2)
LONG_PROMPTS = Load(8, 8, osl=1, isl=8192, ttft_ms=0)


@dataclass(frozen=True)
class Client:
    command: Callable[[Load, str, str], list[str]]  # from the load, the URL and the tokenizer
    mean_ttft_ms: Callable[[Path], float]  # from the folder that it ran in
    long_prompts: int  # how many it is timed on; 5120 would take the slow ones many minutes


@dataclass(frozen=True)
class Result:
    error_ms: float
    cpu_seconds: float
    peak_mib: float


def words(template: str, *values: object) -> list[str]:
    return shlex.split(template.format(*(shlex.quote(str(value)) for value in values)))


def read_json(folder: Path, pattern: str) -> dict[str, object]:
    return dict(json.loads(next(folder.glob(pattern)).read_text()))


def raw_ttft(pattern: str) -> Callable[[Path], float]:
    return lambda folder: float(str(read_json(folder, pattern)["mean_ttft_ms"]))


def orch(*options: str) -> Client:
    template = (
        "{} -m orchestrator sweep --url {} --model m --tokenizer {} --conc {} --num-prompts {} "
        "--isl {} --osl {} --range-ratio 1 --warmups 0 --no-canary --out run"
    )

    def command(load: Load, url: str, tokenizer: str) -> list[str]:
        sizes = (load.streams, load.requests, load.isl, load.osl)
        return [*words(template, sys.executable, url, tokenizer, *sizes), *options]

    return Client(command, raw_ttft("run/points/*.json"), 5120 + LONG_PROMPTS.requests)


def like_vllm(program: str, fixed_lengths: int) -> Client:
    """Describe a client with vLLM's options. `fixed_lengths` is its ratio for no variation."""
    template = (
        "--backend openai --base-url {} --model {} --tokenizer {} --dataset-name random "
        "--max-concurrency {} --num-prompts {} --random-input-len {} --random-output-len {} "
        "--random-range-ratio {} --ignore-eos --disable-tqdm --save-result --result-filename r.json"
    )

    def command(load: Load, url: str, tokenizer: str) -> list[str]:
        sizes = (load.streams, load.requests, load.isl, load.osl, fixed_lengths)
        return shlex.split(program) + words(template, url, tokenizer, tokenizer, *sizes)

    return Client(command, raw_ttft("r.json"), 256 + LONG_PROMPTS.requests)


def aiperf(program: str) -> Client:
    template = (
        "profile --url {} --model m --tokenizer {} --endpoint-type completions --streaming "
        "--concurrency {} --request-count {} --num-dataset-entries {} --isl {} --osl {} "
        "--use-server-token-count --ui-type none --no-gpu-telemetry --no-server-metrics "
        "--artifact-dir out"
    )

    def command(load: Load, url: str, tokenizer: str) -> list[str]:
        sizes = (load.streams, load.requests, load.requests, load.isl, load.osl)
        return shlex.split(program) + words(template, url, tokenizer, *sizes)

    def mean_ttft_ms(folder: Path) -> float:
        report = json.loads((folder / "out" / "profile_export_aiperf.json").read_text())
        return float(report["time_to_first_token"]["avg"])

    return Client(command, mean_ttft_ms, 256 + LONG_PROMPTS.requests)


def watch(process: subprocess.Popen[str]) -> tuple[float, float]:
    """Wait for a process, and return the CPU seconds and peak MiB of it and its children."""
    root, before = psutil.Process(process.pid), resource.getrusage(resource.RUSAGE_CHILDREN)
    sampled_cpu: dict[int, float] = {}
    peak = 0
    for _ in range(RUN_SECONDS * 4):
        with contextlib.suppress(psutil.Error):
            tree = [root, *root.children(recursive=True)]
            sampled_cpu |= {each.pid: sum(each.cpu_times()[:2]) for each in tree}
            peak = max(peak, sum(each.memory_info().rss for each in tree))
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.25)
            break
    else:
        for each in [*root.children(recursive=True), root]:
            each.kill()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    # The kernel's total is exact, but misses children that nobody waited for.
    return max(sum(after[:2]) - sum(before[:2]), sum(sampled_cpu.values())), peak / 2**20


def run(client: Client, load: Load, program: Path, tokenizer: str, routed: bool = False) -> Result:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(refserver(program, load))
        url = (
            stack.enter_context(router("sglang-router", program, server)) if routed else server.url
        )
        with (folder / "log").open("w") as log:
            command = client.command(load, url, tokenizer)
            cpu, peak = watch(start(command, CLIENT_CORES, cwd=folder, stdout=log, stderr=log))
        try:
            truth = server.true_ttft_ms(load.requests)
        except RuntimeError as error:
            error.add_note((folder / "log").read_text()[-2000:])
            raise
        return Result(client.mean_ttft_ms(folder) - truth, cpu, peak)


def figures(client: Client, program: Path, tokenizer: str) -> list[float]:
    """Run every case with one client, and return its figures in the order of COLUMNS."""

    def on(load: Load, routed: bool = False) -> Result:
        return run(client, load, program, tokenizer, routed)

    short, long = on(STREAMS_512), on(longer := replace(STREAMS_512, osl=512))
    chunks = (longer.osl - STREAMS_512.osl) * longer.requests
    wide, routed, few = on(STREAMS_4096), on(ROUTED, routed=True), on(LONG_PROMPTS)
    many = on(replace(LONG_PROMPTS, requests=client.long_prompts))
    each_prompt = (many.cpu_seconds - few.cpu_seconds) / (
        client.long_prompts - LONG_PROMPTS.requests
    )
    each_chunk = (long.cpu_seconds - short.cpu_seconds) / chunks
    errors = [short.error_ms, wide.error_ms, routed.error_ms]
    return [*errors, each_chunk * 1e6, each_prompt * 5120, wide.peak_mib]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", required=True, help="a model's folder")
    parser.add_argument("--inferencex", metavar="COMMAND", help="python benchmark_serving.py")
    parser.add_argument("--aiperf", metavar="COMMAND")
    parser.add_argument("--vllm-rs", metavar="COMMAND")
    parser.add_argument("--rounds", type=int, default=1, help="each figure is their median")
    given = parser.parse_args()
    clients = {
        "orch": orch(),
        "orch --no-keep-alive": orch("--no-keep-alive"),
        "vllm-rs": given.vllm_rs and like_vllm(f"{given.vllm_rs} bench serve", fixed_lengths=0),
        "InferenceX": given.inferencex and like_vllm(given.inferencex, fixed_lengths=1),
        "aiperf": given.aiperf and aiperf(given.aiperf),
    }
    rounds: dict[str, list[list[float]]] = {name: [] for name in clients if clients[name]}
    with built_refserver() as program:
        for name in list(rounds) * given.rounds:
            rounds[name].append(figures(clients[name], program, os.path.abspath(given.tokenizer)))
            print(name, *(f"{value:.1f}" for value in rounds[name][-1]), file=sys.stderr)
    print(f"| Client | {' | '.join(COLUMNS)} |")
    for name, found in rounds.items():
        medians = (statistics.median(column) for column in zip(*found, strict=True))
        print(f"| {name} | {' | '.join(f'{value:.1f}' for value in medians)} |")


if __name__ == "__main__":
    main()

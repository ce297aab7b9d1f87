"""Measures load generators against a server whose timing is known.

usage: .venv/bin/python scripts/benchmarks/load_generator.py --tokenizer DIR [PEERS]

The server has the first core and the client the others. TTFT error is the mean that a client
reports minus the mean in the server's own log. CPU costs are differences between two runs, so that
start-up is left out.
"""

import argparse
import contextlib
import csv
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

RUN_SECONDS = 900


@dataclass(frozen=True)
class Load:
    streams: int
    requests: int
    osl: int
    isl: int = 128
    ttft_ms: int = 200
    itl_ms: int = 20


STREAMS_512 = Load(512, 1024, osl=128)
STREAMS_4096 = Load(4096, 8192, osl=64, itl_ms=80)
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


def orch() -> Client:
    template = (
        "{} -m orchestrator sweep --url {} --model m --tokenizer {} --conc {} --num-prompts {} "
        "--isl {} --osl {} --range-ratio 1 --warmups 0 --no-canary --out run"
    )

    def command(load: Load, url: str, tokenizer: str) -> list[str]:
        sizes = (load.streams, load.requests, load.isl, load.osl)
        return words(template, sys.executable, url, tokenizer, *sizes)

    return Client(command, raw_ttft("run/points/*.json"), 5120 + LONG_PROMPTS.requests)


def like_vllm(program: str, fixed_lengths: int) -> Client:
    """InferenceX's client and vllm-rs share their options, but not the meaning of the ratio."""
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


def start(command: list[str], cores: list[int], **options: object) -> subprocess.Popen[str]:
    pinned = ["taskset", "--cpu-list", ",".join(map(str, cores)), *command]
    return subprocess.Popen(pinned, text=True, **options)  # type: ignore[call-overload,no-any-return]


def watch(process: subprocess.Popen[str]) -> tuple[float, float]:
    """The CPU seconds and the peak MiB of a process and all its children."""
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


def run(client: Client, load: Load, server: Path, tokenizer: str) -> Result:
    first, *others = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        pace = words("--ttft-ms {} --itl-ms {} --log {}/truth.csv", load.ttft_ms, load.itl_ms, name)
        with start([str(server), "--port", "0", *pace], [first], stdout=subprocess.PIPE) as serving:
            try:
                assert serving.stdout
                url = f"http://127.0.0.1:{serving.stdout.readline().split()[1]}"
                with (folder / "log").open("w") as log:
                    command = client.command(load, url, tokenizer)
                    cpu, peak = watch(start(command, others, cwd=folder, stdout=log, stderr=log))
            finally:
                serving.terminate()
        with (folder / "truth.csv").open() as file:
            rows = list(csv.DictReader(file))[-load.requests :]
        if len(rows) < load.requests:
            raise RuntimeError(
                f"{len(rows)} requests finished:\n{(folder / 'log').read_text()[-2000:]}"
            )
        truth = statistics.mean(int(row["first_ns"]) - int(row["request_ns"]) for row in rows) / 1e6
        return Result(client.mean_ttft_ms(folder) - truth, cpu, peak)


def figures(client: Client, server: Path, tokenizer: str) -> list[float]:
    def on(load: Load) -> Result:
        return run(client, load, server, tokenizer)

    short, long = on(STREAMS_512), on(longer := replace(STREAMS_512, osl=512))
    chunks = (longer.osl - STREAMS_512.osl) * longer.requests
    wide, few = on(STREAMS_4096), on(LONG_PROMPTS)
    many = on(replace(LONG_PROMPTS, requests=client.long_prompts))
    each_prompt = (many.cpu_seconds - few.cpu_seconds) / (
        client.long_prompts - LONG_PROMPTS.requests
    )
    each_chunk = (long.cpu_seconds - short.cpu_seconds) / chunks
    return [short.error_ms, wide.error_ms, each_chunk * 1e6, each_prompt * 5120, wide.peak_mib]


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
        "vllm-rs": given.vllm_rs and like_vllm(f"{given.vllm_rs} bench serve", fixed_lengths=0),
        "InferenceX": given.inferencex and like_vllm(given.inferencex, fixed_lengths=1),
        "aiperf": given.aiperf and aiperf(given.aiperf),
    }
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print("| Client | TTFT error at 512, ms | at 4096 | CPU µs per chunk | Prompts, CPU s | MiB |")
    with tempfile.TemporaryDirectory() as folder:
        server, source = Path(folder, "refserver"), Path(__file__).with_name("refserver.c")
        subprocess.run(["cc", "-O2", "-o", server, source], check=True)
        for name, client in clients.items():
            if client:
                tokenizer = os.path.abspath(given.tokenizer)
                rounds = [figures(client, server, tokenizer) for _ in range(given.rounds)]
                medians = (statistics.median(column) for column in zip(*rounds, strict=True))
                print(f"| {name} | {' | '.join(f'{value:.1f}' for value in medians)} |", flush=True)


if __name__ == "__main__":
    main()

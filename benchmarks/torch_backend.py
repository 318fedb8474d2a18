"""Times the same torch.distributed calls on pardev and on Gloo, on two processes.

Each figure is the median of rounds in which the back ends take turns, and a round
lasts as long as its slower rank. Results are checked. Prints a table in Markdown.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

RANKS = 2
SIZES = {
    "8 B": 8,
    "1 KiB": 1 << 10,
    "64 KiB": 64 << 10,
    "1 MiB": 1 << 20,
    "16 MiB": 16 << 20,
    "128 MiB": 128 << 20,
}
NETWORKS = [784, 256, 10], [784, 2048, 2048, 2048, 10]
LANGUAGE_MODEL = "distilbert/distilgpt2"
NEW_TOKENS = 32

Step = Callable[[], object]


class Benchmark:
    def __init__(self, flags: argparse.Namespace) -> None:
        self.flags = flags
        self.rank = dist.get_rank()
        self.groups = {
            name: dist.new_group(backend=name) for name in ("pardev", "gloo")
        }

    def say(self, *cells: str) -> None:
        if self.rank == 0:
            print("|", " | ".join(cells), "|", flush=True)

    def time(self, step: Step, calls: int) -> float:
        dist.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        seconds = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return float(seconds) / calls

    def measure(
        self, steps: dict[str, Step], is_slow: bool = False
    ) -> dict[str, float]:
        """Returns the seconds of each. Slow steps all run equally often."""
        calls = {}
        for name, step in steps.items():
            self.time(step, 2)
            calls[name] = 1 if is_slow else 1 + int(0.15 / self.time(step, 5))
        times: dict[str, list[float]] = {name: [] for name in steps}
        for index in range(self.flags.rounds):
            for name in list(steps)[:: (-1) ** index]:
                times[name].append(self.time(steps[name], calls[name]))
        return {name: statistics.median(values) for name, values in times.items()}

    def report(self, work: str, seconds: dict[str, float], note: str = "") -> None:
        ours, gloo = seconds["pardev"], seconds["gloo"]
        self.say(work, show(ours), show(gloo), f"{gloo / ours:.2f}x", note)

    def all_reduce(self) -> None:
        for label, size in SIZES.items():
            x = torch.empty(size // 4)
            steps: dict[str, Step] = {
                name: functools.partial(dist.all_reduce, x, group=group)
                for name, group in self.groups.items()
            }
            if self.flags.deepspeed:
                reduce = torch.ops.deepspeed.inference_all_reduce_
                steps["deepspeed"] = functools.partial(reduce, x)
            pattern = torch.arange(len(x), dtype=torch.int32) % 1021 + 1.0
            for step in steps.values():
                x.copy_(pattern * (self.rank + 1))
                step()
                assert torch.equal(x, 3 * pattern), "wrong sum"
            seconds, note = self.measure(steps), ""
            if theirs := seconds.get("deepspeed"):
                note = f"DeepSpeed: {show(theirs)}, {theirs / seconds['pardev']:.2f}x"
            self.report(f"All-reduce, {label}", seconds, note)

    def ddp(self) -> None:
        for widths in NETWORKS:
            torch.manual_seed(self.rank)
            data = torch.randn(128 // RANKS, 784), torch.randint(10, [128 // RANKS])
            steps = {
                name: dense_step(widths, group, data, exchange=True)
                for name, group in self.groups.items()
            }
            steps["none"] = dense_step(widths, dist.group.WORLD, data, exchange=False)
            seconds = self.measure(steps)
            ours, gloo = (seconds[name] / seconds["none"] for name in self.groups)
            note = (
                f"No exchange: {show(seconds['none'])}; {ours:.2f}x and {gloo:.2f}x it"
            )
            self.report(f"DDP step, {'-'.join(map(str, widths))}", seconds, note)

    def fine_tune(self, label: str, wrap: Callable[[Any, Any], Any]) -> None:
        text = Path(argparse.__file__).read_text()[2000:8000]
        tokens = torch.tensor(tokenize(text)[: RANKS * 128]).view(RANKS, 2, 64)
        batch = tokens[self.rank]
        losses: dict[str, list[float]] = {name: [] for name in self.groups}

        def make_step(name: str) -> Step:
            model = wrap(copy.deepcopy(language_model()).train(), self.groups[name])
            optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

            def step() -> None:
                torch.manual_seed(len(losses[name]))  # For dropout.
                optimizer.zero_grad()
                loss = model(batch, labels=batch, use_cache=False).loss
                loss.backward()
                optimizer.step()
                losses[name].append(loss.item())

            return step

        seconds = self.measure({name: make_step(name) for name in losses}, is_slow=True)
        assert losses["pardev"] == losses["gloo"], losses
        self.report(f"distilgpt2, {label} step", seconds, "The same losses")

    def gpt_ddp(self) -> None:
        self.fine_tune("DDP", lambda m, g: DistributedDataParallel(m, process_group=g))

    def gpt_fsdp(self) -> None:
        from torch.distributed.fsdp import fully_shard

        def shard(model: Any, group: Any) -> Any:
            mesh = mesh_of(group)
            for block in model.transformer.h:
                fully_shard(block, mesh=mesh)
            return fully_shard(model, mesh=mesh)

        self.fine_tune("FSDP2", shard)

    def gpt_decode(self) -> None:
        prompt = torch.tensor([tokenize("Several devices become one when")])

        def decode(model: Any) -> Any:
            return model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                do_sample=False,
                min_new_tokens=NEW_TOKENS,
                max_new_tokens=NEW_TOKENS,
                pad_token_id=0,
            )

        steps: dict[str, Step] = {
            name: functools.partial(decode, split_layers(language_model(), group))
            for name, group in self.groups.items()
        }
        expected = decode(language_model())
        assert all(torch.equal(step(), expected) for step in steps.values())
        seconds = self.measure(steps, is_slow=True)
        ours, gloo = (NEW_TOKENS / seconds[name] for name in self.groups)
        note = f"{ours:.1f} and {gloo:.1f} tokens/s; the same tokens"
        self.report(f"distilgpt2, {NEW_TOKENS} tokens, tensor-parallel", seconds, note)


ROWS = "all_reduce", "ddp", "gpt_ddp", "gpt_fsdp", "gpt_decode"


def show(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{1e6 * seconds:.1f} µs"
    return f"{1e3 * seconds:.{2 if seconds < 0.1 else 0}f} ms"


def dense_step(widths: list[int], group: Any, data: Any, exchange: bool) -> Step:
    torch.manual_seed(0)
    layers = [nn.Linear(*widths[:2])]
    for index in range(1, len(widths) - 1):
        layers += [nn.ReLU(), nn.Linear(*widths[index : index + 2])]
    model = DistributedDataParallel(nn.Sequential(*layers), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

    def step(context: Any = contextlib.nullcontext) -> None:
        optimizer.zero_grad()
        with context():
            nn.functional.cross_entropy(model(data[0]), data[1]).backward()
        optimizer.step()

    for _ in range(2):
        step()
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    dist.broadcast(first := weights.clone(), 0)
    assert torch.equal(weights, first), "the ranks' weights differ"
    return step if exchange else functools.partial(step, model.no_sync)


@functools.cache
def language_model() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL)


def tokenize(text: str) -> list[int]:
    import transformers

    language_model()
    return list(transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL).encode(text))


def mesh_of(group: Any) -> Any:
    """Named, or DTensor's cache would take one group's mesh for the other's."""
    names = (dist.get_backend(group),)
    return dist.DeviceMesh.from_group(group, "cpu", mesh_dim_names=names)


def split_layers(model: Any, group: Any) -> Any:
    """A copy of GPT-2 whose heads and hidden units are split over `group`."""
    from torch.distributed.tensor import parallel

    def linear(layer: Any, parts: int = 1) -> nn.Linear:
        # Each rank needs its share of the queries, of the keys and of the values.
        order = torch.arange(layer.nf).view(parts, RANKS, -1).transpose(0, 1).flatten()
        result = nn.Linear(*layer.weight.shape)
        result.weight.data = layer.weight.data.T[order].contiguous()
        result.bias.data = layer.bias.data[order]
        return result

    model, mesh = copy.deepcopy(model), mesh_of(group)
    for block in model.transformer.h:
        attention, mlp = block.attn, block.mlp
        attention.c_attn = linear(attention.c_attn, parts=3)
        attention.c_proj = linear(attention.c_proj)
        attention.split_size //= RANKS
        mlp.c_fc, mlp.c_proj = linear(mlp.c_fc), linear(mlp.c_proj)
        plan = {
            "attn.c_attn": parallel.ColwiseParallel(),
            "attn.c_proj": parallel.RowwiseParallel(),
            "mlp.c_fc": parallel.ColwiseParallel(),
            "mlp.c_proj": parallel.RowwiseParallel(),
        }
        parallel.parallelize_module(block, mesh, plan)
    return model


def build_deepspeed(sdist: Path) -> Any:
    from torch.utils.cpp_extension import load

    (folder := sdist / "shm_build").mkdir(exist_ok=True)
    return load(
        "deepspeed_shm",
        [f"{sdist}/csrc/cpu/comm/{name}.cpp" for name in ("shm_interface", "shm")],
        extra_cflags=["-O2", "-fopenmp", "-w"],
        extra_ldflags=["-fopenmp"],
        build_directory=str(folder),
    )


def run(rank: int, flags: argparse.Namespace, folder: str, deepspeed: Any) -> None:
    if flags.pin:
        os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[-rank]})
    dist.init_process_group("pardev", f"file://{folder}/s", rank=rank, world_size=RANKS)
    if deepspeed is not None:
        deepspeed.initialize(RANKS, rank)
    benchmark = Benchmark(flags)
    benchmark.say("Work", "pardev", "Gloo", "Speed-up", "Notes")
    benchmark.say(*["---"] * 5)
    for row in flags.rows:
        getattr(benchmark, row)()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows", nargs="+", choices=ROWS, default=ROWS, help="gpt_* need Transformers"
    )
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--pin", action="store_true", help="give each rank one core")
    parser.add_argument(
        "--deepspeed", type=Path, help="its unpacked source, to build its all-reduce in"
    )
    flags = parser.parse_args()

    deepspeed = flags.deepspeed and build_deepspeed(flags.deepspeed.resolve())
    job = f"pardev{os.getpid()}"  # DeepSpeed names its files after these.
    os.environ.update(LOCAL_SIZE=str(RANKS), MASTER_ADDR="127.0.0.1", MASTER_PORT=job)
    try:
        with tempfile.TemporaryDirectory() as folder:
            arguments = flags, folder, deepspeed
            torch.multiprocessing.start_processes(
                run, arguments, RANKS, start_method="fork"
            )
    finally:
        for file in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_*_{job}_*"):
            file.unlink()


if __name__ == "__main__":
    main()

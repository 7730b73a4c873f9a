"""Gloo's collectives through PyTorch, on forked ranks.

It takes the arguments and the steps of sweep.c, and prints the same lines. Tensors
are made before the clock starts, and calls go straight to the process group,
which spares the checks of torch.distributed's functions.
"""

import argparse
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

ROOT = 0
GROUP_GAP = 256
CACHE_LINE = 64
PERIOD = 8191
OUT_OF_PLACE_BYTE = 0x3F
PARTED = {"allgather", "reducescatter", "alltoall", "gather", "scatter"}


@dataclass
class Step:
    collective: str
    dtype: torch.dtype
    size: int  # bytes
    offset: int  # elements
    calls: int
    iterations: int
    flags: str

    @staticmethod
    def parse(text: str) -> "Step":
        collective, dtype, size, offset, calls, iterations, flags = text.split(":")
        return Step(collective, getattr(torch, dtype), int(size), int(offset), int(calls), int(iterations), flags)

    def start(self, call: int) -> int:
        return self.offset * self.dtype.itemsize + call * (self.size + GROUP_GAP)


def periods(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Cuts a tensor into rows of PERIOD elements, and the rest."""
    whole = len(tensor) // PERIOD * PERIOD
    return tensor[:whole].view(-1, PERIOD), tensor[whole:]


def fill(tensor: Tensor, period: Tensor) -> None:
    rows, rest = periods(tensor)
    rows.copy_(period.expand_as(rows))
    rest.copy_(period[: len(rest)])


def holds(tensor: Tensor, period: Tensor) -> bool:
    rows, rest = periods(tensor)
    return torch.equal(rows, period.expand_as(rows)) and torch.equal(rest, period[: len(rest)])


class Call:
    """One call on one rank. Gloo works in place, so out of place some calls copy first."""

    def __init__(self, group: dist.ProcessGroup, step: Step, dst: Tensor, src: Tensor, in_place: bool) -> None:
        self.group, self.collective, self.in_place = group, step.collective, in_place
        self.rank, self.ranks = group.rank(), group.size()
        parts = self.ranks if step.collective in PARTED else 1
        self.dst_parts, self.src_parts = list(dst.chunk(parts)), list(src.chunk(parts))
        self.dst = self.dst_parts[self.rank] if step.collective in ("reducescatter", "scatter") else dst
        self.src = self.src_parts[self.rank] if step.collective in ("allgather", "gather") else src
        self.lines = self.src.view(torch.uint8)[::CACHE_LINE].numpy()
        copies = step.collective in ("allreduce", "reduce") or (step.collective == "broadcast" and self.rank == ROOT)
        self.copies = copies and not in_place
        self.start = self.starter()

    def starter(self) -> Callable[[], list[dist.Work]]:
        g, dst, src, root = self.group, self.dst, self.src, self.rank == ROOT
        after, before = (self.rank + 1) % self.ranks, (self.rank - 1) % self.ranks
        starters: dict[str, Callable[[], list[dist.Work]]] = {  # the default options are sum and root 0
            "allreduce": lambda: [g.allreduce([dst])],
            "allgather": lambda: [g._allgather_base(dst, src)],
            "reducescatter": lambda: [g._reduce_scatter_base(dst, src)],
            "broadcast": lambda: [g.broadcast([dst])],
            "reduce": lambda: [g.reduce([dst])],
            "alltoall": lambda: [g.alltoall_base(dst, src, [], [])],
            "sendrecv": lambda: [g.recv([dst], before, 0), g.send([src], after, 0)],
            "gather": lambda: [g.gather([self.dst_parts] if root else [], [src])],
            "scatter": lambda: [g.scatter([dst], [self.src_parts] if root else [])],
        }
        return starters[self.collective]

    def input(self, seed: int, rank: int, origin: int = 0) -> Tensor:
        """Returns a period of positive integers whose sum over all ranks is exact."""
        generator = torch.Generator().manual_seed(seed * 257 + rank)
        return torch.randint(1, 256 // self.ranks + 1, (PERIOD,), generator=generator).roll(-origin).to(self.dst.dtype)

    def outputs(self, seed: int) -> list[tuple[Tensor, Tensor]]:
        """Returns each part of the output, with the period that it must hold."""
        mine = self.rank * len(self.dst_parts[0]) if self.collective in PARTED else 0
        match self.collective:
            case "reduce" | "gather" if self.rank != ROOT:
                return []
            case "allgather" | "gather":
                return [(part, self.input(seed, rank)) for rank, part in enumerate(self.dst_parts)]
            case "alltoall":
                return [(part, self.input(seed, rank, mine)) for rank, part in enumerate(self.dst_parts)]
            case "broadcast" | "scatter":
                return [(self.dst, self.input(seed, ROOT, mine))]
            case "sendrecv":
                return [(self.dst, self.input(seed, (self.rank - 1) % self.ranks))]
        return [(self.dst, torch.stack([self.input(seed, rank, mine) for rank in range(self.ranks)]).sum(0))]


class Trial:
    """A step in one placement."""

    def __init__(self, group: dist.ProcessGroup, step: Step, dst: Tensor, src: Tensor, in_place: bool) -> None:
        self.group, self.step, self.in_place = group, step, in_place
        self.filler = 0 if in_place else OUT_OF_PLACE_BYTE
        self.calls: list[Call] = []
        for i in range(step.calls):
            window = slice(step.start(i), step.start(i) + step.size)
            output = dst[window].view(step.dtype)
            self.calls.append(Call(group, step, output, output if in_place else src[window].view(step.dtype), in_place))
        self.coalesced = [call.dst for call in self.calls if step.collective == "allreduce" and step.calls > 1 and "b" in step.flags]

    def run(self) -> None:
        for call in self.calls:
            if call.copies:
                call.dst.copy_(call.src)
        if self.coalesced:
            self.group.allreduce_coalesced(self.coalesced).wait()
            return
        for work in [work for call in self.calls for work in call.start()]:
            work.wait()

    def greatest(self, value: float) -> float:
        values = torch.tensor([value], dtype=torch.float64)
        self.group.allreduce(values, dist.ReduceOp.MAX).wait()
        return values.item()

    def check(self, seed: int) -> bool:
        for i, call in enumerate(self.calls):
            call.dst.zero_()  # no result is zero
            fill(call.src, call.input(seed + i, call.rank))
        self.run()
        right = True
        for i, call in enumerate(self.calls):
            right &= all(holds(part, period) for part, period in call.outputs(seed + i))
            right &= self.in_place or holds(call.src, call.input(seed + i, call.rank))
        return self.greatest(not right) == 0

    def repeat(self, iterations: int) -> None:
        rewritten = self.calls if "r" in self.step.flags else []
        for _ in range(iterations):
            for call in rewritten:
                call.lines.fill(self.filler)
            self.run()

    def time_batch(self, iterations: int) -> float:
        for call in self.calls:
            call.src.view(torch.uint8).fill_(self.filler)
        self.repeat((iterations + 5) // 10)
        self.group.barrier().wait()
        start = time.perf_counter()
        self.repeat(iterations)
        return self.greatest((time.perf_counter() - start) * 1e6 / iterations)

    def fit(self, limit: float) -> int:
        n = 1
        while limit > 0 and n < self.step.iterations:
            each = self.time_batch(n)
            if each * n > limit / 4:
                return min(self.step.iterations, max(n, int(limit / each)))
            n *= 4
        return self.step.iterations


def run_rank(rank: int, options: argparse.Namespace, meeting: str) -> None:
    def say(*words: object) -> None:
        if rank == 0:
            print(*words, flush=True)

    dist.init_process_group("gloo", store=dist.FileStore(meeting, options.n), rank=rank, world_size=options.n)
    group = dist.group.WORLD
    extent = max(step.start(step.calls) for step in options.steps)
    dst, src = (torch.full((extent,), OUT_OF_PLACE_BYTE, dtype=torch.uint8) for _ in range(2))
    say("version Gloo in PyTorch", torch.__version__)
    say("ready")
    for index, step in enumerate(options.steps):
        for in_place in [flag == "i" for flag in "oi" if flag in step.flags]:
            trial = Trial(group, step, dst, src, in_place)
            if not trial.check((2 * index + in_place) << 10):
                raise ValueError(f"rank {rank}: wrong elements in {step}, in place: {in_place}")
            iterations = trial.fit(options.t)
            for _ in range(options.b):
                say("sample", index, int(in_place), int("q" not in step.flags), f"{trial.time_batch(iterations):.5f}")
    group.barrier().wait()


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("-n", type=int, required=True, help="ranks")
    parser.add_argument("-b", type=int, default=1, help="batches")
    parser.add_argument("-t", type=float, default=0, help="microseconds to which a batch is cut")
    parser.add_argument("steps", type=Step.parse, nargs="+")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        for rank in range(options.n):
            if os.fork() == 0:  # after the import, which takes seconds
                try:
                    run_rank(rank, options, os.path.join(directory, "meeting"))
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
                os._exit(0)
        # Whoever started this ends the process group, and with it the other ranks.
        return int(any(os.wait()[1] != 0 for _ in range(options.n)))


if __name__ == "__main__":
    sys.exit(main())

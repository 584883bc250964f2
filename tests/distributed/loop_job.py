"""A plain DDP loop that rank 1 can spoil: `loop_job.py [--spawn] [--fault KIND]`."""

import argparse
import os
import signal
import sys
import time

import ranks
import torch
import torch.distributed as dist


def train(rank, fault):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    optimizer = torch.optim.SGD(model.parameters())
    kept = []
    for step in range(1, 25):
        batch = torch.ones(4, 64)
        if rank == 1 and fault == "leak":
            kept.append(torch.ones(16384))
        if rank == 1 and step == 5:
            if fault == "oom":
                batch = batch[:1].expand(2**42, 64)
            elif fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            elif fault == "bug":
                raise ValueError("a bad label")
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()


def spawned(index, store, fault):
    # Ranks in the group need not be in the order of the processes.
    dist.init_process_group("gloo", init_method=store, rank=1 - index, world_size=2)
    train(dist.get_rank(), fault)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--spawn", action="store_true")
    parser.add_argument("--fault")
    parser.add_argument("--local_rank")
    job = parser.parse_args()
    if job.spawn:
        torch.multiprocessing.spawn(spawned, (f"file://{os.getcwd()}/store", job.fault), nprocs=2)
        sys.exit()
    rank = ranks.join()
    print(f"rank {rank} got --local_rank={job.local_rank}\n", end="", flush=True)
    train(rank, job.fault)
    if rank == 1 and job.fault == "leak":
        time.sleep(6)
        print("rank 1 saved its checkpoint", flush=True)

"""A small model in each kind of parallelism, and tests whose body runs on every rank."""

import contextlib
import functools
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from tests.processes import on_ranks

ROWS = 1056  # a tile for each simulated SM


def on_each_of(size):
    def decorate(body):
        @functools.wraps(body)
        def test(**parameters):
            if not dist.is_initialized():
                on_ranks(size, functools.partial(test, **parameters), group_seconds=120)
                return
            warnings.filterwarnings("ignore", "Silent data corruption")
            body(**parameters)

        return test

    return decorate


def from_all(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def same_on_all(value):
    return all(theirs == value for theirs in from_all(value))


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))


@functools.cache
def mesh(*shape, names=None):
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


def sharded(model, over):
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=over)
    return model


def split(model, over):
    return parallelize_module(model, over, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def both(model):
    grid = mesh(2, 2, names=("dp", "tp"))
    return sharded(split(model, grid["tp"]), grid["dp"])


LAYOUTS = {
    "ddp": DistributedDataParallel,
    "fsdp2": lambda model: sharded(model, mesh(4)),
    "hsdp": lambda model: sharded(model, mesh(2, 2, names=("across", "within"))),
    "tp": lambda model: split(model, mesh(4)),
    "fsdp2+tp": both,
}


def backward(model, step=0, rows=ROWS, layout="ddp"):
    """Tensor-parallel ranks get the same data, and all others their own."""
    share = dist.get_rank() // {"tp": 4, "fsdp2+tp": 2}.get(layout, 1)
    data = torch.randn(rows, 16, generator=torch.Generator().manual_seed(100 * step + share))
    loss = (model(data) - data).square().mean()
    loss.backward()
    return loss.item()


def train(model, checker, steps, optimizer=None, **options):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=1e-2)
    losses = []
    for step in range(steps):
        with checker.step() if checker else contextlib.nullcontext():
            losses.append(backward(model, step, **options))
        optimizer.step()
        optimizer.zero_grad()
    return losses


def local(tensor):
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()


@contextlib.contextmanager
def traffic():
    """The bytes of each all-reduce that Python starts in the block."""
    sizes, all_reduce = [], dist.all_reduce

    def counting(tensor, *args, **kwargs):
        sizes.append(tensor.nbytes)
        return all_reduce(tensor, *args, **kwargs)

    dist.all_reduce = counting
    try:
        yield sizes
    finally:
        dist.all_reduce = all_reduce


def small_gemm():
    torch.eye(2) @ torch.eye(2)

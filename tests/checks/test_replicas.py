"""The replica check finds what differs, and never what may differ."""

import logging.handlers

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_sgd
from torch.distributed.tensor import Replicate, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import _global_optimizer_post_hooks

import corechecker
from corechecker import CheckError, CorruptionError
from corechecker.checker import add_replicas, history
from corechecker.checks.replica_check import MOST_TIED, ReplicaDigest, judge
from corechecker.checks.replicas import Replicated
from corechecker.faults import Fault, inject
from tests import parallel
from tests.parallel import LAYOUTS, local, mesh, mlp, on_each_of, same_on_all, traffic


def train(model, checker, steps, optimizer=None, **options):
    return parallel.train(model, checker, steps, optimizer, rows=8, **options)


def flip(tensor, rank):
    if dist.get_rank() == rank:
        local(tensor).view(-1).view(torch.int32)[-1] ^= 1


def caught_after(model, checker, damage, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    train(model, checker, 3, optimizer)
    damage()
    with pytest.raises(CorruptionError) as caught:
        train(model, checker, 2, optimizer)
    findings = caught.value.findings
    assert same_on_all(findings)
    assert {(f.check, f.outcome, f.sm) for f in findings} == {("replica", "unresolved", None)}
    return caught.value


@on_each_of(3)
def test_three_replicas_name_the_odd_rank_and_the_tensor():
    for odd in range(3):
        model = DistributedDataParallel(mlp())
        with corechecker.protect(model, replicas_every=2, on_fault="continue") as checker:
            error = caught_after(model, checker, lambda: flip(model.module[2].bias, odd))  # noqa: B023
        assert [(f.step, f.rank, f.device, f.op, f.layer, f.tied_with) for f in error.findings] == [
            (4, odd, f"simulated-{odd}", "parameters", "module.2.bias", None)
        ]
        # Step 3 was clean, but the comparison in step 2 vouches only for the updates before it.
        assert (checker.report().last_clean_step, checker.report().replica_checks) == (1, 2)
        assert history(checker).settled_step == 1
    assert not _global_optimizer_post_hooks


@on_each_of(3)
def test_the_odd_rank_scans_for_its_sm():
    model = DistributedDataParallel(mlp())
    checker = corechecker.protect(model, replicas_every=1)
    with checker, inject(Fault(sm=77, unit="fp64", rank=1)):
        train(model, checker, 2)
        flip(model.module[2].bias, 1)
        with pytest.raises(CorruptionError) as caught:
            train(model, checker, 1)
    found = [(f.check, f.rank, f.sm) for f in caught.value.findings]
    assert found == [("replica", 1, None), ("scan", 1, 77)]
    assert checker.report().faulty_sms == {"simulated-1": [77]}


@on_each_of(3)
def test_the_wrapper_and_the_optimizer_are_found_without_being_given():
    inner = mlp()
    with corechecker.protect(inner, replicas_every=1) as checker:
        model, optimizer = DistributedDataParallel(inner), torch.optim.AdamW(inner.parameters())

        def damage():
            flip(optimizer.state[inner[0].weight]["exp_avg_sq"], 1)

        error = caught_after(model, checker, damage, optimizer)
    assert [(f.rank, f.op, f.layer) for f in error.findings] == [
        (1, "optimizer state", "0.weight.exp_avg_sq")
    ]


@on_each_of(3)
def test_a_gradient_spoiled_after_its_all_reduce_is_found():
    model = DistributedDataParallel(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def spoil(*arguments):
        model.module[0].weight.grad[0, 0] += dist.get_rank() == 2

    with corechecker.protect(model, replicas_every=1) as checker:
        error = caught_after(
            model, checker, lambda: optimizer.register_step_pre_hook(spoil), optimizer
        )
    assert [(f.step, f.rank) for f in error.findings] == [(4, 2)]
    assert checker.report().last_clean_step == 2


@on_each_of(4)
def test_two_replicas_of_a_shard_name_neither():
    model = LAYOUTS["hsdp"](mlp())
    with corechecker.protect(model, replicas_every=1) as checker:
        error = caught_after(model, checker, lambda: flip(model[0].weight, 3))
    assert [(f.rank, f.tied_with, f.layer) for f in error.findings] == [
        (1, (3,), "0.weight"),
        (3, (1,), "0.weight"),
    ]
    assert "cannot tell" in str(error)


@on_each_of(4)
def test_supplied_sets_and_named_mesh_dimensions_are_compared():
    rank, (stage, _) = dist.get_rank(), dist.new_subgroups(2)
    model, state = mlp(), torch.full((4,), float(rank // 2))
    with corechecker.protect(model, replicas_every=1) as checker:
        add_replicas(checker, lambda: [Replicated(tensors={"w": state}, group=stage)])
        error = caught_after(model, checker, lambda: flip(state, 2))
    assert [(f.rank, f.tied_with) for f in error.findings] == [(2, (3,)), (3, (2,))]

    copy = distribute_tensor(torch.ones(4), mesh(4, names=("dp",)), [Replicate()])
    model.copy = nn.Parameter(copy)
    with corechecker.protect(model, replicas_every=1) as checker:
        error = caught_after(model, checker, lambda: flip(model.copy, 1))
    assert [(f.rank, f.layer) for f in error.findings] == [(1, "copy")]

    with corechecker.protect(model) as checker:
        add_replicas(checker, lambda: [] if rank else 1 / 0)
        with pytest.raises(CheckError, match=r"on rank 0.*ZeroDivision"):
            train(model, checker, 1)


def quiet_run(model, optimizer=None, between=lambda: None, **options):
    """How often replicas were compared, and whether rank 0 said that some could not be."""
    said = logging.handlers.BufferingHandler(100)
    said.setLevel(logging.WARNING)
    logging.getLogger("corechecker").addHandler(said)
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    with corechecker.protect(model, replicas_every=1) as checker:
        for _ in range(3):
            train(model, checker, 1, optimizer, **options)
            between()
    warned = sum("cannot compare" in record.getMessage() for record in said.buffer)
    return checker.report().replica_checks, parallel.from_all(warned)[0]


@on_each_of(4)
def test_shards_and_unrelated_models_are_not_compared():
    assert quiet_run(mlp(seed=dist.get_rank())) == (0, 0)
    assert quiet_run(LAYOUTS["fsdp2"](mlp())) == (0, 0)
    for layout in ("tp", "fsdp2+tp"):
        model = LAYOUTS[layout](mlp())
        # Tensor-parallel copies drift when their gradients are summed with atomics.
        assert quiet_run(model, between=lambda: flip(model[2].bias, 1), layout=layout) == (0, 0)  # noqa: B023
    stage, _ = dist.new_subgroups(2)
    pipeline = DistributedDataParallel(mlp(seed=dist.get_rank() // 2), process_group=stage)
    assert quiet_run(pipeline) == (2, 0)


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(8, 16, max_norm=1.0)
        self.expert = nn.Parameter(torch.zeros(16))

    def forward(self, x):
        return x + self.table(torch.tensor(dist.get_rank())) + self.expert


class KeepsItsOwnCount(torch.optim.SGD):
    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["mine"] = torch.tensor(dist.get_rank())


@on_each_of(2)
def test_what_ddp_does_not_keep_alike_is_left_out():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    inner = mlp().extend([nn.BatchNorm1d(16), Lookup()])
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(inner, ["4.expert"])
    assert quiet_run(DistributedDataParallel(inner)) == (2, 0)
    model = DistributedDataParallel(mlp())
    zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    assert quiet_run(model, zero) == (2, 0)
    assert quiet_run(model, KeepsItsOwnCount(model.parameters())) == (2, 0)


@on_each_of(2)
def test_replicas_that_were_never_meant_to_be_exact_get_one_warning():
    assert quiet_run(DistributedDataParallel(mlp(dist.get_rank()), init_sync=False))[1] == 1
    model = DistributedDataParallel(mlp())
    with model.no_sync():
        assert quiet_run(model) == (0, 1)
    model = DistributedDataParallel(mlp())
    state = local_sgd.PostLocalSGDState(None, None, 1, post_local_gradient_allreduce=False)
    model.register_comm_hook(state, local_sgd.post_localSGD_hook)
    assert quiet_run(model)[1] == 1


@on_each_of(2)
def test_comparisons_wait_for_a_checked_step_and_can_be_turned_off():
    model = DistributedDataParallel(mlp())
    with corechecker.protect(model, every=2, replicas_every=3) as checker, traffic() as sizes:
        train(model, checker, 9)
    assert (checker.report().replica_checks, len(sizes)) == (2, 5 + 2)
    assert (history(checker).last_clean_step, history(checker).settled_step) == (8, 6)
    with corechecker.protect(model, replicas_every=0) as checker:
        train(model, checker, 1)
        flip(model.module[0].bias, 1)
        train(model, checker, 2)
    assert (checker.report().replica_checks, history(checker).settled_step) == (0, 2)


@pytest.mark.parametrize(
    ("values", "odd", "tied"),
    [
        ("aaaa", [], []),
        ("aab", [2], []),
        ("baac", [0, 3], []),
        ("ab", [], [0, 1]),
        ("abc", [], [0, 1, 2]),
        ("aaabb", [], [0, 1, 2, 3, 4]),
        ("a" * 8192 + "b" * 8192, [], [*range(MOST_TIED), *range(8192, 8192 + MOST_TIED)]),
    ],
    ids=lambda value: value[:5] if isinstance(value, str) else "",
)
def test_only_a_rank_that_stands_alone_is_named(values, odd, tied):
    _, suspects = judge([[ReplicaDigest(key=1, digest=ord(value), origin=0)] for value in values])
    assert [s.group_rank for s in suspects if s.tied_with is None] == odd
    assert [s.group_rank for s in suspects if s.tied_with] == tied
    assert all(values[s.group_rank] != values[s.reference] for s in suspects)

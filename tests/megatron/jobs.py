"""What the tests run on each rank. Only ranks import this, and with it Megatron."""

import contextlib
import os
import resource
import sys
import threading
import types
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import parallel_state, rerun_state_machine
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region, layers
from megatron.core.tensor_parallel.random import CheckpointWithoutOutput

import corechecker
from corechecker.faults import inject
from corechecker.integrations import megatron
from corechecker.integrations.megatron import ProtectedPretrain
from eval.megatron import convert, gpt, shims
from tests.megatron.tiny import TinyTraining, layout_of, random_batches

FUSED = {"gradient_accumulation_fusion": True}
SETUPS = {
    "tp2 pp2": ({"tp": 2, "pp": 2}, {}),
    "fused wgrad": ({"tp": 2, "pp": 2}, FUSED),
    "recompute": ({"tp": 2, "pp": 2}, gpt.FULL_RECOMPUTE | FUSED | {"hidden_dropout": 0.1}),
    "virtual stages": ({"tp": 2, "pp": 2, "virtual_stages": 2}, {}),
    "distributed optimizer": ({"tp": 2}, {"recompute_granularity": "selective"}),
    "experts": ({"ep": 2}, {"distributed_optimizer": False}),
}


@contextlib.contextmanager
def apex():
    """A stand-in for Apex's extension. Like that, it multiplies without torch's dispatcher."""

    def accumulate(x, dy, dw):
        extension.calls += 1
        dw += torch.from_numpy(dy.float().numpy().T @ x.float().numpy())

    extension = types.ModuleType("fused_weight_gradient_mlp_cuda")
    extension.calls = 0
    extension.wgrad_gemm_accum_fp32 = extension.wgrad_gemm_accum_fp16 = accumulate
    found = {extension.__name__: extension, "_grad_accum_fusion_available": True}
    with mock.patch.multiple(layers, create=True, **found), importable(extension):
        yield extension


@contextlib.contextmanager
def importable(module):
    sys.modules[module.__name__] = module
    try:
        yield
    finally:
        del sys.modules[module.__name__]


def set_up(setup):
    sizes, options = SETUPS[setup]
    depth = sizes.get("pp", 1) * sizes.get("virtual_stages", 1)
    return TinyTraining(sizes, layers=depth, experts=4 if "ep" in sizes else None, **options)


def batches(step):
    return random_batches(step, count=max(2, parallel_state.get_data_parallel_world_size()))


def train(training, steps, faults=(), before=lambda step: None, **options):
    model, optimizer, losses, error = training.model, training.optimizer, [], None
    with warnings.catch_warnings(record=True, action="always") as warned, inject(*faults):
        checker = megatron.protect(model, optimizer=optimizer, **options)
        try:
            for step in range(steps):
                before(step)
                with checker.step():
                    loss = training.forward_backward(batches(step))
                optimizer.step()
                losses.append(gpt.global_loss(loss))
        except corechecker.CorruptionError as raised:
            error = raised.findings
        finally:
            checker.close()
    ours = [str(each.message) for each in warned if each.category is RuntimeWarning]
    return types.SimpleNamespace(
        losses=losses, report=checker.report(), raised=error, warned=ours, bits=bits_of(training)
    )


def bits_of(training):
    parameters = [p.detach().flatten() for chunk in training.chunks for p in chunk.parameters()]
    return torch.cat(parameters).view(torch.int16).numpy().tobytes()


def trained(setup, steps, faults=(), options=None):
    with apex():
        return train(set_up(setup), steps, faults, **options or {})


def counted(setup):
    """A checked run, and the GEMMs and losses of a run that corechecker has no part in."""
    with apex() as extension:
        training, native = set_up(setup), extension.wgrad_gemm_accum_fp32
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            losses = [training.step(batches(0))]
        kernels = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm")
        events = profile.profiler.kineto_results.events()  # profile.events() takes seconds
        gemms = extension.calls + sum(event.name() in kernels for event in events)
        losses.append(training.step(batches(1)))
        run = train(set_up(setup), 2, replicas_every=1)
        assert extension.wgrad_gemm_accum_fp32 is native
    return run, gemms, losses


def with_a_flip(setup, rank, name, state):
    """A bit flips in one rank's memory, between two steps."""
    training = set_up(setup)

    def flip(step):
        if step == 1 and dist.get_rank() == rank:
            tensor = training.chunks[0].get_parameter(name)
            if state:
                inner = training.optimizer.chained_optimizers[0].optimizer
                tensor = inner.state[tensor.main_param][state]
            tensor.data.view(torch.uint8).view(-1)[0] ^= 1

    return train(training, 2, before=flip, replicas_every=1)


def without_output(*faults):
    """The findings in one step with Megatron's checkpoint that frees its output."""
    shims.install()
    first, last = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
    model = torch.nn.Sequential(first, torch.nn.SiLU())
    with (
        corechecker.protect(model, twins=0) as checker,
        contextlib.suppress(corechecker.CorruptionError),
        inject(*faults),
        checker.step(),
    ):
        checkpoint = CheckpointWithoutOutput(fp8=None)
        out = last(checkpoint.checkpoint(model, torch.ones(4, 8, requires_grad=True) * 1))
        checkpoint.discard_output_and_register_recompute(out)
        out.sum().backward()
    assert first.weight.grad is not None
    return [(finding.check, finding.op) for finding in checker.report().findings]


def pretrained(fault):
    """A loop with the shape of Megatron-LM 0.21's, resumed at step 7, which repeats each pass."""
    training, args = set_up("tp2 pp2"), types.SimpleNamespace(curr_iteration=0)
    loop, updated = types.ModuleType("megatron.training.training"), []

    def train_step(forward_step, data, model, optimizer, scheduler, iteration=None):
        for _ in range(2):
            training.forward_backward(data[:1])
        optimizer.step()

    def train_loop():
        given = None, batches(0), training.model, training.optimizer, None
        for iteration in (7, 8):
            with inject(*[fault] * (iteration == 8)):
                loop.train_step(*given, iteration=iteration)
            updated.append(bits_of(training))

    def pretrain():
        loop.train()

    vars(loop).update(train=train_loop, train_step=train_step, get_args=lambda: args)
    protection, raised = ProtectedPretrain(), None
    try:
        with importable(loop), protection:
            pretrain()
    except corechecker.CorruptionError as error:
        raised = error.findings
    assert (loop.train, loop.train_step) == (train_loop, train_step)
    assert "step" not in vars(training.optimizer)
    assert updated == [bits_of(training)]
    corechecker.protect(training.model[0]).close()  # no other is open
    return raised, protection.checker.report()


def under_the_rerun_machine(faults, bad, fatal):
    """Megatron-LM's ``train_step`` around the real machine. Step 2 has the faults or bad data."""
    training, args = set_up("tp2 pp2"), types.SimpleNamespace(curr_iteration=0)
    loop, exits = types.ModuleType("megatron.training.training"), []
    machine = rerun_state_machine.RerunStateMachine(
        mode=rerun_state_machine.RerunMode.VALIDATE_RESULTS
    )

    def train_step(model, optimizer, iteration):
        while machine.should_run_forward_backward(None):
            loss = training.forward_backward(batches(iteration)) * (bad if iteration == 2 else 1)
            machine.validate_result(loss, lambda x: not x < 100, "loss", fatal=fatal)
        _, leaves, status = machine.should_checkpoint_and_exit()
        exits.append(status) if leaves else optimizer.step()

    vars(loop).update(train=print, train_step=train_step, get_args=lambda: args)
    should_run = type(machine).should_run_forward_backward
    with (
        mock.patch.object(rerun_state_machine.logger, "disabled", True),
        warnings.catch_warnings(action="ignore"),
        importable(loop),
        ProtectedPretrain(every=100) as protection,
    ):
        for iteration in range(3):
            with inject(*faults) if faults and iteration == 2 else contextlib.nullcontext():
                loop.train_step(training.model, training.optimizer, iteration)
    assert type(machine).should_run_forward_backward is should_run
    return protection.checker.report(), exits, bits_of(training)


def logits(config, folder, sizes, ids):
    """In fp32, on the ranks of the last stage."""
    layout, ids = layout_of(sizes), torch.tensor(ids)
    chunks = gpt.build(config, layout, gpt.start(layout), torch.float32)
    convert.load_checkpoint(chunks, folder)

    def forward(_, chunk):
        def keep(output, non_loss_data):
            return gather_from_tensor_model_parallel_region(output)

        return chunk(ids, None, None), keep

    with torch.no_grad():
        outputs = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[None],
            model=chunks,
            num_microbatches=1,
            micro_batch_size=len(ids),
            seq_length=ids.shape[1],
            forward_only=True,
            collect_non_loss_data=True,
        )
    return outputs[0].numpy() if outputs else None


def documents(prefix):
    data = IndexedDataset(str(prefix))  # the arrays are views of its memory map
    return [each.tolist() for each in data[:]]


def limit_files(size):
    _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size or most, most))


def die_or_hang(rank):
    if dist.get_rank() == rank:
        os._exit(1)
    threading.Event().wait()

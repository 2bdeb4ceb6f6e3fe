"""Runs Megatron-LM's own pretrain_gpt.py on a CPU rank. That takes more shims than its core."""

import contextlib
import os
import runpy
import sys
from unittest import mock

import torch
import torch.distributed as dist

from corechecker.faults import inject
from corechecker.integrations.megatron import ProtectedPretrain
from eval.megatron import shims


def pretrain(clone, arguments, fault):
    """The report, and the losses that the loop logged."""
    shims.install()
    sys.path.append(clone)
    sys.argv = ["pretrain_gpt.py", *arguments]
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, WORLD_SIZE=size, CUDA_DEVICE_MAX_CONNECTIONS="1")
    from megatron.training import arguments as parsing
    from megatron.training import initialize, training

    def start(**options):
        with mock.patch.object(torch.cuda, "device_count", return_value=1):
            initialize.initialize_megatron(**options, allow_no_cuda=True)

    losses = []

    def log(loss, *args, **kwargs):
        losses.extend(float(value) for value in loss.values())

    streams = {"Stream": mock.Mock(), "current_stream": mock.Mock()}
    gpu_only = {"set_jit_fusion_options": mock.Mock(), "training_log": log}
    with (
        mock.patch.multiple(torch.cuda, stream=contextlib.nullcontext, **streams),
        mock.patch.multiple(training, initialize_megatron=start, **gpu_only),
        mock.patch.object(initialize, "_compile_dependencies"),
        mock.patch.object(parsing, "get_device_arch_version", return_value=9),
        inject(fault),
        ProtectedPretrain(on_fault="continue") as protection,
    ):
        runpy.run_path(f"{clone}/pretrain_gpt.py", run_name="__main__")
    return protection.checker.report(), losses

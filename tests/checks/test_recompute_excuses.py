"""Where a checkpoint's two runs may rightly differ, the recompute check stands down."""

import functools
import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import corechecker
from corechecker.faults import Fault, inject
from tests.checks.checkpointed import Counting, Stack, both_kinds, one_step


class Rebinding(Counting):
    def forward(self, x):
        self.calls = self.calls + 1
        return x * self.calls.item()


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator()

    def forward(self, x):
        return x + torch.randn(x.shape, generator=self.generator)


class Scattering(nn.Module):
    calls = itertools.count()

    def forward(self, x):
        return x.index_add(0, torch.tensor([0]), x[:1] + next(self.calls))


class Drifting(nn.Module):
    def forward(self, x):
        return x + next(Scattering.calls)


@both_kinds
@pytest.mark.parametrize(
    ("middle", "options", "reason"),
    [
        (nn.Dropout, {"preserve_rng_state": False}, "other random numbers"),
        (Counting, {}, "a module has changed"),
        (Rebinding, {}, "a module has changed"),
        (Noisy, {}, "a module has changed"),
        (Scattering, {}, "index_add does not repeat"),
    ],
)
def test_it_stands_down_where_the_runs_rightly_differ(reentrant, middle, options, reason):
    report = one_step(Stack(middle, blocks=1, use_reentrant=reentrant, **options))
    assert (report.findings, report.unchecked) == ([], {f"recompute ({reason})": 1})


@both_kinds
def test_dropout_with_its_state_kept_is_checked(reentrant, torch_device):
    report = one_step(Stack(nn.Dropout, use_reentrant=reentrant).to(torch_device))
    assert (report.findings, report.unchecked) == ([], {})


def test_a_difference_in_every_call_is_listed_and_warned_of_once():
    model = Stack(Drifting, use_reentrant=False)
    with corechecker.protect(model) as checker, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            with checker.step():
                model().backward()
    assert sum("stands down" in str(warning.message) for warning in caught) == 1
    assert checker.report().unchecked == {"recompute (it differs in every call)": 6}


def test_a_fault_in_every_call_is_voted_down_in_the_reruns_and_so_confirmed():
    report = one_step(Stack(use_reentrant=False), lambda m: m().backward(), Fault(op="silu"))
    assert [(f.step, f.check) for f in report.findings] == [(0, "recompute")] * 2


def test_a_site_that_has_matched_never_stands_down():
    model = Stack(use_reentrant=False)
    with corechecker.protect(model, twins=0) as checker:
        with checker.step():
            model().backward()
        with inject(Fault(op="silu")), pytest.raises(corechecker.CorruptionError), checker.step():
            model().backward()
    assert len(checker.report().findings) == 2


class Biased(nn.Module):
    """On the CPU, SDPA takes another back end when its mask needs a gradient."""

    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.randn(8, 8))

    def forward(self, x):
        x = x[None, None]
        return F.scaled_dot_product_attention(x, x, x, self.bias * 1)[0, 0]


def test_a_forward_run_that_takes_other_kernels_is_no_finding():
    report = one_step(Stack(Biased, blocks=1, use_reentrant=True))
    assert not report.findings
    assert report.unchecked["recompute (other kernels ran)"] == 1


def test_only_what_could_give_a_finding_counts_as_covered():
    class Attending(nn.Module):
        def __init__(self, scatter):
            super().__init__()
            self.scatter = scatter

        def forward(self, x):
            x = (x.index_add(0, torch.tensor([0]), x[:1]) if self.scatter else x)[None, None]
            return F.scaled_dot_product_attention(x, x, x)[0, 0]

    def covered(scatter, **options):
        model = Stack(lambda: Attending(scatter), use_reentrant=False, **options)
        return one_step(model).coverage["flops"]["recompute"]

    fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    saving = functools.partial(create_selective_checkpoint_contexts, [fused])
    assert covered(False) > 0
    assert (covered(True), covered(False, context_fn=saving)) == (0, 0)

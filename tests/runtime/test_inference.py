"""``checker.inference()``, and the callbacks' checks of evaluation."""

import contextlib
import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn

import corechecker
from corechecker import CheckError, CorruptionError
from corechecker.faults import Fault, inject
from corechecker.hf_patches import CoreCheckerCallback
from corechecker.recovery import Checkpoints
from corechecker.reporting.summary import summarise
from corechecker.runtime.verdict import Verdict
from tests.models import tiny, tokens
from tests.processes import on_ranks
from tests.support import FAULT, one_gemm, registrations


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_generation_is_checked_and_is_no_step(tmp_path, torch_device, mode):
    model, before = tiny(layers=1).to(torch_device).eval(), registrations()
    prompt = {"input_ids": tokens(shape=(2, 4)).to(torch_device), "max_new_tokens": 3}
    with corechecker.protect(model, run_dir=tmp_path) as checker:
        with checker.inference():
            pass
        with checker.inference(), mode():
            generated = model.generate(**prompt, do_sample=False)
        assert registrations() == before
    assert torch.equal(generated, model.generate(**prompt, do_sample=False))
    report, summary = checker.report(), summarise([tmp_path])
    assert (report.steps, report.last_clean_step, report.inferences_checked) == (0, None, 1)
    assert report.gemms_checked >= 3 * 8
    assert (summary.verdict, summary.runs[0].steps_checked) == ("clean", 0)


def test_a_finding_raises_as_the_block_ends_and_makes_the_last_save_suspect(tmp_path):
    model, checkpoints = nn.Linear(8, 8), Checkpoints(tmp_path / "checkpoints")
    optimizer = torch.optim.SGD(model.parameters())
    with corechecker.protect(model, run_dir=tmp_path / "run") as checker:
        with checker.inference():
            one_gemm()
        checkpoints.save(model, optimizer, step=1, global_batch=1)
        assert checkpoints.choose(global_batch=1).trust == "unknown"
        with pytest.raises(CorruptionError, match="in inference before step 0"):  # noqa: SIM117
            with inject(FAULT), checker.inference():
                one_gemm()
    assert summarise([tmp_path / "run"]).verdict == "corruption"
    assert checkpoints.choose(global_batch=1, start_afresh=True).path is None


def test_small_ops_get_twins(torch_device):
    x = torch.randn(8, 8, device=torch_device)
    model, fault = nn.Linear(8, 8, device=torch_device), Fault(op="silu", strikes=1)
    with corechecker.protect(model, twins=1.0, on_fault="continue") as checker:  # noqa: SIM117
        with pytest.warns(RuntimeWarning), inject(fault), checker.inference():
            y = nn.functional.silu(x)
    assert torch.equal(y, nn.functional.silu(x))


def test_each_gemm_of_threads_that_come_and_go_is_checked():
    def serve():
        for _ in range(15):
            with checker.inference():
                for _ in range(4):
                    torch.ones(8, 8) @ torch.ones(8, 8)

    with corechecker.protect(nn.Identity()) as checker, ThreadPoolExecutor(4) as threads:
        for each in [threads.submit(serve) for _ in range(4)]:
            each.result()
    assert (checker.report().gemms_checked, checker.report().findings) == (4 * 15 * 4, [])


def test_a_finding_reaches_every_thread_that_was_inside():
    inside, found = threading.Event(), threading.Event()

    def bystander():
        with checker.inference():
            inside.set()
            found.wait()

    with corechecker.protect(nn.Identity()) as checker, ThreadPoolExecutor() as threads:
        other = threads.submit(bystander)
        inside.wait()
        try:
            with pytest.raises(CheckError, match="cannot begin while"), checker.step():
                pass
            with pytest.raises(CorruptionError), inject(FAULT), checker.inference():
                one_gemm()
        finally:
            found.set()
        assert isinstance(other.exception(), CorruptionError)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("faults", [[], [Fault(op="silu", strikes=1)]])
def test_a_long_lived_block_does_not_grow_with_the_blocks_inside_it(faults):
    kept, options = [], {"twins": 1.0, "on_fault": "continue"}
    with corechecker.protect(nn.Identity(), **options) as checker, checker.inference():
        for _ in range(2):
            for _ in range(5):
                with inject(*faults), checker.inference():
                    nn.functional.silu(torch.ones(8, 8) @ torch.ones(8, 8))
            gc.collect()
            kept.append(sum(type(each) is Verdict for each in gc.get_objects()))
    assert kept[1] <= kept[0]
    assert checker.report().findings_total == 10 * len(faults)


def test_inside_a_step_it_is_a_part_of_it_unless_that_is_not_checked():
    with corechecker.protect(nn.Identity(), every=2) as checker, ThreadPoolExecutor() as threads:
        for _ in range(2):
            with checker.step(), checker.inference():
                one_gemm()
                assert isinstance(
                    threads.submit(checker.inference().__enter__).exception(), CheckError
                )
    report = checker.report()
    assert (report.steps_checked, report.inferences_checked, report.gemms_checked) == (1, 1, 2)


def test_continuous_batching():
    model = tiny(layers=1).eval()
    config = transformers.GenerationConfig(max_new_tokens=2, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
    with corechecker.protect(model) as checker, checker.inference():
        results = model.generate_batch([[1, 2, 3], [4, 5]], config, batching, progress_bar=False)
    assert [len(each.generated_tokens) for each in results.values()] == [2, 2]
    assert (checker.report().gemms_checked >= 2 * 8, checker.report().findings) == (True, [])


def evaluated(folder, *faults, **options):
    """Gives the losses of the evaluations, the report, and whether it raised."""

    class Faulty(transformers.Trainer):
        def evaluate(self, *args, **kwargs):
            with inject(*faults):
                return super().evaluate(*args, **kwargs)

    rows = [{"input_ids": row, "labels": row} for row in tokens(shape=(32, 128))]
    plain = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        folder, max_steps=1, eval_strategy="steps", eval_steps=1, **plain
    )
    callback, raised = CoreCheckerCallback(**options), True
    trainer = Faulty(tiny(layers=1), arguments, None, rows, rows, callbacks=[callback])
    with contextlib.suppress(CorruptionError):
        trainer.train()
        raised = False
    losses = [log["eval_loss"] for log in trainer.state.log_history if "eval_loss" in log]
    return losses, callback.checker.report(), raised


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_trainers_evaluation_is_checked_on_the_runs_schedule(tmp_path):
    healthy, report, _ = evaluated(tmp_path)
    assert (report.steps, report.inferences_checked) == (1, 4)
    assert evaluated(tmp_path, every=3)[1].inferences_checked == 2
    assert evaluated(tmp_path, FAULT, on_fault="continue")[0] == healthy
    losses, report, raised = evaluated(tmp_path, FAULT)
    assert (losses, raised, report.faulty_sms) == ([], True, {"simulated-0": [17]})
    losses, report, _ = evaluated(tmp_path, FAULT, check_evaluation=False)
    assert (losses != healthy, report.findings) == (True, [])


def test_all_ranks_raise_for_a_finding_in_the_trainers_evaluation(tmp_path):
    assert on_ranks(2, raises_on_each, tmp_path) == [(True, {"simulated-1": [17]})] * 2


def raises_on_each(folder):
    os.environ.update(MASTER_ADDR="127.0.0.1", LOCAL_WORLD_SIZE="2")
    _, report, raised = evaluated(folder, Fault(sm=17, bit=28, rank=1))
    return raised, report.faulty_sms

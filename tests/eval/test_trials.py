import collections
import dataclasses
import math
import random
import statistics

import pytest
import torch

from corechecker.devices import open_device
from corechecker.devices.simulated.arithmetic import as_bits
from corechecker.devices.simulated.device import SimulatedDevice
from corechecker.voting import Ruling, Tally
from eval.campaign import Campaign
from eval.capture import Captured, Damage, capture, damage, healthy_product
from eval.fault_models import CATALOGUE, CONTROLS, FAULTS, FaultModel
from eval.op_faults import OP_FAULTS
from eval.plan import ERROR_SIZES, INTERVALS, PLANS, Key, plan_for
from eval.replay import Replayer, ReplayTrials, Step
from eval.rivals import loss_watch, rivals_of
from eval.trial import Trial

SMS = range(132)


def test_a_trial_depends_on_the_seed_and_its_key_alone(campaign, subject, small_plan):
    key = Key("replay", "bit-flip", 3)
    first = campaign.run(key)
    campaign.run(Key("training", "nan", 0))
    assert campaign.run(key) == Campaign(subject, small_plan).run(key) == first
    reseeded = Campaign(dataclasses.replace(subject, seed=1), small_plan)
    assert reseeded.run(key).planted != first.planted


@pytest.mark.parametrize("name", CATALOGUE)
def test_every_fault_model_plants_on_random_sms(name):
    drawn = [[f.sm for f in CATALOGUE[name].draw(SMS, random.Random(i))] for i in range(20)]
    count = 0 if name in CONTROLS else 2 if name in ("two-sms", "tpc") else 1
    assert {len(set(sms)) for sms in drawn} == {count}
    assert not count or len({sms[0] for sms in drawn}) > 10
    assert name != "tpc" or all(one // 2 == other // 2 for one, other in drawn)


def test_the_mix_has_the_shares_of_the_study():
    drawn = [FAULTS["mix"].draw(SMS, random.Random(i))[0] for i in range(20_000)]
    shares = {k: n / len(drawn) for k, n in collections.Counter(f.kind for f in drawn).items()}
    assert shares["nan"] + shares["inf"] == pytest.approx(0.0101, abs=0.002)
    assert shares["zero"] == pytest.approx(0.5068, abs=0.01)
    assert 0.35 < statistics.mean(f.bits == 1 for f in drawn if f.kind == "bit_flip") < 0.4
    assert {(f.period, f.columns) for f in drawn} == {(2, 16), (4, 8), (8, 4), (16, 2)}
    assert max(f.bit + f.bits for f in drawn if f.site == "output" and f.kind == "bit_flip") == 16


def test_the_full_plan_has_every_fault_and_no_row_of_one_trial():
    keys = PLANS["full"].trials()
    assert len(set(keys)) == len(keys)
    assert {key.fault for key in keys} == {*CATALOGUE, *OP_FAULTS, *ERROR_SIZES, *INTERVALS}
    assert min(collections.Counter(key[:2] for key in keys).values()) > 1
    experiments = collections.Counter(key.experiment for key in keys)
    assert experiments["replay"] >= 1000
    assert experiments["onset"] >= 5000
    assert experiments["emulated"] == experiments["simulated"] >= 300
    assert set(keys) < set(plan_for("full", on_gpu=True).trials())


def test_capture_holds_both_passes_of_every_linear_layer(subject):
    captured = capture(subject)
    head = [each.phase for each in captured if 256 in (*each.a.shape, *each.b.shape)]
    assert head == ["forward", "backward", "backward"]
    linears = sum(isinstance(module, torch.nn.Linear) for module in subject.model.modules())
    assert (
        sum(len(each.a) == 1 and each.a.dtype == torch.bfloat16 for each in captured) == 3 * linears
    )


def test_rivals_see_the_product_before_its_repair(campaign):
    trials = [campaign.run(Key("replay", "nan", number)) for number in range(4)]
    assert any(trial.changed for trial in trials)
    for trial in trials:
        assert trial.detected == dict.fromkeys(trial.detected, trial.changed)
        assert trial.exact
        assert trial.repaired >= trial.gemms_changed == trial.gemms_over_rounding


def test_a_blind_detector_is_scored_as_missing(campaign, monkeypatch):
    monkeypatch.setattr(Tally, "judge", lambda self, ballots: [])
    trial = campaign.run(Key("element", "1", 0))
    assert (trial.changed, trial.found, trial.rightly_named) == (True, False, False)


def test_a_healthy_sm_that_is_named_is_counted(campaign, monkeypatch):
    monkeypatch.setattr(Tally, "_convict", lambda self: self.convicted.update({*self.losers, 131}))
    for key in (Key("replay", "sign", 0), Key("steps", "sign", 0)):
        trial = campaign.run(key)
        assert trial.wrongly_named == {131}
        assert not trial.rightly_named


@pytest.mark.parametrize("name", CONTROLS)
def test_controls_name_no_sm(campaign, name):
    trial = campaign.run(Key("replay", name, 0))
    assert trial.planted == trial.named == []
    assert trial.changed == name.endswith("flip")
    assert trial.detected["watch"] or name != "nan-data"


def test_a_fault_in_fp32_gemms_alone_gets_some_to_strike(campaign):
    trials = [campaign.run(Key("replay", "fp32-only", number)) for number in range(3)]
    assert any(trial.changed for trial in trials)
    assert all(trial.exact and (trial.rightly_named or not trial.changed) for trial in trials)
    declining = ["sdcguard", "sdcguard-fused", "sdcguard-precise"]
    assert all(trial.declined == declining * trial.changed for trial in trials)


@pytest.mark.parametrize("experiment", ["replay", "onset"])
@pytest.mark.parametrize("name", ["once", "one-in-1000"])
def test_a_rare_fault_changes_a_bit_if_its_sm_gets_a_tile(campaign, experiment, name):
    trials = [campaign.run(Key(experiment, name, number)) for number in range(4)]
    most = 1 if name == "once" else 2  # the other may strike again
    assert all(1 <= trial.gemms_changed <= most for trial in trials)


def test_a_rare_fault_meets_no_audit(campaign, monkeypatch):
    faint = FaultModel("", {**FAULTS["below-limit"].fields, "size": 1e-6, "strikes": 1}, rare=True)
    monkeypatch.setitem(CATALOGUE, "once", faint)
    trials = [campaign.run(Key("replay", "once", number)) for number in range(8)]
    assert {trial.found for trial in trials if trial.changed} == {False}


def test_a_convicted_sm_goes_on_spoiling_products_for_the_other_methods(subject):
    steps = [Step(capture(subject))] * 2
    trials = [Trial(experiment="onset", fault="sign", number=0) for _ in steps]
    for count, trial in enumerate(trials, 1):
        Replayer(lambda: open_device(subject.device)).run(trial, random.Random(0), steps[:count])
    assert trials[1].steps_to_conviction == 1
    assert trials[1].gemms_changed > trials[0].gemms_changed


def test_an_onset_falls_anywhere_and_meets_no_audit_in_its_step(small_plan):
    class Recorder:
        def run(self, trial, chance, steps):
            runs.append(steps)

    runs, steps = [], [range(100), range(100, 200)]
    for number in range(2000):
        trial = Trial(experiment="onset", fault="sign", number=number)
        ReplayTrials(Recorder(), steps, small_plan).onset(trial, random.Random(number))
        rest, following = runs[-1]
        assert rest.gemms[0] % 100 == int(100 * trial.onset)
        assert (rest.audited, following.audited) == (False, True)
        assert following.gemms[:4] == list(steps[rest.gemms[0] < 100][:4])
        assert all(step.gemms == sorted(set(step.gemms)) for step in runs[-1])
    assert {rest.gemms[0] for rest, _ in runs} == set(range(200))


def test_a_faint_fault_that_begins_in_mid_step_is_found_as_the_next_one_opens(campaign):
    trials = [campaign.run(Key("onset", "below-limit", number)) for number in range(4)]
    assert {trial.steps_to_detection for trial in trials} == {2}
    assert any(trial.changed and not trial.exact for trial in trials)


def test_whole_steps_are_healthy_until_the_onset(campaign, subject, monkeypatch):
    calls, judge = [], Tally.judge
    monkeypatch.setattr(
        Tally, "judge", lambda self, ballots: calls.extend(ballots) or judge(self, ballots)
    )
    trial = campaign.run(Key("onset-steps", "nan", 1))
    assert calls[0].call >= int(trial.onset * len(capture(subject))) > 5
    assert (trial.named, trial.exact) == (trial.planted, True)
    assert trial.steps_to_naming <= 2


@pytest.mark.parametrize("name", ["every=1 strikes=0.1", "every=10 strikes=1"])
def test_the_time_to_detection_is_that_of_a_poisson_process(small_plan, monkeypatch, name):
    monkeypatch.setattr(
        Replayer, "strike", lambda self, trial, *_, **kind: trial.detected.update(corechecker=True)
    )
    experiments = ReplayTrials(Replayer(None), [[None]], small_plan)
    trials = [Trial(experiment="interval", fault=name, number=n) for n in range(4000)]
    for trial in trials:
        experiments.interval(trial, random.Random(trial.number))
    every, strikes = INTERVALS[name]
    expected = every / (1 - math.exp(-strikes)) - (every - 1) / 2
    assert statistics.mean(t.steps_to_detection for t in trials) == pytest.approx(expected, rel=0.1)
    passed = statistics.mean(t.strikes_passed for t in trials)
    assert passed == pytest.approx(strikes * expected * (1 - 1 / every), rel=0.15)


def test_a_blind_detector_finds_nothing_at_any_interval(campaign, monkeypatch):
    key = Key("interval", "every=1 strikes=10", 0)
    assert campaign.run(key).steps_to_detection <= 2
    monkeypatch.setattr(Tally, "judge", lambda self, ballots: [])
    assert (campaign.run(key).steps_to_detection, campaign.run(key).strikes_passed) == (None, 20)


def test_one_element_is_one_element(campaign):
    large, faint = (campaign.run(Key("element", size, 0)) for size in ("1", "1e-6"))
    assert (large.gemms_changed, large.repaired, large.suspected) == (1, 1, True)
    assert large.named == large.planted
    assert (faint.changed, faint.suspected, faint.found) == (False, False, False)


@pytest.mark.parametrize(
    ("size", "failing"), [(1e-6, (False, False)), (9e-4, (False, True)), (1e-1, (True, True))]
)
def test_the_row_check_gets_the_fused_products_own_accumulator(size, failing):
    a, b = torch.randn(2, 1, 2048, 256, generator=torch.manual_seed(0)).bfloat16()  # large tiles
    trial, replayer = Trial(experiment="element", fault="", number=0), Replayer(SimulatedDevice)
    replayer.strike(trial, random.Random(1), Captured(a, b.mT, "forward"), kind="offset", size=size)
    assert (trial.suspected, trial.suspected_by_rows) == failing


def test_steps_count_from_the_start_of_the_fault(campaign, monkeypatch):
    monkeypatch.setitem(CATALOGUE, "burst", dataclasses.replace(FAULTS["sign"], steps=range(2, 4)))
    steady, burst = (campaign.run(Key("steps", name, 0)) for name in ("sign", "burst"))
    assert (steady.steps, steady.steps_to_detection, steady.steps_to_conviction) == (1, 1, 1)
    assert (burst.steps, burst.steps_to_detection, burst.steps_to_conviction) == (3, 1, 1)
    assert steady.exact
    assert burst.exact


def test_errors_that_pass_before_the_audit_are_not_hidden(campaign):
    trial = campaign.run(Key("steps", "below-limit-backward", 0))
    assert (trial.first_check, trial.changed, trial.exact) == ("audit", True, False)


def test_training_is_ruined_unless_protected(campaign, subject):
    before = [parameter.clone() for parameter in subject.model.parameters()]
    trial = campaign.run(Key("training", "nan", 0))
    assert trial.held_out["faulty"] == [None, None]
    assert trial.held_out["protected"] == trial.held_out["healthy"]
    assert trial.held_out["healthy"][0] < subject.loss(0, held_out=True)
    assert trial.detected == {"corechecker": True, "watch": True}
    assert trial.watch_false_alarm is False
    assert trial.exact
    assert set(trial.courses.values()) == {"applied every update"}
    assert all(map(torch.equal, before, subject.model.parameters()))


def test_a_protected_run_that_stops_goes_on_elsewhere_and_loses_no_step(campaign, monkeypatch):
    monkeypatch.setattr("corechecker.voting.rule_on", lambda b, *_: [Ruling(b, "unresolved")])
    trial = campaign.run(Key("training", "nan", 0))
    assert trial.courses["protected"].startswith("stopped, and went on")
    assert (trial.losses["protected"], trial.exact) == (trial.losses["healthy"], True)


@pytest.fixture
def product():
    a, b = torch.randn(1, 16, 256).bfloat16(), torch.randn(1, 256, 128).bfloat16()
    gemm = Captured(a, b, "forward").gemm()
    gemm.out = healthy_product(open_device(a.device), gemm)
    return gemm


def test_damage_tells_an_error_from_a_tipped_rounding(product):
    healthy, largest = product.out.clone(), product.out.abs().argmax()
    assert damage(product, healthy, 64) == Damage(False, False, False)
    as_bits(product.out).view(-1)[largest] += 1
    assert damage(product, healthy, 64) == Damage(True, True, False)
    as_bits(product.out).view(-1)[largest] += 1
    assert damage(product, healthy, 64) == Damage(True, True, True)
    product.out.copy_(healthy)
    as_bits(product.out).view(-1)[healthy.abs().argmin()] += 1
    assert damage(product, healthy, 64) == Damage(True, False, False)


@pytest.mark.parametrize(
    ("error", "objecting"),
    [
        (0, set()),
        (100, {"sdcguard"}),
        (2e5, {"sdcguard", "threshold"}),
        (math.nan, {"sdcguard", "threshold", "watch"}),
    ],
)
def test_rivals(product, error, objecting):
    product.out[0, 3, 5] += error
    assert {name for name, objects in rivals_of(product, None).items() if objects()} == objecting


@pytest.mark.parametrize(
    ("site", "objecting"),
    [("accumulator", {"sdcguard-precise", "sdcguard-fused"}), ("output", {"sdcguard-precise"})],
)
def test_the_precise_modes_see_what_rounding_hides_from_the_default(product, site, objecting):
    accumulator = product.a.float() @ product.b.float()
    accumulator[0, 3, 5] += 0.25 * (site == "accumulator")
    product.out.copy_(accumulator)
    product.out[0, 3, 5] += 0.25 * (site == "output")
    rivals = rivals_of(product, accumulator)
    assert {name for name, objects in rivals.items() if objects()} == objecting


def test_loss_watch():
    assert not loss_watch([1.5, 3, 2.5, 3.5], [1] * 4)
    assert loss_watch([1.5, 3, 2.5, 4], [1] * 4)
    assert loss_watch([3, 2.5], [1, math.inf])

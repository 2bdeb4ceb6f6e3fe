import pytest

from corechecker.checks import op_checks
from eval import op_trials
from eval.op_faults import OP_EXPERIMENTS, OP_FAULTS
from eval.op_trials import OpTrials
from eval.plan import Key

SHARING = [name for name, fault in OP_FAULTS.items() if fault.setup == "default"]


def test_every_one_off_flip_is_found_and_the_model_is_left_as_it_was(campaign):
    before = campaign.run(Key("steps", "sign", 0))
    for name, fault in OP_FAULTS.items():
        trial = campaign.run(Key("one-off", name, 0))
        assert (trial.changed, trial.named, trial.stray_findings) == (True, [], 0), name
        assert trial.site.split()[0] in fault.ops
        if fault.deterministic:
            check = "recompute" if fault.setup == "checkpointed" else "twin"
            assert (trial.steps_to_detection, trial.first_check) == (1, check), name
            assert trial.exact or check == "recompute"
    assert campaign.run(Key("steps", "sign", 0)) == before


def test_faults_that_share_a_run_get_no_credit_for_each_other(campaign, monkeypatch):
    twin = op_checks.OpChecks._twin

    def blind_to_sums(self, site, *rest):
        return (site.run(), False) if site.op == "sum" else twin(self, site, *rest)

    monkeypatch.setattr(op_checks.OpChecks, "_twin", blind_to_sums)
    missed, found = (campaign.run(Key("one-off", name, 1)) for name in ("reduction", "norm"))
    assert (missed.changed, missed.found, found.found) == (True, False, True)


def test_a_finding_in_a_healthy_op_is_counted(campaign, monkeypatch):
    dispute = op_checks.Dispute
    monkeypatch.setattr(op_checks, "Dispute", lambda op, *rest: dispute("tanh", *rest))
    trial = campaign.run(Key("one-off", "vendor-gemm", 1))
    assert (trial.found, trial.stray_findings) == (False, 1)


def test_an_exactly_repeating_flip_is_scored_as_missed_in_any_order(campaign, subject):
    trials = [campaign.run(Key("repeating", name, 0)) for name in ("activation", "norm")]
    assert [(trial.changed, trial.found) for trial in trials] == [(True, False)] * 2
    assert OpTrials(subject).run("repeating", "norm", 0) == trials[1]


def test_a_recurring_flip_waits_for_its_turn(campaign, monkeypatch):
    options = op_trials._options
    monkeypatch.setattr(op_trials, "_options", lambda setup: {**options(setup), "twins": 0.25})
    monkeypatch.setitem(OP_EXPERIMENTS, "recurring", SHARING[:5])
    monkeypatch.setattr(op_trials, "RECURRING_STEPS", 4)
    trials = [campaign.run(Key("recurring", name, 0)) for name in SHARING[:5]]
    assert all(trial.steps_to_detection == trial.steps for trial in trials)
    assert len({trial.steps for trial in trials}) > 1


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, fault in OP_FAULTS.items() if fault.deterministic])
def test_at_the_default_every_recurring_flip_is_found(campaign, name):
    assert campaign.run(Key("recurring", name, 1)).found

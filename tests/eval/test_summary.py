import pytest

from eval import summary
from eval.targets import assess
from eval.trial import Trial


def trial(experiment="replay", fault="sign", found=True, **fields):
    fields = {"planted": [7], "named": [7] if found else [], "changed": True} | fields
    return Trial(
        experiment=experiment, fault=fault, number=0, detected={"corechecker": found}, **fields
    )


def status(trials, words, tiny=False):
    (target,) = (target for target in assess(trials, tiny=tiny) if words in target.text)
    return target.status


def test_intervals_match_the_tables():
    some, none = summary.rate([True] * 8 + [False] * 2), summary.rate([False] * 1000)
    assert (some.low, some.high) == pytest.approx((0.4439, 0.9748), abs=1e-4)
    assert (none.low, none.high) == pytest.approx((0, 1 - 0.025 ** (1 / 1000)))
    assert summary.mean([1, 2, None, 3]).margin == pytest.approx(4.303 / 3**0.5, abs=1e-3)
    assert summary.mean([None]) is None


def test_faults_that_changed_nothing_are_counted_apart():
    harmless = trial(changed=False, found=False, named=[9])
    (group,) = summary.groups([trial(), trial(found=False), harmless])
    assert (group.trials, group.changed) == (3, 2)
    assert (group.detected["corechecker"].count, group.detected["corechecker"].of) == (1, 2)
    assert (group.healthy_sm_named.count, group.healthy_sm_named.of) == (1, 3)


def test_a_trial_that_a_method_declined_is_no_miss_of_its_own():
    trials = [trial(), trial(found=False), trial(declined=["sdcguard"])]
    for each, found in zip(trials, (True, True, False), strict=True):
        each.detected["sdcguard"] = found
    (group,) = summary.groups(trials)
    shares = {name: (each.count, each.of) for name, each in group.detected.items()}
    assert shares == {"corechecker": (1, 2), "sdcguard": (2, 2)}
    assert (group.found.count, group.found.of) == (2, 3)


def test_a_loss_that_is_not_finite_is_not_averaged_away():
    losses = {"healthy": [1.0, 3.0], "faulty": [1.0, None], "protected": [1.5, 3.5]}
    _, faulty, protected = summary.held_out([trial("training", held_out=losses)])
    assert faulty.loss is faulty.over_healthy is None
    assert protected.over_healthy == summary.Mean(0.5, 0, 2)


def test_a_target_is_met_only_with_enough_trials():
    others = [trial(), trial("element", "1")]
    assert status([trial("onset")] * 4999 + others, "No healthy SM") == "too few trials"
    assert status([trial("onset")] * 5000, "No healthy SM") == "met"
    assert status([trial(named=[7, 8])], "No healthy SM", tiny=True) == "missed"
    healthy = {"fault": "no-fault", "planted": [], "named": []}
    assert status([trial(found=False, tile_rows=10**7, **healthy)], "No finding") == "met"
    assert status([trial(tile_rows=10, **healthy)], "No finding") == "missed"
    assert status([trial(problem="no witnesses")], "verdict") == "missed"


def test_a_flip_that_no_twin_can_be_sure_of_is_reported_apart():
    def flip(experiment, fault, found, **fields):
        return trial(experiment, fault, found, planted=[], named=[], **fields)

    found = [flip("one-off", "norm", True), flip("one-off", "attention-backward", False)]
    assert status([*found, flip("repeating", "norm", False)], "one-off") == "met"
    assert status([*found, flip("one-off", "saved", False)], "one-off") == "missed"
    assert status([flip("recurring", "copy", False)], "recurs") == "missed"
    assert status([flip("repeating", "norm", False)], "repeats exactly") == "no target"
    assert status([flip("one-off", "norm", True, stray_findings=1)], "without a fault") == "missed"
    assert status(found * 2500, "No healthy SM") == "too few trials"


def test_misses_are_reported():
    hit, miss = (trial(found=found, gemms_over_limit=2) for found in (True, False))
    assert status([hit] * 99 + [miss], "right SM in 99%") == "met"
    assert status([hit] * 20 + [miss], "right SM in 99%") == "too few trials"
    assert status([hit] * 90 + [miss] * 10, "right SM in 99%") == "missed"
    late = [trial("steps", "original", steps_to_naming=steps) for steps in (1, 1, 2)]
    assert status(late, "original") == "missed"
    assert status(late, "original", tiny=True) == "no target"
    assert status([trial("steps", "store", found=False)], "A persistent") == "missed"


def test_the_onset_targets_count_what_they_say():
    hit, miss = (trial("onset", found=found, gemms_over_limit=1) for found in (True, False))
    apart = [
        trial("onset", "once", False, gemms_over_limit=1),
        trial("onset", "sign", False),
        trial("replay", "mix", False, gemms_over_limit=1),
        trial("onset", "mix", False, changed=False),
    ]
    assert status([hit] * 99 + [miss, *apart], "next checked step") == "met"
    assert status([hit] * 90 + [miss] * 10, "next checked step") == "missed"
    assert status([trial("onset", "mix"), *apart], "realistic mix") == "met"
    assert status([trial("onset", "mix", False)] * 2, "realistic mix") == "missed"

"""A bounded sample of findings keeps what matters."""

import hypothesis.strategies as st
import pytest
from hypothesis import given

from corechecker import Finding
from corechecker.record.findings import count
from corechecker.runtime import consensus, observations
from corechecker.runtime.observations import Incident, News, Observations, merge, publish

NAMED = {"a": [1], "b": [2]}


def finding(step, device, sm, outcome):
    place = {"host": "h", "rank": 0, "layer": None, "phase": "forward", "op": "mm"}
    return Incident(
        Finding(step=step, device=device, sm=None, outcome=outcome, check="checksum", **place), sm
    )


KINDS = st.tuples(
    st.sampled_from("abc"), st.integers(0, 131), st.sampled_from(["repaired", "unresolved"])
)


@given(st.lists(st.lists(KINDS, max_size=6), min_size=1, max_size=5), st.integers(1, 30))
def test_every_device_named_sm_and_outcome_outlasts_a_flood(steps, repeats):
    everything, known = [], News()
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(observations, "MOST_FINDINGS", 10)
        for step, kinds in enumerate(steps):
            found = [finding(step, *kind) for kind in kinds for _ in range(repeats)]
            everything += found
            known = merge([known, Observations(step=step, incidents=found, named=NAMED).news()])

    def kinds_of(findings):
        named = publish(findings, NAMED)
        return {(f.device, f.sm) for f in named}, {(f.device, f.outcome) for f in named}

    assert len(known.incidents) == min(10, len(everything))
    assert kinds_of(known.incidents) == kinds_of(everything)
    assert known.incidents[:1] == everything[:1]
    assert (known.total, known.totals) == (len(everything), count(publish(everything, NAMED)))


def test_a_name_can_be_withdrawn_but_not_a_conviction():
    first = News(named={"a": [1, 2]}, convicted={"a": [1]})
    assert merge([first, News(named={"a": []})]).named == {"a": [1]}


def test_of_16384_ranks_with_news_few_speak_and_each_topic_is_heard():
    masks = [0b1000] * 16384
    masks[9000], masks[16383] = 0b0001, 0b0010
    speakers = consensus.speakers([100] * 16384, masks)
    assert speakers == [*range(consensus.MOST_SPEAKERS - 2), 9000, 16383]

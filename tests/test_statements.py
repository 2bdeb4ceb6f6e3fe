"""A bounded sample of findings keeps what matters."""

import hypothesis.strategies as st
import pytest
from hypothesis import given

from corechecker import Finding, agreement
from corechecker.records import statements
from corechecker.records.findings import count
from corechecker.records.statements import Statement, naming

NAMED = {"a": [1], "b": [2]}


def finding(step, device, sm, outcome):
    place = {"host": "h", "rank": 0, "layer": None, "phase": "forward", "op": "mm"}
    return Finding(step=step, device=device, sm=sm, outcome=outcome, check="checksum", **place)


KINDS = st.tuples(
    st.sampled_from("abc"), st.integers(0, 131), st.sampled_from(["repaired", "unresolved"])
)


@given(st.lists(st.lists(KINDS, max_size=6), min_size=1, max_size=5), st.integers(1, 30))
def test_every_device_named_sm_and_outcome_outlasts_a_flood(steps, repeats):
    everything, known = [], Statement()
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(statements, "MOST_FINDINGS", 10)
        for step, kinds in enumerate(steps):
            found = [finding(step, *kind) for kind in kinds for _ in range(repeats)]
            everything += found
            known = Statement.merge([known, Statement.of(found, NAMED, {}, [])])

    def kinds_of(findings):
        named = naming(findings, NAMED)
        return {(f.device, f.sm) for f in named}, {(f.device, f.outcome) for f in named}

    assert len(known.findings) == min(10, len(everything))
    assert kinds_of(known.findings) == kinds_of(everything)
    assert known.findings[:1] == everything[:1]
    assert (known.total, known.totals) == (len(everything), count(everything))


def test_a_name_can_be_withdrawn_but_not_a_conviction():
    first = Statement.of([], {"a": [1, 2]}, {"a": [1]}, [])
    assert Statement.merge([first, Statement.of([], {"a": []}, {}, [])]).named == {"a": [1]}


def test_of_16384_ranks_with_news_few_speak_and_each_topic_is_heard():
    masks = [0b1000] * 16384
    masks[9000], masks[16383] = 0b0001, 0b0010
    speakers = agreement.speakers([100] * 16384, masks)
    assert speakers == [*range(agreement.MOST_SPEAKERS - 2), 9000, 16383]

"""Which op sites get a twin in which checked step."""

from hypothesis import given
from hypothesis import strategies as st

from corechecker.checks.rota import Rota


@given(
    st.dictionaries(
        st.sampled_from(["mul", "add", "silu", "attention"]),
        st.lists(st.floats(1e-5, 1e-3), min_size=1, max_size=60),
        min_size=1,
    ),
    st.sampled_from([0.01, 0.1, 0.4, 1.0]),
)
def test_every_site_has_one_turn_in_each_cycle(costs, share):
    rota, turns = Rota(share), {}
    assert 1 / rota.cycle <= share
    for step in range(2 * rota.cycle):
        rota.advance()
        spent = 0
        for op in costs if rota.is_census else rota.ops_due():
            for ordinal, cost in enumerate(costs[op]):
                if rota.is_due(op, ordinal):
                    turns.setdefault((op, ordinal), []).append(step)
                    spent += cost
        if rota.is_census:
            rota.learn(costs)
        else:
            assert spent <= sum(map(sum, costs.values())) / (rota.cycle - 1) + 1e-3
    assert len(turns) == sum(map(len, costs.values()))
    assert all(second - first == rota.cycle for first, second in turns.values())


def test_twins_that_would_cost_too_much_take_more_cycles_but_each_op_keeps_its_turn():
    costs, rota, turns = {"mul": [1.0] * 250, "silu": [2.0]}, Rota(0.1), []
    rota.learn(costs, step=100.0)
    for step in range(30):
        rota.advance()
        for op in costs if rota.is_census else rota.ops_due():
            turns += [(step, op, i) for i in range(len(costs[op])) if rota.is_due(op, i)]
    assert len({turn[1:] for turn in turns}) == 251
    assert sum(costs[op][i] for _, op, i in turns) <= 0.1 * 30 * 100
    assert [step // 10 for step, op, _ in turns if op == "silu"] == [0, 1, 2]

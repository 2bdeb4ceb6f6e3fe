"""``--version``, and the fields of ``--inject``."""

import dataclasses
import json

import pytest
import torch

import corechecker
from corechecker.cli.usage import UsageError, parse_fault
from corechecker.datatypes.fault import Fault, fault_of
from tests.recovery.support import command

IN_A_GEMM = (
    "sm=3,kind=offset,bit=5,bits=2,size=0.5,site=output,rows=2,columns=3,run=4,period=8,rate=0.5,"
    "strikes=6,onset=7,magnitudes=1e-3:inf,dtype=bf16,phase=Backward,seed=9,rank=1,unit=bf16"
)
IN_AN_OP = "op=triton::Add,call=2,repeats=true"


def test_version():
    assert command("--version")[:2] == (0, f"corechecker {corechecker.__version__}\n")


def test_inject_takes_every_field_and_each_survives_the_launcher():
    given = parse_fault(IN_A_GEMM), parse_fault(IN_AN_OP)
    assert {*given[0], *given[1]} == {each.name for each in dataclasses.fields(Fault)}
    gemm, op = (fault_of(json.loads(json.dumps(fields))) for fields in given)
    assert (gemm.dtype, gemm.magnitudes) == (torch.bfloat16, (1e-3, float("inf")))
    assert (gemm.phase, gemm.period) == ("backward", 8)
    assert op == Fault(op="triton::Add", call=2, repeats=True)
    for fields in given:  # as the launcher gives them to its scan
        assert parse_fault(",".join(f"{name}={value}" for name, value in fields.items())) == fields


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("sm=1,dtype=int8", "bf16, fp16 or fp32"),
        ("sm=1,magnitudes=3", "LOW:HIGH"),
        ("sm=1,magnitudes=3:2", "magnitudes must be"),
        ("op=silu,repeats=2", "true or false"),
        ("op=nothing", "op must be"),
    ],
)
def test_a_bad_field_is_explained(text, complaint):
    with pytest.raises(UsageError, match=complaint):
        parse_fault(text)


def test_the_self_test_refuses_a_fault_that_it_would_never_meet():
    status, _, errors = command("selftest", "--device=simulated", "--inject=op=silu")
    assert (status, "only GEMMs" in errors) == (2, True)

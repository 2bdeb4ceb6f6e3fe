"""The scan's probes and its vote."""

import dataclasses

import numpy as np
import pytest
import torch

from corechecker.datatypes.fault import UNITS, Fault, arm
from corechecker.datatypes.probes import LAPS, OPERATIONS, SIDE, STIR
from corechecker.devices.simulated.device import SimulatedDevice
from corechecker.diagnostics.probe_values import draw, reference
from corechecker.diagnostics.probers import prober_for
from corechecker.diagnostics.scan import MOST_LAUNCHES, Scanner, one_pass
from corechecker.kernels import probes


def probe_of(unit, values="near one"):
    return draw(unit, OPERATIONS[unit][-1], values, 0)


def scan(device, unit, *faults, meddle=None):
    scanner = Scanner(device, arm(*faults))
    if unit not in scanner.prober.units:
        pytest.skip(f"this GPU has no {unit}")
    if meddle:
        poll = scanner.prober.poll
        scanner.prober.poll = lambda *arguments: meddle(poll(*arguments))
    scanner.examine(probe_of(unit))
    return scanner


def kinds(result):
    return {(symptom.kind, symptom.sm) for symptom in result.symptoms}


def in_torch(probe):
    """A probe's result, for the simulated device, which itself gives only the reference."""
    unit, name, words = probe.unit, probe.operation, probe.words
    if unit in ("integer", "shuffle", "shared"):
        a, b, c = words.numpy().view(np.uint32).astype(object)  # Python's own integers
        folded = 0
        for lap in range(LAPS if unit == "shared" else 0):
            folded = stirred(folded ^ (a, b, c)[lap % 3])
        results = {
            "multiply-add": a * b + c,
            "high product": a * b >> 32,
            "shifts": a << b % 32 ^ c >> a % 32,
            "logic": (c ^ a & (b ^ c)) - np.minimum(b, c),
            "prefix sum": a.cumsum(1),
            "suffix sum": a.sum(1, keepdims=True) - a.cumsum(1) + a,
            "round trip": folded,
        }
        return torch.from_numpy((results[name] % 2**32).astype(np.uint32).view(np.int32))
    a, b, c = words.view(torch.float32)
    if unit == "fp64":
        high = words.long() << 32
        a, b, c = (high | stirred(words.long() % 2**32)).view(torch.float64)
        a, b = high.view(torch.float64)[:2] if name == "fma" else (a, b)
    results = {"product": a @ b, "multiply": a * b, "add": a + b, "fma": a * b + c, "divide": a / b}
    result = results[name] if name in results else getattr(torch, name)(a)
    bits = result.view(torch.int64 if unit == "fp64" else torch.int32)
    return (bits ^ bits >> 32).int() if unit == "fp64" else bits


def stirred(words):
    words = words * STIR % 2**32
    return words ^ words >> 15


def test_healthy_hardware_meets_the_reference_on_every_probe(device):
    prober = prober_for(device)
    for probe in one_pass(0):
        if probe.unit in prober.units:
            poll = prober.poll(probe, ())
            assert len({reading.digest for reading in poll.readings}) == 1
            result = in_torch(probe) if isinstance(device, SimulatedDevice) else poll.result(0)
            assert not reference(probe).refutes(result), (probe.unit, probe.name)


@pytest.mark.parametrize("unit", UNITS)
def test_the_last_bit_of_one_result_names_the_sm_and_the_unit(device, unit):
    sm, other = device.sms[2], UNITS[UNITS.index(unit) - 1]
    result = scan(device, unit, Fault(sm=sm, unit=unit, bit=0), Fault(sm=device.sms[0], unit=other))
    assert (result.faulty, result.problems) == ({sm: [unit]}, [])
    assert kinds(result) == {("outvoted", sm)}


def test_one_dissent_is_corruption_but_names_no_sm(device):
    result = scan(device, "fp32", Fault(sm=device.sms[1], unit="fp32", strikes=1))
    assert (result.faulty, kinds(result)) == ({}, {("outvoted", None)})


def test_a_fault_that_all_sms_share_is_found_by_the_cpu(device):
    everywhere = {"unit": "fp32", "kind": "relative", "size": 1e-5, "rows": SIDE, "run": SIDE}
    result = scan(device, "fp32", *(Fault(sm=sm, **everywhere) for sm in device.sms))
    assert kinds(result) == {("common", None)}
    assert result.symptoms[0].error == pytest.approx(1e-5, rel=0.05)


@pytest.mark.parametrize("share", [0.5, 1])
def test_many_dissenters_name_nobody(device, share):
    sms = device.sms[: int(share * len(device.sms))]
    result = scan(device, "integer", *(Fault(sm=sm, unit="integer") for sm in sms))
    assert kinds(result) == {("scattered", None)}


def test_an_sm_that_is_never_reached_is_a_problem(device):
    def without_one(poll):
        others = [reading for reading in poll.readings if reading.sm != device.sms[1]]
        return dataclasses.replace(poll, readings=others)

    result = scan(device, "integer", meddle=without_one)
    assert (result.unreached, result.symptoms) == ([device.sms[1]], [])
    assert "not reached" in result.problems[0]


def test_a_lone_latecomer_is_held_to_the_earlier_majority(device):
    sm, launches = device.sms[1], iter(range(100))

    def late(poll):
        alone = next(launches) > 0
        return dataclasses.replace(
            poll, readings=[r for r in poll.readings if (r.sm == sm) == alone]
        )

    result = scan(device, "bf16", Fault(sm=sm, bit=0), meddle=late)
    assert (result.faulty, result.problems) == ({sm: ["bf16"]}, [])


def test_a_flip_in_a_stored_result_names_no_sm(device):
    def flipped(poll):
        hit = {r.block for r in poll.readings if r.sm == poll.readings[0].sm}
        return dataclasses.replace(poll, result=lambda block: poll.result(block) ^ (block in hit))

    assert kinds(scan(device, "fp32", meddle=flipped)) == {("memory", None)}


@pytest.mark.on("emulator")
@pytest.mark.parametrize("target", ["operand", "sm", "digest"])
def test_a_flip_in_memory_names_no_sm_though_it_always_meets_the_same(device, monkeypatch, target):
    """In every launch, and for the block on SM 3."""
    kernel = probes.unit_kernel

    def launch_then_flip(operands, results, readings, *rest, **options):
        kernel[(readings.shape[1],)](operands, results, readings, *rest, **options)
        block = readings[0, :, probes.FIRST_SM.value].tolist().index(3)
        if target == "operand":  # which that block alone has read since
            operands[0, 5, 5] ^= 1 << 22
            readings[:, block, probes.DIGEST.value] ^= 1
        else:
            readings[0, block, slice(2) if target == "sm" else probes.DIGEST.value] ^= 1

    monkeypatch.setattr(probes, "unit_kernel", {(len(device.sms),): launch_then_flip})
    result = scan(device, "fp32")
    assert (result.faulty, kinds(result)) == ({}, {("memory", None)})


def test_a_block_that_moved_is_not_counted(emulator, device):
    """An injected fault's atomic is when it moves."""
    emulator.place(*[[(3, 0) if sm == 3 else sm for sm in device.sms]] * MOST_LAUNCHES)
    result = scan(device, "integer", Fault(sm=3, unit="integer"))
    assert (result.unreached, result.symptoms) == ([3], [])


@pytest.mark.on("emulator")
@pytest.mark.parametrize("unit", ["bf16", "shared"])
def test_an_error_in_any_round_shows_and_two_do_not_cancel(device, monkeypatch, unit):
    monkeypatch.setattr(
        "corechecker.diagnostics.kernel_prober.ROUNDS", 32 if unit == "shared" else 2
    )
    probe, digests, results = probe_of(unit), set(), []
    for often in {"rate": 0}, {"strikes": 1}, {}:
        faults = arm(Fault(sm=0, bit=31, rows=SIDE, run=SIDE, **often))
        poll = prober_for(device).poll(probe, faults)
        (reading,) = (each for each in poll.readings if each.sm == 0)
        digests.add(reading.digest)
        results.append(poll.result(reading.block))
    assert len(digests) == 3
    assert not reference(probe).refutes(results[0])
    assert torch.equal(results[1], results[2])

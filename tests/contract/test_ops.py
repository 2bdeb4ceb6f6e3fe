"""Every intercepted form of every op gives torch's result, through the public interface."""

import pytest
import torch
from torch import nn

import corechecker

pytestmark = pytest.mark.slow_to_emulate


def offsets(torch_device, *ends):
    return torch.tensor(ends, dtype=torch.int32, device=torch_device)


def aliased(r):
    x = r(32, 32)
    return torch.mm(x, x, out=x)


# Each case gets a source of random tensors. The name starts with the op that it must reach.
CASES = {
    "mm": lambda r: r(32, 48) @ r(48, 16),
    "mm out": lambda r: torch.mm(r(32, 48), r(48, 16), out=r(16, 32).T),
    "mm out, to be resized": lambda r: torch.mm(r(32, 48), r(48, 16), out=r(0)),
    "addmm bias": lambda r: nn.functional.linear(r(2, 16, 48), r(16, 48), r(16)),
    "addmm scalars": lambda r: torch.addmm(r(32, 1), r(32, 48), r(48, 16), beta=-2, alpha=0.5),
    "addmm of no dimensions": lambda r: torch.addmm(r(), r(32, 48), r(48, 16)),
    "addmm beta 0": lambda r: torch.addmm(r(32, 16) * torch.nan, r(32, 48), r(48, 16), beta=0),
    "addmm out": lambda r: torch.addmm(r(16), r(32, 48), r(48, 16), out=r(32, 16)),
    "addmm out is the addend": lambda r: torch.addmm(c := r(32, 16), r(32, 48), r(48, 16), out=c),
    "addmm_": lambda r: r(32, 16).addmm_(r(32, 48), r(48, 16), beta=0.5),
    "bmm": lambda r: r(2, 2, 32, 48) @ r(2, 2, 48, 16),
    "bmm out": lambda r: torch.bmm(r(2, 32, 48), r(2, 48, 16), out=r(2, 32, 16)),
    "baddbmm": lambda r: torch.baddbmm(r(32, 16), r(2, 32, 48), r(2, 48, 16), alpha=2),
    "baddbmm out": lambda r: torch.baddbmm(r(16), r(2, 32, 48), r(2, 48, 16), out=r(2, 32, 16)),
    "baddbmm_": lambda r: r(2, 32, 16).baddbmm_(r(2, 32, 48), r(2, 48, 16), beta=2),
    "_grouped_mm rows": lambda r: torch._grouped_mm(
        r(48, 32), r(3, 16, 32).mT, offsets(r(1).device, 16, 16, 48)
    ),
    "_grouped_mm columns": lambda r: torch._grouped_mm(
        r(2, 16, 32), r(48, 32).T, offsets(r(1).device, 16, 48)
    ),
    "_grouped_mm depth": lambda r: torch._grouped_mm(
        r(48, 16).T, r(48, 32), offsets(r(1).device, 16, 48)
    ),
    "_grouped_mm batched": lambda r: torch._grouped_mm(r(2, 16, 32), r(2, 16, 32).mT),
}


def source(torch_device, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(torch_device, dtype)


def checked(function, *args):
    """The result and the report of one step in which every tile is replayed."""
    with corechecker.protect(nn.Identity()) as checker, pytest.MonkeyPatch.context() as patches:
        patches.setattr(
            "corechecker.devices.base.Device.choose_audit", lambda self, tiles: range(tiles)
        )
        with checker.step():
            result = function(*args)
        return result, checker.report()


@pytest.mark.parametrize("name", CASES)
def test_op(torch_device, name):
    expected = CASES[name](source(torch_device))
    result, report = checked(CASES[name], source(torch_device))
    torch.testing.assert_close(result, expected, check_stride=True, rtol=2**-6, atol=2**-5)
    assert (report.gemms_checked, report.unchecked, report.findings) == (1, {}, [])
    assert report.tiles_replayed > 0
    assert report.simulated == (torch_device.type == "cpu")


def test_an_output_that_is_also_an_operand(torch_device):
    x = source(torch_device)(32, 32)
    result, report = checked(aliased, source(torch_device))
    torch.testing.assert_close(result, x @ x)
    assert report.findings == []


def test_in_place_and_out_forms_return_their_argument(torch_device):
    r = source(torch_device)
    c = r(32, 16)
    assert checked(c.addmm_, r(32, 48), r(48, 16))[0] is c
    assert checked(lambda: torch.mm(r(32, 48), r(48, 16), out=c))[0] is c


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_modes_without_gradients(torch_device, mode):
    r = source(torch_device)
    with corechecker.protect(nn.Identity()) as checker:
        with checker.step(), mode():
            r(32, 48) @ r(48, 16)
        with checker.step():
            r(32, 48) @ r(48, 16)
    assert checker.report().gemms_checked == 2


def test_autocast_does_not_reach_into_the_check(torch_device):
    r = source(torch_device, torch.float32)
    a, b, out = r(32, 48), r(48, 16), r(32, 16)
    with torch.autocast(torch_device.type, torch.bfloat16):
        _, report = checked(lambda: torch.mm(a, b, out=out))  # out= forms are not autocast
    torch.testing.assert_close(out, a @ b)
    assert report.findings == []

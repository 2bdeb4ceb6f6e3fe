"""Reads a compiled kernel's machine code, and says what is wrong with it."""

import collections
import functools
import itertools
import re
import subprocess
import tempfile
from dataclasses import dataclass

import triton

from corechecker.datatypes.tiling import Tiling, shared_memory

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/(.*);")
_JUMP = re.compile(r"\bBRA\b.* 0x(\w+)")

MOST_BETWEEN_TILES = 550, 6
"""Instructions and barriers of the fused product, in bf16."""

BIAS_INSTRUCTIONS, FP16_INSTRUCTIONS = 350, 400
"""How many more it may have with a bias, and in fp16, where a rounding takes longer to check."""


@dataclass(frozen=True)
class Binary:
    """A kernel as it would have been launched."""

    name: str
    shared_memory: int
    cubin: bytes

    @functools.cached_property
    def sass(self) -> str:
        return self._dump("-sass")

    def registers_and_stack(self) -> tuple[int, int]:
        """A stack, in bytes for each thread, means that registers were spilled."""
        usage = re.search(r"REG:(\d+) STACK:(\d+)", self._dump("-res-usage"))
        assert usage is not None
        return int(usage[1]), int(usage[2])

    def between_tiles(self) -> tuple[int, int]:
        """The instructions and barriers that the fused product's multiplier runs for each tile.

        That is the shortest way around its loop over tiles through every dot and TMA store, less
        the loop over K. So it leaves out the branches for audits and injected faults.
        """
        code = dict(self._code())
        stops = [at for at, text in code.items() if re.search("GMMA|UTMASTG", text)]
        ways = (_way(code, *ends) for ends in itertools.pairwise([*stops, stops[0]]))
        step = min((set(_way(code, at, at)) for at in stops), key=len)
        texts = [code[at] for way in ways for at in way if at not in step]
        return len(texts), sum("BAR.SYNC" in text for text in texts)

    def loads_ahead(self) -> bool:
        """Whether copies of the operands start before the loop does."""
        start = self._loop_of_dots()[0][0]
        return any(at < start and re.search("UTMALDG|LDGSTS", text) for at, text in self._code())

    def _code(self) -> list[tuple[int, str]]:
        return [(int(at, 16), text) for at, text in _INSTRUCTION.findall(self.sass)]

    def _loop_of_dots(self) -> list[tuple[int, str]]:
        code = self._code()
        jumps = ((at, _JUMP.search(text)) for at, text in code)
        loops = ([x for x in code if int(to[1], 16) <= x[0] <= at] for at, to in jumps if to)
        return min((each for each in loops if any("MMA" in text for _, text in each)), key=len)

    def leaves_register_operand_in_flight(self) -> bool:
        """Whether a wgmma that reads A from registers outlasts a wait, or the turn of its loop.

        The next turn may then overwrite those registers under it: triton-lang/triton issue 9433.
        """
        in_flight = False
        for address, instruction in _INSTRUCTION.findall(self.sass):
            jump = _JUMP.search(instruction)
            if re.search(r"GMMA\S* R\d+, R\d+", instruction):
                in_flight = True
            elif "WARPGROUP.DEPBAR.LE gsb0, 0x0" in instruction:
                in_flight = False
            elif in_flight and (
                "WARPGROUP.DEPBAR" in instruction or (jump and int(jump[1], 16) < int(address, 16))
            ):
                return True
        return False

    def _dump(self, flag: str) -> str:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.cubin)
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
            return subprocess.run(command, capture_output=True, check=True, text=True).stdout


def _way(code: dict[int, str], start: int, goal: int) -> list[int]:
    """The fewest instructions that lead from one to another, or none."""
    came_from, queue = {}, collections.deque([start])
    while queue and goal not in came_from:
        text = code[at := queue.popleft()].strip()
        jump = _JUMP.search(text)
        leaves = re.match(r"(BRA(\.U)? 0x|EXIT|BRX|RET)", text)
        for successor in ([int(jump[1], 16)] if jump else []) + ([] if leaves else [at + 16]):
            if successor in code and successor not in came_from:
                came_from[successor] = at
                queue.append(successor)
    way = [goal] if goal in came_from else []
    while way and came_from[way[-1]] != start:
        way.append(came_from[way[-1]])
    return way


def flaws(product: Binary, tiling: Tiling, *, has_bias: bool = False) -> list[str]:
    """What is wrong with a 16-bit product kernel for sm_90."""
    sass = product.sass
    stage = 2 * (tiling.block_m + tiling.block_n) * tiling.block_k
    loads_ahead = (tiling.fused or product.loads_ahead()) and product.shared_memory >= 2 * stage
    dots_overlap = re.search(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x[1-9]", sass)
    found = {
        "spills": product.registers_and_stack()[1] > 0,
        "lacks HGMMA": "HGMMA" not in sass,
        "not pipelined": not (loads_ahead and dots_overlap),
        "exceeds shared memory": product.shared_memory * tiling.resident > shared_memory(90),
    }
    if tiling.fused:
        instructions, barriers = MOST_BETWEEN_TILES
        instructions += BIAS_INSTRUCTIONS * has_bias + FP16_INSTRUCTIONS * (".BF16" not in sass)
        bounds = {"instructions": instructions, "barriers": barriers}
        for (name, most), count in zip(bounds.items(), product.between_tiles(), strict=True):
            found[f"over {most} {name} between tiles"] = count > most
    return [flaw for flaw, present in found.items() if present]


def expect_flaws(expect: Binary) -> list[str]:
    """What is wrong with a bf16 kernel for the expected sums."""
    found = {
        "spills": expect.registers_and_stack()[1] > 0,
        # Its loop waits for the oldest copies only, and leaves later ones in flight.
        "not pipelined": not re.search(r"DEPBAR\.LE SB\d, 0x[1-9]", expect.sass),
    }
    return [flaw for flaw, present in found.items() if present]

"""Reads a kernel's PTX into a flat list of instructions over numbered registers."""

import re
from dataclasses import dataclass

SPECIAL_REGISTERS = ["%tid.x", "%ctaid.x", "%nctaid.x", "%smid", "%nsmid"]
"""In the order of ``Special`` in gpu/machine.h."""

FIXED_VALUES = {"global_smem": 0, "%ctaid.y": 0, "%ctaid.z": 0, "%nctaid.y": 1, "%nctaid.z": 1}
"""Shared memory is one array, and grids have one dimension."""

IGNORED_MODIFIERS = re.compile(r"::cta|::cluster|\.(gpu|ca|cg|volatile|uni)\b")
"""They choose caches and scopes, and the emulator has one memory."""

WITHOUT_RESULTS = ("st", "red.", "cp.", "tensormap", "mbarrier.in", "wgmma", "br", "bar", "fence")
"""These read their first operand, or have none."""

_PARAMETER = re.compile(r"\.param \.[ubf](\d+) (\.ptr )?.*?(\w+),?$", re.MULTILINE)
_MAXNREG = re.compile(r"\.maxnreg (\d+)")
_STATEMENT = re.compile(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", re.DOTALL)
_ADDRESS = re.compile(r"\[\s*([^\s\],+]+)\s*(?:\+\s*(-?\w+)\s*)?\]")
_NAME = re.compile(r"[^\s,{}\[\]|]+")
_TABLE = re.compile(r"(\S+):\s*\.branchtargets([^;]*);")
_LABEL = re.compile(r"([$\w]+):(?!:)")


class UnknownInstructionError(NotImplementedError):
    pass


@dataclass
class Instruction:
    text: str
    source: tuple[str, int]  # the file and line that it was compiled from
    name: str  # as gpu/ defines it
    operands: list[str]  # an address is two: its base and its offset
    results: list[str]  # the operands that it overwrites in all lanes
    guard: str | None
    negated: bool


class Kernel:
    """A slot is a register's number, or ``~index`` into the parameters and then the constants."""

    def __init__(self, ptx: str) -> None:
        header, _, body = ptx.partition("\n{\n")
        self.threads = int(re.findall(r"\.reqntid (\d+)", header)[0])
        self.register_limit = int(limit[1]) if (limit := _MAXNREG.search(header)) else 0
        declared = _PARAMETER.findall(header)
        self.parameters = [(int(bits) // 8, bool(pointer)) for bits, pointer, _ in declared]
        """The bytes of each, and whether it is a pointer."""

        self._parameter_slots = {name: ~i for i, (_, _, name) in enumerate(declared)}
        self.constants: dict[int, int] = {}
        self.instructions, self._labels = _parse(body)
        self._registers, self.register_count = self._allocate()

    def slot(self, name: str) -> int:
        if (slot := self._registers.get(name, self._parameter_slots.get(name))) is not None:
            return slot
        index = self.constants.setdefault(self._value(name) % 2**64, len(self.constants))
        return ~(len(self.parameters) + index)

    def _value(self, name: str) -> int:
        if name in self._labels:
            return self._labels[name]
        if name in FIXED_VALUES:
            return FIXED_VALUES[name]
        return int(name[2:], 16) if name[:2] in ("0f", "0d") else int(name.removesuffix("U"), 0)

    def _is_register(self, name: str) -> bool:
        known = name in self._labels or name in self._parameter_slots or name in FIXED_VALUES
        return not (known or name[0] in "-0123456789")

    def _allocate(self) -> tuple[dict[str, int], int]:
        """PTX has thousands of registers. Those that live between two labels share their slots."""
        used = [
            [
                name
                for name in dict.fromkeys([*i.operands, i.guard])
                if name and self._is_register(name)
            ]
            for i in self.instructions
        ]
        jumps = (i for i in self.instructions if i.name.startswith("br"))
        targets = {self._labels.get(name) for jump in jumps for name in jump.operands}
        born_in: dict[str, int] = {}
        last_use, lasting, stretch = {}, set(), 0
        for index, (instruction, names) in enumerate(zip(self.instructions, used, strict=True)):
            stretch += index in targets
            for name in names:
                if name not in born_in and name not in instruction.results:
                    lasting.add(name)
                if born_in.setdefault(name, stretch) != stretch:
                    lasting.add(name)
                last_use[name] = index
        special = {name for name in lasting if re.match(r"%(?!(p|rs|r|rd)\d+$)", name)}
        if unknown := special.difference(SPECIAL_REGISTERS):
            raise UnknownInstructionError(f"The emulator lacks the register {min(unknown)}.")
        slots = {name: i for i, name in enumerate(SPECIAL_REGISTERS)}
        count = len(slots)
        free: list[int] = []
        for index, names in enumerate(used):
            for name in names:
                if name not in slots and free and name not in lasting:
                    slots[name] = free.pop()
                elif name not in slots:
                    slots[name], count = count, count + 1
            free += [slots[x] for x in names if last_use[x] == index and x not in lasting]
        return slots, count


def _parse(body: str) -> tuple[list[Instruction], dict[str, int]]:
    """The instructions, and the index that each label stands for."""
    tables = dict(_TABLE.findall(body))
    instructions: list[Instruction] = []
    labels, source = {}, ("", 0)
    local_labels = {}  # inline assembly repeats its labels, which it only jumps back to
    for line in _TABLE.sub("", body).splitlines():
        code, _, comment = line.strip().partition("//")
        if code.startswith((".file", ".section")):
            break
        if code.startswith(".loc") and (place := re.match(r" (\S+?):(\d+)", comment)):
            source = place[1], int(place[2])
        for statement in code.split(";"):
            statement = statement.lstrip("{} \t").rstrip()
            if label := _LABEL.match(statement):
                if not label[1].startswith("$"):
                    local_labels[label[1]] = f"${label[1]}{len(instructions)}"
                labels[local_labels.get(label[1], label[1])] = len(instructions)
                statement = statement[label.end() :].lstrip()
            if statement and not statement.startswith("."):
                instruction = _instruction(statement, source, tables)
                instruction.operands = [local_labels.get(x, x) for x in instruction.operands]
                instructions.append(instruction)
    return instructions, labels


def _instruction(text: str, source: tuple[str, int], tables: dict[str, str]) -> Instruction:
    negated, guard, name, rest = _STATEMENT.findall(text)[0]
    name = IGNORED_MODIFIERS.sub("", name)
    if name == "brx.idx":
        index, table = _NAME.findall(rest)
        rest = f"{index}, {tables[table]}"
    elif name.startswith("mov") and "{" in rest:
        name = name.replace("mov", "unpack" if rest.startswith("{") else "pack")
    elif name.startswith("wgmma.mma_async") and rest.count("{") == 2:
        name += ".registers"
    if not name.startswith("ld.param"):
        rest = _ADDRESS.sub(lambda address: f"{address[1]}, {address[2] or 0}", rest)
    operands, results = _NAME.findall(rest), []
    if not guard and not name.startswith(WITHOUT_RESULTS):
        first = _NAME.findall(rest.partition("}" if rest.startswith("{") else ",")[0])
        results = [x for x in first if x not in operands[len(first) :]]
    return Instruction(
        " ".join(text.split()), source, name, operands, results, guard or None, bool(negated)
    )

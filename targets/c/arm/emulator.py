"""Runs a bare Arm program in Unicorn, and measures its instructions, stack and flash."""

import bisect
import io
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from elftools.elf.constants import P_FLAGS
from elftools.elf.elffile import ELFFile
from unicorn import Uc, UcError, arm64_const, arm_const, unicorn_const

from hwexport.errors import TargetError
from hwexport.targets.c.arm.cores import A53, ArmCore

_PAGE = 4096
_RETURN = 0x1000
"""A call ends when it returns to this address."""
_STACK_BYTES = 1 << 20
_STACK_TOP = 0x4000_0000
_HEAP = 0x6000_0000
_HEAP_END = 0xE000_0000
_PAINT = b"\xa5"


class Emulator:
    """One core with a program in its memory, which lasts from call to call.

    Code and constants are read-only, as flash is. Any access outside the program, the stack and
    the pages of the allocated buffers is an error.
    """

    def __init__(self, program: bytes, core: ArmCore) -> None:
        self._core = core
        self._machine = _thumb_machine() if core.is_thumb else _aarch64_machine(core)
        self._machine.mem_map(_RETURN, _PAGE)
        self._machine.mem_map(_STACK_TOP - _STACK_BYTES, _STACK_BYTES)
        self.write(_STACK_TOP - _STACK_BYTES, _PAINT * _STACK_BYTES)
        self._free = _HEAP
        self._margins: list[tuple[int, int]] = []

        elf = ELFFile(io.BytesIO(program))
        table: Any = elf.get_section_by_name(".symtab")
        functions = (x for x in table.iter_symbols() if x["st_info"]["type"] == "STT_FUNC")
        self._functions: dict[str, int] = {x.name: x["st_value"] for x in functions}
        self.flash_bytes = 0
        """The size of the code and the constants."""
        for segment in elf.iter_segments("PT_LOAD"):
            start = segment["p_vaddr"] // _PAGE * _PAGE
            size = _whole_pages(segment["p_vaddr"] + segment["p_memsz"]) - start
            writable = segment["p_flags"] & P_FLAGS.PF_W
            rights = unicorn_const.UC_PROT_ALL ^ (0 if writable else unicorn_const.UC_PROT_WRITE)
            self._machine.mem_map(start, size, rights)
            self.write(segment["p_vaddr"], segment.data())
            self.flash_bytes += segment["p_filesz"]

    def allocate(self, size: int, alignment: int = 16) -> int:
        """The address of a new buffer, which is full of arbitrary bytes and ends with its page."""
        mapped = _whole_pages(size + alignment)
        start = self._free
        self._free += mapped + _PAGE
        if self._free > _HEAP_END:
            raise TargetError("The model needs more than the emulator's 2 GiB of memory.")
        self._machine.mem_map(start, mapped)
        self.write(start, _PAINT * mapped)
        address = (start + mapped - size) // alignment * alignment
        self._margins += (start, address), (address + size, start + mapped)
        return address

    def write(self, address: int, data: bytes) -> None:
        self._machine.mem_write(address, data)

    def read(self, address: int, size: int) -> bytes:
        return bytes(self._machine.mem_read(address, size))

    def call(self, function: str, *arguments: int) -> int:
        """Call a function whose arguments are pointers or words. Gives the word that it returns."""
        if self._core.is_thumb:
            registers = range(arm_const.UC_ARM_REG_R0, arm_const.UC_ARM_REG_R0 + 4)
            stack, link, word = arm_const.UC_ARM_REG_SP, arm_const.UC_ARM_REG_LR, 4
        else:
            registers = range(arm64_const.UC_ARM64_REG_X0, arm64_const.UC_ARM64_REG_X0 + 8)
            stack, link, word = arm64_const.UC_ARM64_REG_SP, arm64_const.UC_ARM64_REG_LR, 8
        for register, value in zip(registers, arguments):
            self._machine.reg_write(register, value)
        stacked = b"".join(x.to_bytes(word, "little") for x in arguments[len(registers) :])
        top = (_STACK_TOP - len(stacked)) // 16 * 16
        self.write(top, stacked)
        self._machine.reg_write(stack, top)
        self._machine.reg_write(link, _RETURN | self._core.is_thumb)
        try:
            self._machine.emu_start(self._functions[function], _RETURN)
        except UcError as error:
            raise TargetError(f"The code faults on a {self._core.name}: {error}.") from None
        if any(self.read(start, stop - start).strip(_PAINT) for start, stop in self._margins):
            raise TargetError(f"The code writes outside its buffers on a {self._core.name}.")
        return int(self._machine.reg_read(registers[0])) & 0xFFFF_FFFF

    @property
    def stack_bytes(self) -> int:
        """The high-water mark of the stack, over all calls so far."""
        used = len(self.read(_STACK_TOP - _STACK_BYTES, _STACK_BYTES).lstrip(_PAINT))
        return -(-used // 8) * 8

    @contextmanager
    def counting(self) -> Iterator[Counter[str]]:
        """Once the block ends, the counter holds the instructions that each function ran in it."""
        blocks = Counter[tuple[int, int]]()

        def enter(_machine: Uc, address: int, size: int, _data: None) -> None:
            blocks[address, size] += 1

        counts = Counter[str]()
        hook = self._machine.hook_add(unicorn_const.UC_HOOK_BLOCK, enter)
        self._machine.ctl_flush_tb()  # code that is translated already would miss the hook
        try:
            yield counts
        finally:
            self._machine.hook_del(hook)
            self._machine.ctl_flush_tb()
        starts, names = zip(*sorted((at & ~1, name) for name, at in self._functions.items()))
        for (address, size), runs in blocks.items():
            if address != _RETURN:
                name = names[bisect.bisect_right(starts, address) - 1]
                counts[name] += runs * self._instructions(self.read(address, size))

    def _instructions(self, code: bytes) -> int:
        if not self._core.is_thumb:
            return len(code) // 4
        count = 0
        at = 0
        while at < len(code):
            at += 4 if code[at + 1] >= 0xE8 else 2  # the first halfword tells the length
            count += 1
        return count


def _whole_pages(size: int) -> int:
    return -(-size // _PAGE) * _PAGE


def _thumb_machine() -> Uc:
    mode = unicorn_const.UC_MODE_THUMB
    return Uc(unicorn_const.UC_ARCH_ARM, mode, arm_const.UC_CPU_ARM_CORTEX_M4)


def _aarch64_machine(core: ArmCore) -> Uc:
    """Unicorn has no Cortex-A76, but a core with every extension that it knows."""
    model = arm64_const.UC_CPU_ARM64_A53 if core == A53 else arm64_const.UC_CPU_ARM64_MAX
    machine = Uc(unicorn_const.UC_ARCH_ARM64, unicorn_const.UC_MODE_ARM, model)
    machine.reg_write(arm64_const.UC_ARM64_REG_CPACR_EL1, 3 << 20)  # enables NEON
    return machine

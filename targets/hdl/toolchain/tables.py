"""Constant tables that a module has several copies of. Each is written once, as a module.

An unrolled function has a table for each element. Written out, those can be most of the file, and
Icarus then compiles for many minutes.
"""

from collections import Counter
from collections.abc import Iterator

from amaranth.hdl import _nir

from hwexport.targets.hdl.toolchain.expressions import literal
from hwexport.targets.hdl.toolchain.netlist import ModuleScope

# Yosys obeys the first attribute that it finds of rom_block, ram_style and rom_style. Vivado reads
# the last two, and Quartus ramstyle and romstyle.
IN_LOGIC = 'rom_block = "logic", rom_style = "distributed", romstyle = "logic"'
"""The plan counts these tables as LUTs. Synthesis would spend a block RAM on each copy."""

_Contents = tuple[int, tuple[int, ...]]
"""How many low bits of a word are read, and the words."""
_PORTS = _nir.AsyncReadPort, _nir.SyncReadPort, _nir.SyncWritePort


class SharedTables:
    """Those of one module, whose name leads theirs."""

    def __init__(self, scope: ModuleScope) -> None:
        cells = scope.cells
        ports = {n: cells[n] for n in scope.module.cells if isinstance(cells[n], _PORTS)}
        uses = Counter(port.memory for port in ports.values())
        self._contents: dict[int, _Contents] = {
            n: (scope.widths[n], tuple(cells[port.memory].init))
            for n, port in ports.items()
            if isinstance(port, _nir.AsyncReadPort)
            and uses[port.memory] == 1
            and cells[port.memory].depth == 1 << len(port.addr)
        }
        self._copies = Counter(self._contents.values())
        self._prefix = "_".join(scope.path)
        self._names: dict[_Contents, str] = {}

    def module_for(self, port: int) -> str | None:
        """The module that stands in for a read port's cell, if any."""
        contents = self._contents.get(port)
        if contents is None or self._copies[contents] < 2:
            return None
        # A user's name never gives two underscores in a row.
        return self._names.setdefault(contents, f"{self._prefix}__table{len(self._names)}")

    def texts(self) -> Iterator[str]:
        """The modules that `module_for` has named."""
        for (width, words), name in self._names.items():
            lines = [
                f"module {name}(",
                f"    input wire [{len(words).bit_length() - 2}:0] address,",
                f"    output wire [{width - 1}:0] data",
                ");",
                f"  (* {IN_LOGIC} *)",
                f"  reg [{width - 1}:0] words[0:{len(words) - 1}];",
                "  initial begin",
                *(f"    words[{n}] = {literal(x, width)};" for n, x in enumerate(words)),
                "  end",
                "  assign data = words[address];",
                "endmodule",
            ]
            yield "\n".join(lines)

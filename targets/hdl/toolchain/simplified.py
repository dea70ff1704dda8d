"""Builds Amaranth's netlist, with common subexpression elimination and constant folding.

Amaranth copies an expression for each of its uses, and has no public netlist, so this follows the
steps of its `build_netlist`.
"""

from typing import Any

from amaranth.hdl import _ir, _nir


def _folded(operator: str, operands: tuple[Any, ...]) -> Any:
    """The nets that an operator gives with no logic, or None."""
    first, *rest = operands
    if operator == "m" and (rest[0] == rest[1] or first[0] <= 1):
        return rest[first[0] == 0]
    if operator == "~" and all(net <= 1 for net in first):
        return [_nir.Net(1 - net) for net in first]
    if operator in ("b", "r|", "r&") and len(first) == 1:
        return first
    if operator in ("b", "r|") and not first:
        return [_nir.Net(0)]
    if operator == "m" and rest == [(1,), (0,)]:
        return first
    if operator in ("&", "|"):
        neutral = int(operator == "&")
        for x, other in operands, operands[::-1]:
            if all(net == neutral for net in x):
                return other
            if all(net == 1 - neutral for net in x):
                return x
    return None


class _SimplifiedNetlist(_nir.Netlist):
    def __init__(self) -> None:
        super().__init__()
        self._replacements: dict[int, Any] = {}

    def resolve_net(self, net: Any) -> Any:
        net = super().resolve_net(net)
        while net in self._replacements:
            net = self._replacements[net]
        return net

    def simplify(self, module: Any) -> None:
        seen: dict[object, Any] = {}
        kept = []
        for index in module.cells:
            cell = self.cells[index]
            if isinstance(cell, _nir.Operator):
                cell.resolve_nets(self)
                own = [_nir.Net.from_cell(index, bit) for bit in range(cell.width)]
                same = _folded(cell.operator, cell.inputs)
                same = same or seen.setdefault((cell.operator, cell.inputs), own)
                if same is not own:
                    self._replacements.update(zip(own, same))
                    continue
            kept.append(index)
        module.cells = kept


def build_netlist(design: Any) -> Any:
    """The netlist of a prepared fragment."""
    netlist = _SimplifiedNetlist()
    _ir._emit_netlist(netlist, design)
    netlist.check_comb_cycles()
    for module in netlist.modules:
        netlist.simplify(module)
    netlist.resolve_all_nets()
    _ir._compute_net_flows(netlist)
    _ir._compute_ports(netlist)
    return netlist

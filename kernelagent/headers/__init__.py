"""CUDA source that a candidate may import and put before its own. Stored candidates rely on what is here."""

import ast
from importlib.resources import files

_WIDTHS = (8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256)


def _wgmma(width: int) -> str:
    """Inline assembly names each register by its number, and C++ has no loop that could write those."""
    count = width // 2
    accumulators = ",".join(f"%{number}" for number in range(count))
    others = ", ".join(f'"%{count + number}"' for number in range(7))
    operands = ", ".join(f"HOPPER_FOUR({first})" for first in range(0, count, 4))
    call = f'HOPPER_WGMMA("{width}", "{accumulators}", {others}, {operands})'
    return f"    if constexpr (COUNT == {count}) {{ {call} }} else\n"


HOPPER = (files(__name__) / "hopper.cuh").read_text("utf-8").replace("    // WIDTHS\n", "".join(map(_wgmma, _WIDTHS)))


def standalone(candidate: str) -> str:
    """The candidate with the header's text in place of its import, so that it runs without kernelagent."""
    if __name__ not in candidate:
        return candidate
    lines = candidate.encode().splitlines(keepends=True)
    imports = [node for node in ast.walk(ast.parse(candidate)) if isinstance(node, ast.ImportFrom)]
    for node in sorted(imports, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        if node.module == __name__:
            names = " = ".join(name.asname or "HOPPER" for name in node.names)
            span = slice(node.lineno - 1, node.end_lineno)
            before, after = lines[span][0][: node.col_offset], lines[span][-1][node.end_col_offset :]
            lines[span] = [before + f'{names} = r"""{HOPPER}"""'.encode() + after]
    return b"".join(lines).decode()

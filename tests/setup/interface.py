"""The header's binary interface as lines of text, and what would break a program built against it.

usage: interface.py > tests/setup/interface.txt    after adding to the header
"""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

HEADER = Path(__file__).resolve().parents[2] / "include/packmul.h"
FROZEN_MACROS = ["PM_VERSION_MAJOR", "PM_MAX_RANK", "PM_WEIGHT_ALIGNMENT"]

Interface = dict[str, str]


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def parts(node: dict[str, Any], kind: str) -> list[dict[str, Any]]:
    return [inner for inner in node.get("inner", []) if inner["kind"] == kind]


def type_of(node: dict[str, Any]) -> str:
    return re.sub(r"\b_Bool\b", "bool", node["type"]["qualType"])


def facts(node: dict[str, Any]) -> Iterator[tuple[str, str | None]]:
    """Each is a line's text, and a C expression for the number at its end if it has one."""
    name, kind = node["name"], node["kind"]
    if kind == "FunctionDecl":
        yield f"function {name}: {type_of(node)}", None
    elif kind == "TypedefDecl":
        yield f"typedef {name}: {type_of(node)}", None
    elif kind == "EnumDecl":
        for constant in parts(node, "EnumConstantDecl"):
            yield f"constant {name}.{constant['name']}: ", constant["name"]
    elif node.get("completeDefinition"):
        yield f"size {name}: ", f"sizeof({name})"
        for field in parts(node, "FieldDecl"):
            member = field["name"]
            yield f"field {name}.{member}: {type_of(field)} at ", f"offsetof({name}, {member})"


def describe(header: Path) -> str:
    tree = json.loads(
        output_of("clang", "-xc", "-fsyntax-only", "-Xclang", "-ast-dump=json", header)
    )
    own = [node for node in tree["inner"] if node.get("name", "").startswith("pm_")]
    found = [fact for node in own for fact in facts(node)]
    found += [(f"constant {macro}: ", macro) for macro in FROZEN_MACROS]
    prints = [
        f'printf("{text}%lld\\n", (long long){number});' if number else f'puts("{text}");'
        for text, number in found
    ]
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "main.c"), Path(folder, "main")
        source.write_text(f"#include <stdio.h>\nint main(void) {{ {' '.join(prints)} }}\n")
        output_of("cc", "-include", header, source, "-o", program)
        return output_of(program)


def parse(text: str) -> Interface:
    return {line.partition(": ")[0]: line.partition(": ")[2] for line in text.splitlines()}


def may_grow(struct: str, old: Interface) -> bool:
    return f"field {struct}.struct_size" in old


def breaks(old: Interface, new: Interface) -> Iterator[str]:
    for key, was in old.items():
        kind, name = key.split()
        now = new.get(key)
        has_grown = now and kind == "size" and may_grow(name, old) and int(now) > int(was)
        if now != was and not has_grown:
            yield f"{key} was {was}, and is {now or 'gone'}"
    for key in new.keys() - old.keys():
        kind, name = key.split()
        struct = name.split(".")[0]
        if kind != "field" or f"size {struct}" not in old:
            continue
        # An old caller's padding may hold anything, and its struct_size covers it.
        if not may_grow(struct, old) or int(new[key].split()[-1]) < int(old[f"size {struct}"]):
            yield f"{key} is not behind the end of a struct that may grow"


if __name__ == "__main__":
    sys.stdout.write(describe(HEADER))

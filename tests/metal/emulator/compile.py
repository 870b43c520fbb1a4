"""The emulator's Metal compiler: from a library's source to a shared object under ASan.

usage: compile.py SOURCE OUTPUT [-O0]

It compiles the source as it is, against the stand-in metal_stdlib. Like Apple's compiler it reads
the attributes, from which it writes each kernel's entry and the tables of abi.h. The exit status
is 1 for a source that is refused, and the reasons go to the standard error.
"""

import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from rules import SourceError, check_rules

HERE = Path(__file__).resolve().parent
CLANG = os.environ.get("FUZZ_CC", "clang")
LANGUAGE = ["-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc", f"-I{HERE}"]
LANGUAGE += ["-Xclang", "-cl-ext=-__opencl_c_fp64,-cl_khr_fp64"]
# Metal 3 is C++14. The attributes are unknown to clang, and checked here.
WARNINGS = ["-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Wc++14-compat", "-Werror"]
WARNINGS += ["-Wno-unknown-attributes", "-Wno-psabi", "-fno-caret-diagnostics"]
CODE = ["-fPIC", "-fno-plt", "-g1", "-mavx2", "-mfma", "-mf16c", "-ffp-contract=fast"]
CODE += ["-fsanitize=address", "-fsanitize-address-use-after-return=never"]
CODE += ["-fno-sanitize-address-use-after-scope"]
CODE += ["-fsanitize=alignment,integer-divide-by-zero", "-fno-sanitize-recover=all"]

BUILT_IN = {
    "threadgroup_position_in_grid": ("uint3", "uint3(t->group[0], t->group[1], t->group[2])"),
    "threads_per_threadgroup": ("uint3", "uint3(uint(t->threads), 1U, 1U)"),
    "thread_index_in_threadgroup": ("uint", "t->number"),
    "simdgroup_index_in_threadgroup": ("uint", "t->number / EMULATED_LANES"),
    "thread_index_in_simdgroup": ("uint", "t->number % EMULATED_LANES"),
}
SPACES = {"buffer": ("device", "constant"), "threadgroup": ("threadgroup",)}
MOST_INDEX = 30


@dataclass
class Parameter:
    name: str
    type: str
    attribute: str
    index: int | None

    @property
    def is_local(self) -> bool:
        return self.attribute == "threadgroup"

    def argument(self) -> str:
        if self.index is None:
            return BUILT_IN[self.attribute][1]
        return f"({self.type})t->{'locals' if self.is_local else 'buffers'}[{self.index}]"


def read_parameter(text: str) -> Parameter:
    found = re.fullmatch(r"\s*(.*?)\s*(\w+)\s*\[\[(\w+)(?:\((\d+)\))?\]\]\s*", text, re.S)
    if not found:
        raise SourceError(f"a kernel's parameter needs one attribute: {text.strip()}")
    kind, name, attribute, index = found.groups()
    if index is None:
        valid = attribute in BUILT_IN and BUILT_IN[attribute][0] == kind
    else:
        valid = kind.split()[0] in SPACES.get(attribute, ()) and kind.endswith("*")
        valid = valid and int(index) <= MOST_INDEX
    if not valid:
        raise SourceError(f"{name} of type {kind} cannot have the attribute {attribute}")
    return Parameter(name, kind, attribute, None if index is None else int(index))


def read_kernels(text: str) -> dict[str, list[Parameter]]:
    kernels = {}
    for name, listed in re.findall(r"\bkernel void (\w+)\((.*?\]\])\s*\)\s*\{", text, re.S):
        kernels[name] = [read_parameter(each) for each in listed.split(",")]
        if len({(each.attribute, each.index) for each in kernels[name]}) != len(kernels[name]):
            raise SourceError(f"two parameters of {name} have the same attribute")
    return kernels


def read_constants(text: str) -> dict[str, int]:
    found = re.findall(r"\bconstant uint (\w+) \[\[function_constant\((\d+)\)\]\];", text)
    if len({index for _, index in found}) != len(found):
        raise SourceError("two function constants have the same index")
    return {name: int(index) for name, index in found}


def entries(kernels: dict[str, list[Parameter]]) -> str:
    lines = ['#include "library.metal"']
    for name, parameters in kernels.items():
        arguments = ", ".join(each.argument() for each in parameters)
        lines.append(
            f'extern "C" void run_{name}() {{ device emulated_thread *t = emulated_current;'
        )
        lines.append(f"{name}({arguments}); }}")
        for each in parameters:
            if each.index is not None:
                size = f"sizeof({each.type[:-1]})"
                lines.append(f'extern "C" ulong size_{name}_{each.name}() {{ return {size}; }}')
    return "\n".join(lines)


def tables(kernels: dict[str, list[Parameter]], constants: dict[str, int]) -> str:
    lines = ['#include "abi.h"', *(f"unsigned {name};" for name in constants)]
    rows = "".join(f'{{"{name}", {index}, &{name}}},' for name, index in constants.items())
    lines.append(f"const emulated_constant constants[] = {{{rows} {{0}}}};")
    for name, parameters in kernels.items():
        bound = [each for each in parameters if each.index is not None]
        lines.append(f"void run_{name}(void);")
        lines += [f"unsigned long size_{name}_{each.name}(void);" for each in bound]
        rows = "".join(
            f'{{"{each.name}", {each.index}, {int(each.is_local)}, size_{name}_{each.name}}},'
            for each in bound
        )
        lines.append(f"static const emulated_parameter of_{name}[] = {{{rows} {{0}}}};")
    rows = "".join(f'{{"{name}", run_{name}, of_{name}}},' for name in kernels)
    return "\n".join([*lines, f"const emulated_kernel kernels[] = {{{rows} {{0}}}};"])


def clang(folder: Path, *arguments: str, text: str | None = None) -> str:
    result = subprocess.run(
        [CLANG, *arguments], cwd=folder, input=text, capture_output=True, text=True, check=False
    )
    if result.returncode:
        raise SourceError(result.stderr)
    return result.stdout


def compile_library(source: str, output: Path, optimization: str, folder: Path) -> None:
    own_text = source.replace("#include <metal_stdlib>", "#define __METAL_VERSION__ 300")
    expanded = clang(folder, "-E", "-P", "-nostdinc", "-x", "c++", "-", text=own_text)
    kernels, constants = read_kernels(expanded), read_constants(expanded)
    check_rules(expanded, len(constants) + sum(map(len, kernels.values())))
    (folder / "library.metal").write_text(source)
    (folder / "entries.clcpp").write_text(entries(kernels))
    (folder / "tables.c").write_text(tables(kernels, constants))
    first_stage = [
        "-S",
        "-emit-llvm",
        "-Xclang",
        "-disable-llvm-passes",
        "entries.clcpp",
        "-o",
        "-",
    ]
    code = clang(folder, *LANGUAGE, *WARNINGS, *CODE, optimization, *first_stage)
    # The function constants become the variables of tables.c, before anything is folded.
    code = re.sub(r"= weak\w* constant i32 0", "= external hidden constant i32", code)
    clang(folder, *CODE, optimization, "-x", "ir", "-c", "-", "-o", "entries.o", text=code)
    link = ["-shared", "-fPIC", "-Wl,-Bsymbolic", f"-I{HERE}", "-o", str(output)]
    clang(folder, *link, "entries.o", "tables.c", "-lm")


def main(source: str, output: str, optimization: str = "-O2") -> int:
    try:
        with tempfile.TemporaryDirectory() as folder:
            text = Path(source).read_text()
            compile_library(text, Path(output).resolve(), optimization, Path(folder))
    except SourceError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

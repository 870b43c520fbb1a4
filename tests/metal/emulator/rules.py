"""Rules of the Metal Shading Language 3.0 that clang's C++ for OpenCL does not enforce."""

import re


class SourceError(Exception):
    pass


ABSENT = (
    "double|long|goto|new|delete|register|thread_local|virtual|try|throw|noexcept|typeid|main"
    "|dynamic_cast|vertex|fragment|ray_data|object_data|threadgroup_imageblock|bfloat"
)
FORBIDDEN = {
    rf"\b({ABSENT})\b": "Metal reserves or lacks this word",
    r"\b(__global|__local|__private|__constant|__builtin\w+|stand_in|hidden|emulated_\w+)\b": (
        "this is the emulator's own"
    ),
    r"[=(,]\s*\[[&=]?\]": "lambdas need Metal 3.2",
    r"\b(struct|class) \w+\s*:": "Metal has no derived classes",
    r"(?m)^ +static (?!inline)": "a function cannot have static variables",
    r"(?m)^(static )?(const|constexpr) [^(]*=": "a global must be in the constant address space",
    r"\.(s[0-9a-f]+|lo|hi|even|odd)\b": "these components are OpenCL's",
    r"\(\s*(half|float|uint|uchar)[234]\s*\)\s*\(": "Metal's vectors are made by constructors",
}
# The style puts * and & against the name in a declaration, and spaces around the operators.
POINTER = re.compile(r"([\w ]*?)\b(\w+)(<[\w, ]*>)? [*&][\w)]")
NO_TYPES = {"return", "else"}
ADDRESS_SPACES = {"device", "constant", "threadgroup", "thread"}


def refuse(text: str, place: int, reason: str) -> None:
    line = text[text.rfind("\n", 0, place) + 1 :].partition("\n")[0]
    raise SourceError(f"error: {reason}: {line.strip()[:200]}")


def check_rules(text: str, known_attributes: int) -> None:
    """`text` is preprocessed, and `known_attributes` counts those that have been understood."""
    text = re.sub(r'"[^"\n]*"', '""', text)
    for pattern, reason in FORBIDDEN.items():
        if found := re.search(pattern, text):
            refuse(text, found.start(), reason)
    for found in POINTER.finditer(text):
        if found[2] not in NO_TYPES and not ADDRESS_SPACES & set(found[1].split()):
            refuse(text, found.end() - 1, "a pointer or a reference must name its address space")
    if text.count("[[") != known_attributes:
        raise SourceError("error: an attribute is unknown, or in the wrong place")

"""Includes go one way: between folders, and between the modules in them."""

import re
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SOURCE = ROOT / "src"


def includes(root):
    """Each file and a file that it includes, for those that lie in the tree."""
    for file in sorted(root.rglob("*.[ch]")):
        for name in re.findall(r'^\s*#\s*include "(.+)"', file.read_text(), re.MULTILINE):
            places = [path.resolve() for path in (file.parent / name, root / name) if path.exists()]
            if places and places[0].is_relative_to(root):
                yield file.relative_to(root), places[0].relative_to(root)


def module(path):
    """A source file and the header of the same name count as one."""
    return str(path.with_suffix(""))


def top_folder(path):
    return path.parts[0]


def folder(path):
    return str(path.parent)


def cycle(root, group):
    """The groups on one cycle of includes, or an empty set."""
    graph = TopologicalSorter()
    for file, included in includes(root):
        if group(file) != group(included):
            graph.add(group(file), group(included))
    try:
        graph.prepare()
    except CycleError as error:
        return set(error.args[1])
    return set()


@pytest.mark.parametrize("tree", ["src", "cli", "integrations/ggml", "integrations/python"])
def test_there_is_no_cycle(tree):
    assert any(module(file) != module(included) for file, included in includes(ROOT / tree))
    for group in (top_folder, folder, module):
        assert cycle(ROOT / tree, group) == set()


def test_the_command_takes_only_the_timer_from_inside_the_library():
    text = "".join(file.read_text() for file in (ROOT / "cli").rglob("*.[ch]"))
    taken = set(re.findall(r'#include ".*src/(.+)"', text))
    assert taken == {"tune/timer.h"}


def test_only_a_back_end_includes_its_own_files():
    private = tuple(f"backends/{name}/" for name in ("cpu", "cuda", "metal", "vulkan"))
    for file, included in includes(SOURCE):
        if str(included).startswith(private):
            assert file.parts[:2] == included.parts[:2], f"{file} includes {included}"


def test_a_cycle_is_found(tmp_path):
    root = tmp_path.resolve()
    files = {"a/one.c": "b/two.h", "a/one.h": "", "b/two.c": "three.h", "b/two.h": ""}
    files["b/three.h"] = "a/one.h"
    for name, included in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(f'#include "{included}"\n' if included else "")
    assert cycle(root, top_folder) == cycle(root, folder) == {"a", "b"}
    assert cycle(root, module) == {"a/one", "b/two", "b/three"}

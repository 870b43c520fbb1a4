"""Which back end gets which card, on a machine with two equal ones: lavapipe, disguised twice.

Build 9222 has a Vulkan back end of its own, and the newest build has none.
"""

import os
import re
from pathlib import Path

import models
import pytest
from compiler import compile_library, wrap_driver
from ggml_api import plugin
from programs import build_9222, launcher, newest, own_lines, run

NVIDIA, AMD = 0x10DE, 0x1002
# Like the real ones, it hides cards by its variable. It numbers them the other way round from
# Vulkan, as CUDA may: it puts the fastest first.
VENDORS_LIBRARY = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
int {prefix}Init(unsigned flags) {{ return *getenv("{variable}") ? 0 : 100; }}
int {count}(int *count) {{ *count = (strlen(getenv("{variable}")) + 1) / 2; return 0; }}
int {prefix}DeviceGetPCIBusId(char *id, int length, int ordinal) {{
    snprintf(id, length, "00000000:0%c:00.0", getenv("{variable}")[2 * ordinal] == '0' ? 'B' : 'A');
    return 0;
}}"""
VENDORS = {
    "CUDA_VISIBLE_DEVICES": (NVIDIA, "libcuda.so.1", "cu", "cuDeviceGetCount"),
    "HIP_VISIBLE_DEVICES": (AMD, "libamdhip64.so", "hip", "hipGetDeviceCount"),
    "ROCR_VISIBLE_DEVICES": (AMD, "libamdhip64.so", "hip", "hipGetDeviceCount"),
}


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    """Gives the devices that a model is spread over, as names with PCI buses, and the output."""
    home = tmp_path_factory.mktemp("cards")
    models.write_random(home / "model.gguf", "llama")
    source, headers = (
        Path(__file__).with_name("twin_card.c"),
        os.environ["PACKMUL_TEST_VULKAN_INCLUDE"],
    )
    drivers = {
        vendor: ":".join(
            str(
                wrap_driver(
                    home / f"{vendor}-{bus}.json",
                    source,
                    f"-I{headers}",
                    f"-DBUS={bus}",
                    f"-DVENDOR={vendor}",
                )
            )
            for bus in (0xA, 0xB)
        )
        for vendor in (NVIDIA, AMD)
    }

    def use(prefix, vendor=NVIDIA, stock=False, **environment):
        # With no layer on them, the cards are listed and nothing is compiled for them.
        options = [
            "-m",
            home / "model.gguf",
            "-ngl",
            0,
            "-nopo",
            1,
            "-p",
            0,
            "-n",
            1,
            "-r",
            1,
            "-t",
            1,
            "-v",
        ]
        output = run(
            *([] if stock else launcher()),
            prefix / "bin/llama-bench",
            *options,
            VK_DRIVER_FILES=drivers[vendor],
            VK_LOADER_DISABLE_SELECT="1",
            **{"PACKMUL_DISABLE": "matrix"} | environment,
        )
        return re.findall(r"using device (\w+) .*\(0000:0(\w):00.0\)", output), output

    return use


@pytest.fixture(scope="module")
def buses(machine):
    """Those of Vulkan's cards 0 and 1, as stock llama.cpp sees them."""
    used, _ = machine(build_9222(), stock=True)
    assert [name for name, _ in used] == ["Vulkan0", "Vulkan1"]
    return [bus for _, bus in used]


def test_both_cards_are_taken_over(machine, buses):
    assert machine(build_9222())[0] == [("Packmul0", buses[0]), ("Packmul1", buses[1])]


@pytest.mark.parametrize("ours", [0, 1])
def test_the_card_that_was_not_named_stays_with_llama_cpp(machine, buses, ours):
    expected = [("Vulkan0", buses[0]), ("Vulkan1", buses[1])]
    expected[ours] = ("Packmul0", buses[ours])
    assert machine(build_9222(), PACKMUL_DEVICE=f"vulkan:{ours}")[0] == expected


def test_loading_the_plugin_twice_keeps_the_order(machine, buses):
    """A preloaded plug-in is loaded again if GGML_BACKEND_PATH spells its path in another way."""
    again = {"GGML_BACKEND_PATH": f"/{plugin()}", "PACKMUL_DEVICE": "vulkan:0"}
    used, output = machine(build_9222(), **again)
    assert output.count("loaded Packmul backend") == 2
    assert used == [("Packmul0", buses[0]), ("Vulkan1", buses[1])]


def test_the_cpu_device_beside_llama_cpps_cards(machine):
    """llama.cpp keeps weights plain for its cards, unless the user asks for our CPU device."""
    used, output = machine(build_9222(), PACKMUL_DEVICE="cpu")
    assert [name for name, _ in used] == ["Vulkan0", "Vulkan1"]
    assert "takes over the products of 15 weights" in output
    used, output = machine(build_9222(), PACKMUL_DISABLE="subgroup")
    assert [name for name, _ in used] == ["Vulkan0", "Vulkan1"]
    assert "takes over" not in output


def test_another_card_of_the_same_name_is_not_mistaken_for_ours(machine, buses):
    used, _ = machine(build_9222(), PACKMUL_DEVICE="vulkan:0", GGML_VK_VISIBLE_DEVICES="1")
    assert used == [("Vulkan0", buses[1]), ("Packmul0", buses[0])]


@pytest.mark.parametrize(
    ("prefix", "visible"), [(build_9222, "1"), (newest, "1"), (newest, "1,0"), (newest, "")]
)
def test_ggmls_list_of_vulkan_cards(machine, buses, prefix, visible):
    numbers = [int(word) for word in visible.split(",") if word]
    expected = [(f"Packmul{i}", buses[number]) for i, number in enumerate(numbers)]
    assert machine(prefix(), GGML_VK_VISIBLE_DEVICES=visible)[0] == expected


def with_vendors_library(folder, variable):
    _, name, prefix, count = VENDORS[variable]
    source = VENDORS_LIBRARY.format(prefix=prefix, count=count, variable=variable)
    compile_library(folder / name, "-xc", "-", source=source)
    return {"LD_LIBRARY_PATH": f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}"}


@pytest.mark.parametrize(
    ("variable", "visible", "expected"),
    [
        ("CUDA_VISIBLE_DEVICES", "0", ["b"]),
        ("CUDA_VISIBLE_DEVICES", "0,1", ["b", "a"]),
        ("CUDA_VISIBLE_DEVICES", "1,0", ["a", "b"]),
        ("CUDA_VISIBLE_DEVICES", "", []),
        ("HIP_VISIBLE_DEVICES", "1", ["a"]),
        ("ROCR_VISIBLE_DEVICES", "0", ["b"]),
    ],
)
def test_a_vendors_list_of_cards(machine, tmp_path, variable, visible, expected):
    environment = with_vendors_library(tmp_path, variable) | {variable: visible}
    used, _ = machine(newest(), VENDORS[variable][0], **environment)
    assert [bus for _, bus in used] == expected


def test_a_vendors_list_leaves_other_vendors_alone(machine, tmp_path):
    environment = with_vendors_library(tmp_path, "CUDA_VISIBLE_DEVICES")
    assert len(machine(newest(), AMD, CUDA_VISIBLE_DEVICES="", **environment)[0]) == 2


def test_a_list_that_cannot_be_read_allows_no_card(machine, tmp_path):
    compile_library(tmp_path / "libcuda.so.1", "-xc", "-", source="int nothing;")
    path = f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}"
    used, output = machine(newest(), CUDA_VISIBLE_DEVICES="0", LD_LIBRARY_PATH=path)
    assert used == []
    assert "CUDA_VISIBLE_DEVICES is set, and only libcuda.so.1 can tell" in own_lines(output)[0]

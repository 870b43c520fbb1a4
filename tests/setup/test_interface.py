"""The header against interface.txt, which lists what programs may rely on for 64-bit systems."""

from pathlib import Path

from interface import HEADER, breaks, describe, parse

COMMITTED = parse(Path(__file__).with_name("interface.txt").read_text())


def test_the_header_keeps_all_that_is_listed():
    assert list(breaks(COMMITTED, parse(describe(HEADER)))) == []


def breaks_after(tmp_path, edits):
    text = HEADER.read_text()
    for old, new in edits.items():
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    (tmp_path / "packmul.h").write_text(text)
    return "\n".join(breaks(COMMITTED, parse(describe(tmp_path / "packmul.h"))))


def test_additions_are_allowed(tmp_path):
    additions = {
        "} pm_product;": "uint64_t added; } pm_product; int pm_added(void);",
        "} pm_basis;": ", PM_BASIS_ADDED = 99 } pm_basis; typedef struct pm_new { int a; } pm_new;",
    }
    assert breaks_after(tmp_path, additions) == ""


BREAKS = {
    "function pm_version was": ("*pm_version(", "*pm_version_text("),
    "function pm_format_name was": ("pm_format_name(size_t", "pm_format_name(int"),
    "typedef pm_log_fn was": ("(*pm_log_fn)(void *user, ", "(*pm_log_fn)("),
    "constant pm_status.PM_ERROR_IO was 3": ("PM_ERROR_IO = 3", "PM_ERROR_IO = 30"),
    "constant PM_WEIGHT_ALIGNMENT was": ("PM_WEIGHT_ALIGNMENT 128", "PM_WEIGHT_ALIGNMENT 256"),
    "field pm_product.unpacked_k was": ("unpacked_m, unpacked_k;", "unpacked_k, unpacked_m;"),
    "field pm_product.input_scale was float": ("float input_scale;", "int32_t input_scale;"),
    "size pm_indices was": ("} pm_indices;", "uint64_t added; } pm_indices;"),
    "field pm_view.padded is not": ("} pm_view;", "int padded; } pm_view;"),
    "field pm_device_info.padded is not": ("bool usable;", "bool usable, padded;"),
}


def test_breaks_are_caught(tmp_path):
    found = breaks_after(tmp_path, dict(BREAKS.values()))
    assert [expected for expected in BREAKS if expected not in found] == []

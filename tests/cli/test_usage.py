"""Help, usage errors, exit statuses and `packmul devices`."""

import re
from pathlib import Path

import pytest
from invoke import NO_DRIVER, fails, packmul, report, require_vulkan, succeeds

RUN = ["run", "m.gguf", "--tensor", "t", "--input", "x.npy", "--output", "y.npy"]


def test_version_is_the_headers():
    header = (Path(__file__).parents[2] / "include/packmul.h").read_text()
    version = ".".join(re.findall(r"#define PM_VERSION_\w+ (\d+)", header))
    assert succeeds("--version").decode() == f"packmul {version}\n"


def test_every_command_has_help_with_examples():
    listed = succeeds("--help").decode().split("Commands:\n")[1].split("\n\n")[0]
    commands = [line.split()[0] for line in listed.splitlines()]
    assert {"devices", "inspect", "run"} <= set(commands)
    for command in commands:
        text = succeeds(command, "--help").decode()
        assert text.startswith(f"Usage: packmul {command} ")
        assert f"  packmul {command}" in text.split("Examples:")[1]
        assert ("--json" in text) == (command != "exec")
        assert succeeds("help", command).decode() == text


def test_no_arguments_is_a_usage_error():
    result = packmul()
    assert (result.returncode, result.stdout) == (2, b"")
    assert b"Usage:" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["insepct"], "did you mean 'inspect'"),
        (["--json", "devices"], "a command must come before '--json'"),
        (["devices", "--jsno"], "did you mean '--json'"),
        (["devices", "--json=1"], "--json takes no value"),
        (["devices", "\x1b[2J"], "unexpected argument '\\x1b[2J'"),
        (["inspect"], "MODEL is required"),
        (RUN[:-2], "--output is required"),
        (RUN[:-1], "--output needs a value"),
        ([*RUN[:-1], "--json"], "--output needs a value"),
        ([*RUN, "--prec=f32"], "did you mean '--precision'"),
        ([*RUN, "--precision", "fp16"], "takes f32|f16|int8, not 'fp16'"),
        ([*RUN, "--threads", "0"], "from 1 to"),
        ([*RUN, "--matrix", "-1"], "whole number"),
        ([*RUN, "--matrix", "99999999999999999999"], "whole number"),
        ([*RUN, "--bias", "b.npy", "--bias-tensor", "b"], "not both"),
        ([*RUN[:-1], "-", "--json"], "cannot both go to standard output"),
    ],
)
def test_usage_errors(arguments, cause):
    assert cause in fails(*arguments, status=2)


def test_double_dash_ends_the_options():
    assert "'--help' does not exist" in fails("inspect", "--", "--help")


def test_a_failed_write_to_stdout_counts():
    with Path("/dev/full").open("wb") as full:
        assert "cannot write to standard output" in fails("--version", stdout=full)


def test_the_cpu_is_listed_with_no_driver():
    (cpu,) = report("devices", env=NO_DRIVER)["devices"]
    assert (cpu["id"], cpu["kind"], cpu["usable"]) == ("cpu", "cpu", True)
    assert list(cpu) == [
        *[
            "id",
            "backend",
            "name",
            "architecture",
            "driver",
            "kind",
            "memory_bytes",
            "subgroup_size",
        ],
        *["features", "usable", "note"],
    ]
    assert cpu["name"] in succeeds("devices", env=NO_DRIVER).decode()


def assert_no_gpu(words, env):
    assert words in report("devices", env=env)["no_gpu"]
    last_line = succeeds("devices", env=env).decode().splitlines()[-1]
    assert last_line.startswith("No GPU: ")
    assert words in last_line


def test_devices_says_why_there_is_no_gpu(tmp_path):
    require_vulkan()
    assert_no_gpu("no Vulkan driver was found", NO_DRIVER)
    # A file that cannot be loaded hides the system's loader.
    (tmp_path / "libvulkan.so.1").touch()
    assert_no_gpu("the Vulkan loader is missing", {"LD_LIBRARY_PATH": str(tmp_path)})
    listed = report("devices")
    if {device["kind"] for device in listed["devices"]} == {"cpu", "software_gpu"}:
        assert_no_gpu("only a software driver", {})
    else:
        assert listed["no_gpu"] is None


def test_disabled_features_leave_the_list():
    require_vulkan()
    features = next(d for d in report("devices")["devices"] if d["id"] == "vulkan:0")["features"]
    devices = report("devices", "--disable", features[0])["devices"]
    assert features[0] not in next(d for d in devices if d["id"] == "vulkan:0")["features"]

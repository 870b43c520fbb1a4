"""scripts/setup on a pretended machine that lacks ninja, with stand-ins for apt-get and sudo."""

import shutil

import pytest
from shell import SOURCE, attempt, write_script


@pytest.fixture
def machine(tmp_path):
    for name in ["bash", "dirname", "env"]:
        (tmp_path / name).symlink_to(shutil.which(name))
    for name in ["make", "cc", "cmake"]:
        write_script(tmp_path / name, "exit 0")
    write_script(tmp_path / "id", "echo 1000")
    return tmp_path


def set_up(machine):
    return attempt(
        SOURCE / "scripts/setup", "build", PATH=machine, PACKMUL_TOOLS=machine / "tools", CC="cc"
    )


def add_apt(machine, status=0):
    write_script(machine / "apt-get", f'echo "$*" >> "{machine}/calls"; exit {status}')


def test_nothing_is_installed_if_nothing_is_missing(machine):
    add_apt(machine)
    write_script(machine / "ninja", "exit 0")
    result = set_up(machine)
    assert (result.returncode, result.stdout) == (0, "")
    assert not (machine / "calls").exists()


def test_only_what_is_missing_is_installed_through_sudo(machine):
    add_apt(machine)
    write_script(machine / "sudo", 'echo "through sudo" >&2; exec "$@"')
    result = set_up(machine)
    assert result.returncode == 0, result.stdout
    assert "installing with apt: ninja-build\nthrough sudo" in result.stdout
    assert (machine / "calls").read_text().endswith("--no-install-recommends ninja-build\n")


@pytest.mark.parametrize(
    ("apt_status", "user", "message"),
    [(None, 0, "has no apt-get"), (0, 1000, "there is no sudo"), (100, 0, "could not install")],
)
def test_the_packages_are_named_if_they_cannot_be_installed(machine, apt_status, user, message):
    write_script(machine / "id", f"echo {user}")
    if apt_status is not None:
        add_apt(machine, apt_status)
    result = set_up(machine)
    assert result.returncode != 0
    assert message in result.stdout
    assert result.stdout.endswith(" ninja-build\n")

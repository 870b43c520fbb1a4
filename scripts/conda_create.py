"""Install conda-forge packages into a folder, on a machine that has no conda client.

usage: conda_create.py PREFIX CACHE SPEC...
"""

import asyncio
import os
import sys
from pathlib import Path
from typing import NoReturn

from rattler import Client, Gateway, VirtualPackage, VirtualPackageOverrides, install, solve


async def create(prefix: Path, cache: Path, specs: list[str]) -> None:
    client = Client.default_client()  # It retries after transient errors.
    records = await solve(
        ["conda-forge"],
        specs,
        gateway=Gateway(cache_dir=cache / "repodata", client=client),
        virtual_packages=VirtualPackage.detect(VirtualPackageOverrides.from_env()),
    )
    await install(
        records,
        prefix,
        cache_dir=cache / "packages",
        client=client,
        show_progress=sys.stderr.isatty(),
    )


def leave(status: int) -> NoReturn:
    """Exits without finalizing Python.

    rattler's threads cannot be stopped, and one that is still handing over its result while the
    interpreter is torn down crashes the process (PyO3/pyo3-async-runtimes, issue 40).
    """
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def main(arguments: list[str]) -> None:
    if len(arguments) < 3:
        sys.exit(__doc__)
    try:
        asyncio.run(create(Path(arguments[0]), Path(arguments[1]), arguments[2:]))
    except Exception as error:  # rattler's errors share no narrower base class.
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        leave(1)
    leave(0)


if __name__ == "__main__":
    main(sys.argv[1:])

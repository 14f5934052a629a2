"""Download conda-forge's Python. build_windows_bundle.py runs this in its temporary environment, which has py-rattler.

Usage: fetch_python.py VERSION PACKAGES_DIRECTORY HOST_DIRECTORY

Each win-64 package is extracted to PACKAGES_DIRECTORY/NAME. The same version is installed for the host's platform in
HOST_DIRECTORY.
"""

import asyncio
import sys
from pathlib import Path

import rattler
from rattler.package_streaming import download_and_extract


async def fetch_python(version: str, packages_directory: Path, host_directory: Path) -> None:
    specs = [f"python {version}.* *_cp{version.replace('.', '')}"]  # the build string excludes free-threaded builds
    client = rattler.Client.default_client()
    gateway = rattler.Gateway(client=client)
    for record in await rattler.solve(["conda-forge"], specs, gateway, platforms=["win-64", "noarch"]):
        print(f" + {record.name.normalized} {record.version}", file=sys.stderr, flush=True)
        await download_and_extract(client, record.url, packages_directory / record.name.normalized, record.sha256)
    records = await rattler.solve(["conda-forge"], specs, gateway, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, host_directory, client=client, show_progress=sys.stderr.isatty())


def main() -> None:
    version, packages_directory, host_directory = sys.argv[1:]
    try:
        asyncio.run(fetch_python(version, Path(packages_directory), Path(host_directory)))
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:  # py-rattler's exceptions have no common base class
        sys.exit(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()

"""Installs micromamba from conda-forge into a folder, on a machine that has no conda."""

import asyncio
import sys

from rattler import VirtualPackage, install, solve


async def main(prefix: str) -> None:
    packages = await solve(
        ["conda-forge"], ["micromamba"], virtual_packages=VirtualPackage.detect()
    )
    await install(packages, target_prefix=prefix)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))

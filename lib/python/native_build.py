"""Builds the libraries, the command and the headers with make, and puts them into the wheel."""

import re
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.config import BuilderConfig
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).resolve().parents[2]
LIBRARIES = ["libwarpbell.so", "libwarpbell_moe.so"]


def read_version() -> str:
    header = (ROOT / "include/warpbell/types.h").read_text()
    return ".".join(re.findall(r"#define WB_VERSION_[A-Z]+ (\d+)", header))


class NativeBuild(BuildHookInterface[BuilderConfig]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        editable = version == "editable"  # then the package finds the checkout's build folder
        self.scratch = tempfile.TemporaryDirectory()
        build = Path("build" if editable else self.scratch.name)
        targets = [build / "bin/warpbell", *(build / "lib" / name for name in LIBRARIES)]
        try:
            subprocess.run(
                ["make", f"BUILD={build}", "bitcode", *map(str, targets)], cwd=ROOT, check=True
            )
        except (OSError, subprocess.CalledProcessError) as error:
            raise RuntimeError(
                "Warpbell's native build failed. It needs make, a C compiler, and the headers of "
                "libibverbs, libnuma and Nettle (libibverbs-dev, libnuma-dev, nettle-dev)."
            ) from error
        if editable:
            return
        files = {build / "bin/warpbell": "bin/warpbell", build / "include": "include"}
        files |= {path: f"lib/{path.name}" for path in build.glob("lib/*.bc")}  # if there is clang
        for name in LIBRARIES:
            # A wheel holds no symbolic links, so the linker's name is a script.
            script = build / name
            script.write_text(f"INPUT({name}.0)\n")
            files |= {script: f"lib/{name}", build / f"lib/{name}.0": f"lib/{name}.0"}
        build_data["force_include"] |= {
            str(path): f"warpbell/native/{place}" for path, place in files.items()
        }
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_")

"""Usage: lay_out.py LIBRARY FOLDER. Puts the package there as its wheel would, without building it again."""

import shutil
import sys
import tomllib
from pathlib import Path

library, site = (Path(word).resolve() for word in sys.argv[1:])
root = Path(__file__).resolve().parents[3]
manifest = tomllib.loads((root / "pyproject.toml").read_text())

shutil.copytree(root / manifest["tool"]["maturin"]["python-source"], site, dirs_exist_ok=True)
(site / "tutti_ccl/_native.abi3.so").symlink_to(library)
about = site / "tutti_ccl-0.dist-info"
about.mkdir()
(about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {manifest['project']['name']}\nVersion: 0\n")
with open(about / "entry_points.txt", "w") as file:
    for group, entries in manifest["project"]["entry-points"].items():
        print(f"[{group}]", *(f"{name} = {target}" for name, target in entries.items()), sep="\n", file=file)

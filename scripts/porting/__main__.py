"""Install another vLLM beside ours, and list what has moved of all that the plugin relies on."""

import argparse
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from uv import find_uv_bin

from scripts.porting import options
from scripts.porting.hooks import HookChanges
from scripts.porting.source import Release

FOLDER = Path(__file__).resolve().parents[2] / ".port"


def installed_vllm() -> Path:
    spec = find_spec("vllm")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent


def install(version: str, folder: Path) -> Path:
    """Only vLLM's own files, in a folder of their own. Returns the package."""
    target = folder / f"vllm-{version}"
    command = [find_uv_bin(), "pip", "install", "--quiet", "--no-deps", "--only-binary=:all:"]
    command += [f"--python={sys.executable}", f"--target={target}", f"vllm=={version}"]
    if subprocess.run(command).returncode:
        raise SystemExit(f"vLLM {version} could not be installed.")
    return target / "vllm"


def package_of(release: str, folder: Path) -> Path:
    if (Path(release) / "vllm/__init__.py").exists():
        return Path(release).resolve() / "vllm"
    if not re.fullmatch(r"\d[\w.+]*", release):
        raise SystemExit(f"{release} is neither a version nor a folder that holds vllm/.")
    return install(release, folder)


def compare(old: Release, new: Release, diff: Path) -> dict[str, list[str]]:
    """What has moved, under headings. The changes to functions' bodies are written to `diff`."""
    hooks, fields = HookChanges(old, new), options.FieldChanges(old, new)
    diff.write_text("".join(line for body in hooks.bodies for line in body.diff), encoding="utf-8")
    return {
        "Gone or renamed": hooks.gone,
        "Other parameters": hooks.parameters,
        "New names that our subclasses already use": hooks.clashes,
        "Changed defaults": fields.defaults,
        "Flags": options.differences(options.flags(old), options.flags(new)),
        "Routes": options.differences(options.routes(old), options.routes(new)),
        "Fields of requests": fields.of_requests,
        "Fields of configs and messages": fields.of_others,
        "Changed bodies": [body.summary for body in hooks.bodies],
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="scripts/port", description=__doc__)
    parser.add_argument("release", help="a version, as 0.37.0, or a checkout of vLLM")
    parser.add_argument("--folder", type=Path, default=FOLDER, help="for that vLLM and the diff")
    args = parser.parse_args(arguments)
    old, new = installed_vllm(), package_of(args.release, args.folder)
    args.folder.mkdir(parents=True, exist_ok=True)
    diff = args.folder / "bodies.diff"
    print(f"From {old}\nto   {new}")
    for heading, lines in compare(Release(old), Release(new), diff).items():
        print(f"\n{heading}: {len(lines)}", *lines, sep="\n  ")
    print(f"\nThe changed bodies are in {diff}.")


if __name__ == "__main__":
    main()

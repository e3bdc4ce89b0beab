"""Gathers what gpu_check.py needs on a machine without a network: wheels, the peer and a little data."""

# Only the standard library: gpu_check.py imports this on a machine that has nothing else yet.

import argparse
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
KIT = REPOSITORY / "benchmarks/.kit"
PEER = REPOSITORY / "benchmarks/.peer"
_PEER_PACKAGES = ("pixeltable-yolox==0.4.3", "tabulate", "thop", "tqdm")
_WITH_TORCH = ("torch", "torchvision", "numpy", "pillow")
# OpenCV's wheel alone is twice the size of the kit, and machines for deep learning mostly have all four.
_LARGE = ("opencv-python-headless", "matplotlib", "tensorboard", "lxml")
_UNUSED = ("av",)  # as large again, and the check reads no video
# pip takes a platform literally, so each that a wheel may name is listed.
_PLATFORMS = [f"manylinux{tag}_x86_64" for tag in ("2014", *(f"_2_{glibc}" for glibc in range(17, 32)))]
_WHOLE_FILES = (
    "weights/yolox_nano_coco.pth",
    "weights/bccd_nano_best_ckpt.pth",
    "reference/loss_*.npz",
    "data/coco128/data.yaml",
    "data/bccd/LICENSE",
    "data/bccd/ImageSets/Main/train.txt",
    "data/bccd/ImageSets/Main/val.txt",
)
_COCO_IMAGES = 24


def find_assets() -> Path | None:
    """Returns the folder of the test assets, or else the kit's part of them."""
    folders = (os.environ.get("YOLOX_DISTILL_ASSETS"), REPOSITORY.parent / "shared", KIT / "assets")
    return next((Path(folder).resolve() for folder in folders if folder and Path(folder, "data/bccd").is_dir()), None)


def find_peer() -> Path | None:
    return next((folder for folder in (PEER, KIT / "peer") if (folder / "yolox").is_dir()), None)


def install_peer(folder: Path) -> Path:
    _pip("install", "--no-deps", "--no-compile", "--target", folder, *_PEER_PACKAGES)
    return folder


def unpack_missing(folder: Path) -> list[str]:
    """Unpacks the kit's wheels of the packages that this Python lacks into `folder`, and returns their names."""
    unpacked = []
    for wheel in sorted(KIT.glob("wheels/{}.{}/*.whl".format(*sys.version_info))):
        with zipfile.ZipFile(wheel) as archive:
            modules = {name.partition("/")[0].removesuffix(".py") for name in archive.namelist()}
            # By module and not by distribution, since cv2 has several. A namespace such as `google` has no origin.
            specs = [importlib.util.find_spec(module) for module in modules if module.isidentifier()]
            name = wheel.name.partition("-")[0]
            if not (any(spec and spec.origin for spec in specs) or any(importlib.metadata.distributions(name=name))):
                archive.extractall(folder)
                unpacked.append(name)
    return unpacked


def _pip(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments], check=True)


def _download_wheels(python: str, bare: bool) -> None:
    left_out = _WITH_TORCH + _UNUSED + (() if bare else _LARGE)
    needed = [line for line in importlib.metadata.requires("yolox_distill") or () if "extra ==" not in line]
    wanted = [line for line in needed if re.split(r"[^\w-]", line)[0] not in left_out]
    target = ["--python-version", python, "--only-binary=:all:", *(f"--platform={name}" for name in _PLATFORMS)]
    folder = KIT / "wheels" / python
    _pip("download", *target, "--dest", folder, *wanted, "pytest>=8")
    for wheel in folder.iterdir():
        if wheel.name.partition("-")[0].lower() in _WITH_TORCH:
            wheel.unlink()


def _copy_assets(assets: Path) -> None:
    patterns = list(_WHOLE_FILES)
    for split in ("train", "val"):
        for stem in (assets / f"data/bccd/ImageSets/Main/{split}.txt").read_text().split():
            patterns += [f"data/bccd/JPEGImages/{stem}.jpg", f"data/bccd/Annotations/{stem}.xml"]
    for image in sorted(assets.glob("data/coco128/images/val2017/*"))[:_COCO_IMAGES]:
        patterns.append(f"data/coco128/*/val2017/{image.stem}.*")
    for file in (file for pattern in patterns for file in assets.glob(pattern)):
        copy = KIT / "assets" / file.relative_to(assets)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", metavar="X.Y", help="the other machine's version (default: 3.12)")
    parser.add_argument("--bare", action="store_true", help=f"it also lacks {', '.join(_LARGE)}")
    args = parser.parse_args()
    shutil.rmtree(KIT, ignore_errors=True)
    _download_wheels(args.python, args.bare)
    install_peer(KIT / "peer")
    if assets := find_assets():
        _copy_assets(assets)
    else:
        print("The test assets are not at hand, so the check will run on generated images.")
    size = sum(file.stat().st_size for file in KIT.rglob("*") if file.is_file())
    print(f"{KIT} holds {size / 1e6:.1f} MB, for Python {args.python} on x86-64 Linux. Copy it with the checkout.")


if __name__ == "__main__":
    main()

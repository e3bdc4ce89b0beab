"""The same as `yolox-distill export`."""

from yolox_distill.cli import main

if __name__ == "__main__":
    main(command="export")

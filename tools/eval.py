"""The same as `yolox-distill eval`."""

from yolox_distill.cli import main

if __name__ == "__main__":
    main(command="eval")

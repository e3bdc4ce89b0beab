"""What --compile and --cache do to a run."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from loguru import logger

from yolox_distill.exp import recipe
from yolox_distill.training.compiling import compile_network
from yolox_distill.training.folder import RunFolder
from yolox_distill.workflows.assembly import Assembly


def compile_networks(assembly: Assembly) -> None:
    logger.info("Compiling: the first steps take minutes")
    teachers = assembly.teacher.members if assembly.teacher else ()
    for network in (assembly.model.student, *(member.network for member in teachers)):
        compile_network(network, multi_scale=len(recipe.training_sizes(assembly.exp)) > 1)


@contextmanager
def cached_images(assembly: Assembly, folder: RunFolder) -> Iterator[None]:
    file = folder.path / f".image_cache_{assembly.world.rank}" if assembly.options.cache == "disk" else None
    try:
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
        assembly.loader.cache(file)
        yield
    finally:
        for written in file.parent.glob(f"{file.name}_*") if file else ():
            with suppress(OSError):
                written.unlink()

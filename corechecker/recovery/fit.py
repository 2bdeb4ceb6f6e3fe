"""Whether a checkpoint fits a topology, and the micro-batch and accumulation that it then needs."""

from collections.abc import Callable

from corechecker import policy, supervision
from corechecker.record.manifest import Contents


def split(contents: Contents, replicas: int, most: int | None) -> tuple[int, int]:
    """With no word on what the memory holds, a micro-batch is no larger than it was."""
    assert contents.global_batch is not None
    before = contents.global_batch // contents.topology.get("data_parallel", replicas)
    return policy.split(
        contents.global_batch, replicas, most or contents.micro_batch or before or 1
    )


def batch_misfit(global_batch: int, world_size: int, model_parallel: int) -> str | None:
    """Why the global batch does not fit this many ranks, and how many it fits."""
    if policy.fits(global_batch, world_size, model_parallel):
        return None
    replicas, spare = divmod(world_size, model_parallel)
    problem = (
        f"{world_size} ranks cannot be cut into model replicas of {model_parallel}"
        if spare
        else f"a global batch of {global_batch} cannot be split evenly over {replicas} "
        "data-parallel ranks"
    )
    sizes = [model_parallel * replicas for replicas in policy.divisors(global_batch)]
    return f"{problem}. {_nearest('world size', sizes, world_size)}"


def job_misfit(global_batch: int, world_size: int, replicas: int) -> str | None:
    """The same for the job that is starting. Its launcher is told, and may try fewer GPUs."""
    model_parallel = max(1, world_size // replicas)
    why = batch_misfit(global_batch, replicas * model_parallel, model_parallel)
    if why and (launcher := supervision.current()):
        launcher.misfit(global_batch, model_parallel)
    return why


def misfit(contents: Contents, *, world_size: int, tp: int, pp: int) -> str | None:
    """Why a resume on this topology would not work, going by what is known of the checkpoint."""
    old, model = contents.topology, contents.model
    if contents.pinned:
        same = tp == old.get("tensor_parallel", 1) and pp == old.get("pipeline_parallel", 1)
        if not same or (contents.kind == "trainer" and world_size != old.get("world_size")):
            return f"{contents.pinned}, which cannot be resharded"
    if pp > 1 and contents.kind == "trainer":
        return "the Trainer has no pipeline parallelism"
    if heads := model.get("attention_heads"):
        groups = model.get("query_groups", heads)

        def fits(size: int) -> bool:  # Megatron can also give one group to several ranks
            return groups % size == 0 or (contents.kind == "megatron" and size % groups == 0)

        if problem := _undivided(heads, f"attention heads in {groups} groups", "TP", tp, fits):
            return problem
    layers = model.get("layers") if contents.kind == "megatron" else None
    if layers and (problem := _undivided(layers, "layers", "PP", pp, lambda _: True)):
        return problem
    # With the global batch unknown, any number of whole replicas will do.
    return batch_misfit(contents.global_batch or world_size, world_size, tp * pp)


def unknowns(contents: Contents, *, tp: int, pp: int) -> list[str]:
    """What ``misfit`` would have needed to know."""
    missing = {
        "global batch": contents.global_batch is None,
        "number of attention heads": tp > 1 and "attention_heads" not in contents.model,
        "number of layers": pp > 1 and "layers" not in contents.model,
    }
    return [name for name, unknown in missing.items() if unknown]


def _undivided(count: int, of: str, by: str, size: int, fits: Callable[[int], bool]) -> str | None:
    sizes = [each for each in policy.divisors(count) if fits(each)]
    if size in sizes:
        return None
    return f"{count} {of} cannot be split evenly at {by}={size}. {_nearest(by, sizes, size)}"


def _nearest(name: str, sizes: list[int], wanted: int) -> str:
    near = [size for size in sizes if size < wanted][-1:] + [s for s in sizes if s > wanted][:1]
    if len(near) == 1:
        return f"The nearest {name} that fits is {near[0]}"
    return f"The nearest {name}s that fit are {near[0]} and {near[1]}"

"""Cases for loops.py that take several processes, or have no optimizer."""

import atexit
import contextlib
import datetime
import functools
import json
import os
import pickle
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import corechecker
from corechecker.record import journal
from corechecker.recovery import ResumeError
from corechecker.supervisor import rollback, settings
from tests.supervisor.jobs import accelerated, lit


def start(function, name):
    """In a fork, whose errors and warnings go to NAME.txt."""
    if child := os.fork():
        return child
    os.dup2(os.open(f"{name}.txt", os.O_WRONLY | os.O_CREAT), 2)
    try:
        function()
    except Exception as error:
        sys.last_value = error
        traceback.print_exc()
    atexit._run_exitfuncs()
    os._exit(0)


def attempts(*functions):
    """As the launcher would restart it. Only the first has the fault."""
    path = Path(settings.given().journal)
    for number, function in enumerate(functions):
        with open("rolled-back.txt", "a") as told:
            print(*rollback.roll_back(journal.read([path])), sep="\n", file=told)
        journal.append(path, journal.Attempt(gpus=[], planted=False))
        os.waitpid(start(function, number), 0)
        fields = json.loads(os.environ[journal.LAUNCHED])
        os.environ[journal.LAUNCHED] = json.dumps(fields | {"planted": []})
        settings.given.cache_clear()


def fit(package="lightning.pytorch", batch=4, start=None):
    return functools.partial(lit.train, package, batch, start, max_steps=lit.STEPS)


def script(batch=4, saves="rotated", loads=True):
    return functools.partial(accelerated.train, batch, saves, loads)


def naming_the_suspect_save():
    from accelerate import Accelerator

    Accelerator(cpu=True).load_state("out/checkpoints/checkpoint_1")


def in_a_full_folder():
    Path("state").mkdir(exist_ok=True)
    Path("state/notes.txt").touch()
    accelerated.train(4, "state", loads=Path("state/optimizer.bin").exists())


def unheard():
    """Rank 0 is killed before it can mark anything."""
    from corechecker.recovery.tracking.tracker import TrustTracker

    TrustTracker._leave_note = lambda *args: None
    sys.modules["corechecker.recovery.tracking.at_risk"]._mark = lambda *args: None
    script()()


def on_two_ranks(work):
    def rank(number):
        os.environ.update(RANK=str(number), LOCAL_RANK=str(number))
        where, timeout = f"file://{Path('store').absolute()}", datetime.timedelta(seconds=60)
        dist.init_process_group("gloo", where, timeout, world_size=2, rank=number)
        work(nn.parallel.DistributedDataParallel(nn.Linear(16, 16)), number)
        dist.barrier()
        print("done", file=sys.stderr)

    for child in [start(functools.partial(rank, number), number) for number in range(2)]:
        os.waitpid(child, 0)


def train(model, steps):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        model(torch.randn(2112, 16)).square().mean().backward()
        optimizer.step()


def joining(model, rank):
    with model.join():
        train(model, 2 + rank)
    train(model, 1)


def probing(model, rank):
    train(model, 2)
    if rank == 0:
        train(nn.Linear(16, 16), 3)
    train(model, 2)


def piping(model, rank):
    """With no count of them but ours, as under NCCL."""
    dist.ProcessGroup._get_sequence_number_for_group = lambda group: 0

    def pass_on(*hook_arguments):
        (dist.recv if rank else dist.send)(torch.zeros(1), 1 - rank)

    model.module.register_forward_hook(pass_on)
    train(model.module, 2)


def probing_sparsely(model, rank):
    settings.given().options["every"] = 4
    probing(model, rank)


def catches():
    model = nn.Linear(16, 16)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        with contextlib.suppress(corechecker.CorruptionError):
            model(torch.randn(4224, 16)).square().mean().backward()
            optimizer.step()


def our_verdict_fails():
    train(model := nn.Linear(16, 16), 1)
    sys.modules["corechecker.supervisor.loop"].end_step = None
    train(model, 1)


def full_disk():
    """In the second save."""
    save = torch.save

    def failing(state, path, **options):
        if Path("state").exists() and len(Path("samples.jsonl").read_text().splitlines()) > 2:
            Path(path).write_text("a part")
            raise OSError("No space left on device")
        save(state, path, **options)

    torch.save = failing
    script(saves="state")()


def saving_by_hand():
    model = nn.Linear(16, 16)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    try:
        for step in range(1, 9):
            model(torch.randn(4224, 16)).square().mean().backward()
            optimizer.step()
            with open("part", "wb") as file:
                torch.save({"padding": "x" * 64 * step}, file)
            os.rename("part", f"after-{step}.pt")
    finally:
        torch.save({}, "last.pt")


def loading_by_hand():
    pickle.dumps(torch.save)
    for path in sorted(Path().glob("*.pt")):
        with contextlib.suppress(ResumeError):
            torch.load(path)
            print(path, file=sys.stderr)


def evaluates():
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)), torch.randn(4224, 16)
    model(x)
    with torch.inference_mode():
        model(x)


def protects_later():
    evaluates()
    with corechecker.protect(model := nn.Linear(16, 16)) as checker, checker.inference():
        model(torch.randn(8, 16))
    evaluates()
    assert not nn.modules.module._global_forward_pre_hooks


def exports():
    model, x = nn.Sequential(nn.Linear(16, 16)), torch.randn(4224, 16)
    torch.compile(model, backend="eager", fullgraph=True)(x)
    torch.jit.trace(model, x, check_trace=False)
    torch.export.export(model, (x,), strict=True)
    torch.fx.symbolic_trace(model)


def evaluates_in_parts():
    sys.modules["corechecker.supervisor.inference"].MOST_CALLS = 2
    evaluates()


def generates():
    from tests.models import tiny, tokens

    tiny(layers=1).generate(tokens(shape=(64, 32)), max_new_tokens=2, do_sample=False)
    Path("published").touch()


ALL = {
    "fit": lambda: attempts(fit()),
    "fit_again": lambda: attempts(fit(), fit()),
    "fit_last": lambda: attempts(fit("pytorch_lightning"), fit("pytorch_lightning", 2, "last")),
    "fit_named": lambda: attempts(fit(), fit(start="out/epoch=0-step=4.ckpt"), fit(batch=3)),
    "script": lambda: attempts(script()),
    "script_again": lambda: attempts(script(), script(batch=2)),
    "script_overwrites": lambda: attempts(script(saves="state"), script(saves="state")),
    "script_refused": lambda: attempts(script(), script(loads=False), naming_the_suspect_save),
    "script_in_a_full_folder": lambda: attempts(in_a_full_folder, in_a_full_folder),
    "script_unheard": lambda: attempts(unheard, lambda: None),
    "script_full_disk": lambda: attempts(full_disk, script(saves="state")),
    "probing_sparsely": functools.partial(on_two_ranks, probing_sparsely),
    "by_hand": lambda: attempts(saving_by_hand, loading_by_hand),
    "catches": catches,
    "protects_later": protects_later,
    "our_verdict_fails": our_verdict_fails,
    **{work.__name__: functools.partial(on_two_ranks, work) for work in (joining, probing, piping)},
    **{each.__name__: each for each in (evaluates, evaluates_in_parts, exports, generates)},
}

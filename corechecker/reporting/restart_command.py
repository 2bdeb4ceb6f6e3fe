"""The command that gets a job going again after a finding, if it had no launcher of ours."""

import os
import re
import shlex
import sys
from pathlib import Path

from corechecker.distributed import world_size
from corechecker.identity import is_simulated
from corechecker.record.journal import LAUNCHED
from corechecker.reporting.launchers import RANKS, launcher_of, local_ranks
from corechecker.reporting.redaction import UNKNOWN
from corechecker.runtime.verdict import Verdict
from corechecker.text import quoted

_SECRET = re.compile(
    r"--((?:(?:hub|hf|auth|access|api)[-_])+(?:token|key)|token|.*(?:secret|password))"
)


def restart_command(verdict: Verdict, run_dir: str | os.PathLike[str] | None) -> str | None:
    """None under ``corechecker run``, and if no GPU is to blame."""
    if LAUNCHED in os.environ or not (blamed := verdict.blamed):
        return None
    ranks = world_size()
    here = local_ranks(ranks)
    words = ["corechecker run", *([f"--run-dir {quoted(run_dir)}"] if run_dir else []), "--resume"]
    if all(map(is_simulated, blamed)):
        words.append(f"--simulated {max(2, here)}")
    words += [f"--exclude {shlex.quote(device)}" for device in sorted(blamed)]
    if here < ranks:  # what each node runs is the scheduler's business
        hosts = ", ".join(sorted({f.host for f in verdict.report.findings if f.device in blamed}))
        return f"{' '.join(words)} -- {UNKNOWN}  # on each node, in a job without {hosts}"
    try:
        return f"cd {quoted(os.curdir)} && {' '.join(words)} -- {_command(ranks)}"
    except OSError:  # the folder or the launcher is gone
        return f"{' '.join(words)} -- {UNKNOWN}"


def _command(ranks: int) -> str:
    """How the user started this job, with ``{gpus}`` for its number of ranks."""
    words = sys.orig_argv
    if ranks > 1 or "TORCHELASTIC_RUN_ID" in os.environ:
        words = os.fsdecode(Path(f"/proc/{os.getppid()}/cmdline").read_bytes()).split("\0")[:-1]
        if launcher_of(words) not in ("torchrun", "accelerate"):
            return UNKNOWN
    if len(words) < 2 or "ipykernel" in sys.modules or not "".join(words).isprintable():
        return UNKNOWN
    if "launch" in words[:4] and not any(map(RANKS.match, words)):  # accelerate's config has it
        at = words.index("launch") + 1
        words = [*words[:at], "--num_processes=", *words[at:]]
    told, value = [], None
    for word in words:
        flag, equals, _ = word.partition("=")
        if value is not None:
            told.append(value)
            value = None
        elif (value := _stand_in(flag)) is not None and equals:
            told.append(f"{shlex.quote(flag)}={value}")
            value = None
        else:
            told.append(shlex.quote(word))
    return " ".join(told)


def _stand_in(flag: str) -> str | None:
    """What takes the place of a flag's value. Consoles are logged, so a plain key is left out."""
    if RANKS.fullmatch(flag):
        return "'{gpus}'"
    secret = _SECRET.fullmatch(flag)
    return secret and '"$' + re.sub(r"\W", "_", secret[1], flags=re.ASCII).upper() + '"'

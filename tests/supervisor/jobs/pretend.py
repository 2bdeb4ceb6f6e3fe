"""Stands in for a job, where only the launcher's decisions are tested: it needs no torch.

Its arguments are the number of GPUs, and for each attempt what to do, as JSON.
"""

import json
import os
import sys
import time
from pathlib import Path

from corechecker.record import journal
from corechecker.supervisor import pipe, settings

path, seen = Path(settings.given().journal), Path("attempts.txt")
with seen.open("a") as file:
    print(sys.argv[1], os.environ["CORECHECKER_SIMULATED_DEVICES"], file=file)
plan = json.loads(sys.argv[2])[len(seen.read_text().splitlines()) - 1]
if "batch" in plan:
    loop = {"global_batch": plan["batch"], "model_parallel": plan.get("model_parallel", 1)}
    loop["folder"] = plan.get("folder")
    journal.append(path, journal.Training(call=0, step=4, checkpoint="checkpoint-4", **loop))
if "misfit" in plan:
    journal.append(path, journal.Misfit(call=0, global_batch=plan["misfit"], model_parallel=1))
if plan.get("trains", True):
    journal.append(
        path, journal.Opened(ranks=plan.get("ranks", int(sys.argv[1]))), journal.Checked()
    )
for found in plan.get("found", ()):
    usual = {"step": 7, "host": "h", "sms": [], "tied": False, "stops": True, "here": True}
    entry = journal.Found(**usual | {"node": 0, "nodes": 1} | found)
    pipe.send(settings.given().pipe, [entry]) if plan.get("full") else journal.append(path, entry)
if plan.get("ends"):
    journal.append(path, journal.Trained(call=0, folder=plan["folder"]))
if plan.get("trains_on"):
    journal.append(path, journal.Checked())
time.sleep(plan.get("sleep", 0))
sys.exit(plan.get("status", 1 if "found" in plan else 0))

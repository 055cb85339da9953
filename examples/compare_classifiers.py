"""Two classifiers, scored by four processes and by Node, and compared slice by slice. One process is killed.

python examples/compare_classifiers.py [URL]     # an HTTP URL; with none, on a private server

The data are the RAND Health Insurance Experiment's (public domain), as statsmodels ships them. The models say
whether a person saw a doctor in a year.
"""

import json
import math
import multiprocessing
import subprocess
import sys
from pathlib import Path

import numpy as np

import lossd

LOSSES = ["binary_cross_entropy", "brier", "auc"]
JOBS, BATCH = 4, 256


def predictions():
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import train_test_split
    from statsmodels.datasets import randhie

    train, test = train_test_split(randhie.load_pandas().data, test_size=0.5, random_state=0)
    health = np.select(
        [test.hlthp == 1, test.hlthf == 1, test.hlthg == 1], ["poor", "fair", "good"], "excellent"
    )
    models = {
        "logistic": LogisticRegression(max_iter=1000),
        "boosted": HistGradientBoostingClassifier(random_state=0),
    }
    table = {"id": test.index.to_numpy(), "target": (test.mdvis > 0).to_numpy(int), "health": health}
    for name, model in models.items():
        model.fit(train.drop(columns="mdvis"), train.mdvis > 0)
        table[name] = model.predict_proba(test.drop(columns="mdvis"))[:, 1]
    return table


def job(url, shard, halfway=None):
    """Knows nothing of the other jobs, nor of what it sent before it was killed."""
    with lossd.Client(url) as client:
        runs = {model: client.run(f"rand/{model}", LOSSES) for model in ("logistic", "boosted")}
        for start in range(0, len(shard["id"]), BATCH):
            batch = {name: column[start : start + BATCH] for name, column in shard.items()}
            for model, run in runs.items():
                run.add(
                    batch["id"],
                    {"health": batch["health"]},
                    probabilities=batch[model],
                    target=batch["target"],
                )
            if halfway and start == 3 * BATCH:
                halfway.send("halfway")
                halfway.recv()  # never answered


def node_job(url, shard):
    for model in ("logistic", "boosted"):
        rows = zip(*(shard[name].tolist() for name in ("id", model, "target", "health")), strict=True)
        lines = [
            json.dumps({"id": i, "probability": p, "target": y, "by": {"health": h}}) for i, p, y, h in rows
        ]
        script = Path(__file__).parent / "node" / "add-rows.js"
        subprocess.run(["node", script, f"rand/{model}", url], input="\n".join(lines), text=True, check=True)


def main(url=None):
    from sklearn.metrics import brier_score_loss, log_loss, roc_auc_score

    table = predictions()
    shards = [{name: column[k :: JOBS + 1] for name, column in table.items()} for k in range(JOBS + 1)]
    spawn = multiprocessing.get_context("spawn")
    with lossd.Client(url) if url else lossd.local() as client:
        ours, theirs = spawn.Pipe()
        jobs = [
            spawn.Process(target=job, args=(client.url, shards[k], None if k else theirs))
            for k in range(JOBS)
        ]
        for process in jobs:
            process.start()
        theirs.close()
        ours.recv()
        jobs[0].kill()
        jobs[0] = spawn.Process(target=job, args=(client.url, shards[0]))
        jobs[0].start()
        node_job(client.url, shards[JOBS])
        for process in jobs:
            process.join()
            assert process.exitcode == 0

        logistic, boosted = client.run("rand/logistic"), client.run("rand/boosted")
        report = boosted.report(by="health", baseline=logistic)
        print(report)
        logistic.delete()
        boosted.delete()

    assert (report["rows"], len(report["slices"])) == (len(table["id"]), 5) and report[
        "replaced"
    ] >= 4 * BATCH
    for part in report["slices"]:
        rows = table["health"] == part["by"]["health"] if part["by"] else slice(None)
        for loss, score in zip(LOSSES, (log_loss, brier_score_loss, roc_auc_score), strict=True):
            entry, target = part["losses"][loss], table["target"][rows]
            assert math.isclose(entry["value"], score(target, table["boosted"][rows]))
            assert math.isclose(entry["baseline"]["value"], score(target, table["logistic"][rows]))
    print("Every value equals scikit-learn's.")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Fit scikit-learn's linear models with SciPy and lossd, and plot what L1 and L2 do to the weights.

    python examples/linear_models.py [URL]     # with no URL, on a private server

It writes penalties.png.
"""

import sys
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import minimize
from sklearn import datasets
from sklearn.linear_model import Lasso, LogisticRegression, Ridge
from sklearn.preprocessing import scale
from sklearn.svm import LinearSVC

import lossd


def fit(client: lossd.Client, loss: str, **fields: Any) -> tuple[np.ndarray, Any]:
    objective = client.objective(loss, **fields)
    options = {"ftol": 0, "gtol": 1e-9, "maxcor": 30}
    best = minimize(
        objective, objective.x0, jac=True, bounds=objective.bounds, method="L-BFGS-B", options=options
    )
    return objective.unpack(best.x)


def standardised(data: Any) -> dict[str, np.ndarray]:
    return {"features": scale(data.data), "target": data.target}


def compare(client: lossd.Client) -> None:
    cancer, wine = standardised(datasets.load_breast_cancer()), standardised(datasets.load_wine())
    diabetes = standardised(datasets.load_diabetes())
    logistic = LogisticRegression(C=0.5, tol=1e-12, solver="newton-cg")
    svm = LinearSVC(C=0.5, tol=1e-12, fit_intercept=False)  # it would penalise an intercept; lossd never does
    # Each estimator, and the same objective as a call. lossd's l2 penalty is ½Σw².
    cases = [
        ("LogisticRegression", logistic, cancer, "logistic", {"reduction": "sum", "l2": 1 / 0.5}),
        ("… with 3 classes", logistic, wine, "cross_entropy", {"reduction": "sum", "l2": 1 / 0.5}),
        ("Ridge", Ridge(alpha=10), diabetes, "mse", {"reduction": "sum", "l2": 2 * 10}),
        ("Lasso", Lasso(alpha=3, tol=1e-12), diabetes, "mse", {"l1": 2 * 3}),
        ("LinearSVC", svm, cancer, "hinge", {"squared": True, "reduction": "sum", "l2": 1 / 0.5}),
    ]
    print(f"{'model':<20}{'largest difference':>20}{'zeros, lossd':>15}{'scikit-learn':>15}")
    for name, estimator, data, loss, options in cases:
        estimator.fit(data["features"], data["target"])
        weights, intercept = fit(client, loss, **data, **options, fit_intercept=estimator.fit_intercept)
        expected = estimator.coef_.reshape(weights.shape)
        difference = max(np.abs(weights - expected).max(), np.abs(intercept - estimator.intercept_).max())
        print(f"{name:<20}{difference:>20.1e}{np.sum(weights == 0):>15}{np.sum(expected == 0):>15}")
        assert difference < 1e-5 * np.abs(expected).max() and np.array_equal(weights == 0, expected == 0)


def plot(client: lossd.Client, path: str) -> None:
    diabetes = datasets.load_diabetes()
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    panels = figure.subplots(2, 2, sharex="col", sharey="row", height_ratios=[3, 1])
    sweeps = [("l1", "L1 makes weights exactly 0", -1.3, 2.1), ("l2", "L2 only shrinks them", -2.5, 2)]
    for (top, bottom), (penalty, title, low, high) in zip(panels.T, sweeps, strict=True):
        strengths = np.logspace(low, high, 30)
        weights = np.array(
            [fit(client, "mse", **standardised(diabetes), **{penalty: s})[0] for s in strengths]
        )
        top.axhline(0, color="black", linewidth=0.6)
        top.plot(strengths, weights, label=diabetes.feature_names)
        top.set(title=title, xscale="log")
        bottom.step(strengths, np.count_nonzero(weights, axis=1), color="black", where="mid")
        bottom.set(xlabel=f"strength ({penalty})", ylim=(-0.8, 11), yticks=[0, 5, 10])
    panels[0, 0].set_ylabel("weight")
    panels[1, 0].set_ylabel("weights not 0")
    figure.legend(
        *top.get_legend_handles_labels(), loc="outside right center", title="feature", frameon=False
    )
    figure.suptitle("Least squares on the diabetes data, fitted through lossd")
    figure.savefig(path, dpi=110)
    print(f"wrote {path}")


def main(url: str | None = None) -> None:
    with lossd.Client(url) if url else lossd.local() as client:
        compare(client)
        plot(client, "penalties.png")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Fit scikit-learn's linear models in lossd, and plot what L1 and L2 do to the weights.

    python examples/linear_models.py [URL]     # with no URL, on a private server

It writes penalties.png.
"""

import inspect
import sys
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn import cluster, datasets, linear_model, metrics
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Lasso, LogisticRegression, PoissonRegressor, Ridge
from sklearn.preprocessing import OneHotEncoder, scale
from sklearn.svm import LinearSVC

import lossd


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
        model = client.fit(loss, **data, **options, fit_intercept=estimator.fit_intercept)
        weights, intercept = model.coefficients, model.intercept
        expected = estimator.coef_.reshape(weights.shape)
        difference = max(np.abs(weights - expected).max(), np.abs(intercept - estimator.intercept_).max())
        print(f"{name:<20}{difference:>20.1e}{np.sum(weights == 0):>15}{np.sum(expected == 0):>15}")
        assert difference < 1e-5 * np.abs(expected).max() and np.array_equal(weights == 0, expected == 0)


def classify_text(client: lossd.Client) -> None:
    """Which part of scikit-learn a paragraph of its documentation comes from. The matrix stays sparse."""
    parts = [cluster, datasets, linear_model, metrics]
    paragraphs = {
        paragraph: label
        for label, part in enumerate(parts)
        for name in part.__all__
        for paragraph in (inspect.getdoc(getattr(part, name, None)) or "").split("\n\n")
    }
    words, labels = TfidfVectorizer().fit_transform(paragraphs), np.array([*paragraphs.values()])
    model = client.fit("cross_entropy", features=words[::2], target=labels[::2], reduction="sum", l2=0.1)
    fitted = {"coefficients": model.coefficients, "intercept": model.intercept}
    errors = client.loss("zero_one", features=words[1::2], target=labels[1::2], **fitted).value
    theirs = LogisticRegression(C=10, solver="newton-cg", tol=1e-10).fit(words[::2], labels[::2])
    print(f"text: {words.shape[1]:,} words, {errors:.1%} errors on paragraphs held out")
    assert np.abs(model.coefficients - theirs.coef_).max() < 1e-3


def count_claims(client: lossd.Client) -> None:
    """Simulated policies, each insured for part of a year. The log of that exposure is the offset."""
    random = np.random.default_rng(0)
    factors = OneHotEncoder().fit_transform(random.integers(10, size=(20_000, 3)))
    years = random.uniform(0.1, 1, 20_000)
    claims = random.poisson(years * np.exp(factors @ random.normal(0, 0.3, 30) - 1.5))
    model = client.fit(
        "poisson", features=factors, target=claims, offset=np.log(years), reduction="sum", l2=2
    )
    # scikit-learn has no offset, but a rate weighted by its exposure has the same minimum.
    theirs = PoissonRegressor(alpha=1 / years.sum(), solver="newton-cholesky", tol=1e-12)
    theirs.fit(factors, claims / years, sample_weight=years)
    print(f"claims: {np.exp(model.intercept):.3f} a year at the base, in {model.iterations} steps")
    assert np.abs(model.coefficients - theirs.coef_).max() < 1e-5


def plot(client: lossd.Client, path: str) -> None:
    diabetes = datasets.load_diabetes()
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    panels = figure.subplots(2, 2, sharex="col", sharey="row", height_ratios=[3, 1])
    sweeps = [("l1", "L1 makes weights exactly 0", -1.3, 2.1), ("l2", "L2 only shrinks them", -2.5, 2)]
    for (top, bottom), (penalty, title, low, high) in zip(panels.T, sweeps, strict=True):
        strengths = np.logspace(low, high, 30)
        weights = np.array(
            [client.fit("mse", **standardised(diabetes), **{penalty: s}).coefficients for s in strengths]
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
        classify_text(client)
        count_claims(client)
        plot(client, "penalties.png")


if __name__ == "__main__":
    main(*sys.argv[1:])

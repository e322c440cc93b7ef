"""The scorer, against scikit-learn's own scorers and the definition."""

import pickle
import runpy

import numpy as np
import pandas as pd
import pytest
import sklearn
from joblib.externals.loky import get_reusable_executor
from scipy.sparse import csr_array
from sklearn import metrics
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score, cross_validate
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

import oracle
from programs import ROOT
from samples import close, draw
from torch_pccc.integrations.sklearn import scorer

NAMES = np.array(["low", "mid", "high", "top"])  # their own order is not the alphabet's
FOLDS = KFold(3)


def rows(classes, count=90):
    """Return features, and text labels that depend on them."""
    generator = np.random.default_rng(classes)
    x = generator.normal(size=(count, 4))
    return x, NAMES[(x[:, :classes] + generator.normal(size=(count, classes))).argmax(1)]


def row_weights(count=90):
    return np.random.default_rng(0).uniform(0, 3, count)


def by_definition(model, x, y, labels=None, **options):
    """Return P-CCC and Brier, with a probability of 0 for each class that the model never saw."""
    labels = sorted({*model.classes_, *y}) if labels is None else labels
    p = pd.DataFrame(model.predict_proba(x), columns=model.classes_).reindex(columns=labels, fill_value=0.0).to_numpy()
    codes = [labels.index(label) for label in y]
    if len(labels) == 2:
        return oracle.agreement(p[:, 1], codes, "binary", **options)
    return oracle.agreement(p, codes, "multiclass", **options)


def pccc_by_definition(model, x, y):
    return float(by_definition(model, x, y)[0])


def their_brier(classes):
    """Return `neg_brier_score`. Two classes of text need the event named, which that name has no way to do."""
    if classes > 2:
        return metrics.get_scorer("neg_brier_score")
    options = {"response_method": "predict_proba", "greater_is_better": False, "pos_label": "mid"}
    return metrics.make_scorer(metrics.brier_score_loss, **options)


@pytest.mark.parametrize("classes", [2, 3, 4])
@pytest.mark.parametrize(
    "holder",
    [np.asarray, np.ndarray.tolist, lambda y: y.astype(object), pd.Series, lambda y: pd.Series(y, dtype="category")],
    ids=["array", "list", "objects", "series", "categories"],
)
def test_brier_is_scikit_learns_and_pccc_is_the_definition_on_text_labels(classes, holder):
    x, y = rows(classes)
    scoring = {"brier": scorer("neg_brier"), "theirs": their_brier(classes)}
    scoring |= {"pccc": scorer(), "defined": pccc_by_definition}
    found = cross_validate(LogisticRegression(), x, holder(y), scoring=scoring, cv=FOLDS, error_score="raise")
    close(found["test_brier"], found["test_theirs"])
    close(found["test_pccc"], found["test_defined"])


@pytest.mark.parametrize("codes", [[0, 1], [-1, 1], [1, 2], [False, True], [0.0, 1.0], [10, 30, 20]], ids=str)
def test_other_codes_score_as_text_does(codes):
    x, y = rows(len(codes))
    coded = np.array(codes)[[NAMES.tolist().index(label) for label in y]]
    model = LogisticRegression().fit(x, coded)
    close(scorer("neg_brier")(model, x, coded), metrics.get_scorer("neg_brier_score")(model, x, coded))


@pytest.mark.parametrize(
    ("name", "theirs", "classes"),
    [
        ("auc", "roc_auc", 2),
        ("auc", "roc_auc_ovr", 3),
        ("neg_log_loss", "neg_log_loss", 2),
        ("neg_log_loss", "neg_log_loss", 3),
        ("brier_skill", "d2_brier_score", 3),
    ],
)
def test_fields_of_every_record(name, theirs, classes):
    x, y = rows(classes)
    model = LogisticRegression().fit(x, y)
    close(scorer(name)(model, x, y), metrics.get_scorer(theirs)(model, x, y))


def test_a_standard_error_needs_no_confidence_level():
    x, y = rows(3)
    model = LogisticRegression().fit(x, y)
    expected = oracle.jackknife_of_weights(model.predict_proba(x), np.searchsorted(model.classes_, y), "multiclass")
    close([scorer("pccc_se")(model, x, y), scorer("brier_se")(model, x, y)], expected, 1e-8)


@pytest.mark.parametrize(("pos_label", "event"), [(None, "mid"), ("mid", "mid"), ("low", "low")])
def test_pos_label_names_the_event(pos_label, event):
    x, y = rows(2)
    model = LogisticRegression().fit(x, y)
    p = model.predict_proba(x)[:, model.classes_.tolist().index(event)]
    found = scorer("average_precision", pos_label=pos_label)(model, x, y)
    close(found, metrics.average_precision_score(y == event, p))


def test_a_pickled_scorer_keeps_its_options():
    x, y = rows(3)
    model = LogisticRegression().fit(x, y)
    copy = pickle.loads(pickle.dumps(scorer("pccc", average="macro", estimator="v")))
    assert repr(copy) == "scorer('pccc', average='macro', estimator='v')"
    close(copy(model, x, y), by_definition(model, x, y, average="macro", estimator="v")[0])


@pytest.mark.program
def test_folds_in_other_processes():
    x, y = rows(3)
    try:
        found = cross_val_score(LogisticRegression(), x, y, scoring=scorer("neg_brier"), n_jobs=2, error_score="raise")
    finally:
        get_reusable_executor(reuse=True).shutdown()  # its workers would otherwise outlive the test
    close(found, cross_val_score(LogisticRegression(), x, y, scoring="neg_brier_score"))


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("name", ["neg_brier", "pccc"])
def test_a_grid_search_chooses_as_the_reference_does(name, classes):
    x, y = rows(classes)
    ours, theirs = (
        GridSearchCV(LogisticRegression(), {"alpha": [1000, 1, 30]}, scoring=scoring, cv=FOLDS).fit(x, y)
        for scoring in (scorer(name), pccc_by_definition if name == "pccc" else their_brier(classes))
    )
    close(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"])
    assert ours.best_params_ == theirs.best_params_ == {"alpha": 1}
    close(pickle.loads(pickle.dumps(ours)).score(x, y), theirs.score(x, y))


@pytest.mark.parametrize("missing", ["low", "mid", "high"])
@pytest.mark.parametrize("classes", [3, 4])
@pytest.mark.parametrize("side", ["training", "test"])
def test_a_class_that_is_missing_from_a_fold(side, classes, missing):
    x, y = rows(classes)
    some, every = y != missing, slice(None)
    train, test = (some, every) if side == "training" else (every, some)
    model = LogisticRegression().fit(x[train], y[train])
    found = [scorer()(model, x[test], y[test]), -scorer("neg_brier")(model, x[test], y[test])]
    close(found, by_definition(model, x[test], y[test]))


@pytest.mark.parametrize("pos_label", [None, "low", "mid"])
@pytest.mark.parametrize("seen", ["low", "mid"])
def test_a_model_that_saw_one_class(seen, pos_label):
    x, y = rows(2)
    model, brier = DecisionTreeClassifier().fit(x[y == seen], y[y == seen]), scorer("neg_brier", pos_label=pos_label)
    close(brier(model, x, y), -np.mean(y != seen))
    assert brier(model, x[y == seen], y[y == seen]) == 0


def test_labels_keep_one_scale_where_neither_side_of_a_fold_has_a_class():
    x, y = rows(2)
    model, labels = LogisticRegression().fit(x, y), ["low", "mid", "high"]
    close(-scorer("neg_brier", labels=labels)(model, x, y), by_definition(model, x, y, labels)[1])


def test_labels_give_the_order_of_ordered_classes():
    x, y = rows(4)
    model, labels = LogisticRegression().fit(x, y), NAMES.tolist()
    found = scorer(labels=labels, weights="quadratic")(model, x, y)
    close(found, by_definition(model, x, y, labels, weights="quadratic")[0])


@pytest.mark.parametrize("classes", [2, 3])
def test_weights_in_a_call(classes):
    (x, y), w = rows(classes), row_weights()
    model = LogisticRegression().fit(x, y)
    close(scorer("neg_brier")(model, x, y, sample_weight=w), their_brier(classes)(model, x, y, sample_weight=w))
    close(scorer()(model, x, y, sample_weight=w), by_definition(model, x, y, sample_weight=w)[0])


@pytest.mark.parametrize(("asked", "key"), [(True, "sample_weight"), ("cost", "cost")])
def test_routed_weights(asked, key):
    (x, y), w = rows(3), row_weights()
    with sklearn.config_context(enable_metadata_routing=True):
        model = LogisticRegression().set_fit_request(sample_weight=False)
        scoring = {"ours": scorer("neg_brier"), "theirs": their_brier(3)}
        scoring = {name: one.set_score_request(sample_weight=asked) for name, one in scoring.items()}
        found = cross_validate(model, x, y, scoring=scoring, params={key: w}, error_score="raise")
        alone = cross_val_score(model, x, y, scoring=scoring["ours"], params={key: w}, error_score="raise")
    close(found["test_ours"], found["test_theirs"])
    close(alone, found["test_theirs"])


def test_routed_weights_that_the_scorer_was_not_told_about_are_refused():
    x, y = rows(3)
    with sklearn.config_context(enable_metadata_routing=True):
        model = LogisticRegression().set_fit_request(sample_weight=True)
        with pytest.raises(sklearn.exceptions.UnsetMetadataPassedError, match="sample_weight"):
            cross_val_score(model, x, y, scoring=scorer(), params={"sample_weight": row_weights()})


@pytest.mark.parametrize("several", [False, True])
def test_a_search_passes_on_its_weights_without_routing(several):
    x, y = rows(3)
    ours, theirs = (
        GridSearchCV(LogisticRegression(), {"alpha": [10, 1]}, scoring={"score": one} if several else one, refit=False)
        .fit(x, y, sample_weight=row_weights())
        .cv_results_["mean_test_score"]
        for one in (scorer("neg_brier"), their_brier(3))
    )
    close(ours, theirs)


@pytest.mark.parametrize(
    "model", [OneVsRestClassifier(LogisticRegression()), RandomForestClassifier(5, random_state=0)]
)
def test_a_matrix_of_labels_is_a_multilabel_task(model):
    x, _ = rows(3)
    y = (x[:, :3] + np.random.default_rng(0).normal(size=(90, 3)) > 0).astype(int)
    p = model.fit(x, y).predict_proba(x)
    p = np.array(p)[:, :, 1].T if isinstance(p, list) else p
    close([scorer()(model, x, y), -scorer("neg_brier")(model, x, y)], oracle.agreement(p, y, "multilabel"))


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("brier", {}, ValueError, "Use 'neg_brier'"),
        ("neg_pccc", {}, ValueError, "Use 'pccc'"),
        ("accuracy", {}, ValueError, "must be a field of a record"),
        ("pccc", {"from_logits": True}, TypeError, "from_logits"),
        ("pccc", {"n_bins": 3}, TypeError, "n_bins"),
        ("pccc", {"average": None}, ValueError, "one number"),
    ],
)
def test_mistakes_are_refused_before_any_model_is_fitted(name, options, error, message):
    with pytest.raises(error, match=message):
        scorer(name, **options)


def test_a_model_that_does_not_fit_the_scorer_is_refused():
    x, y = rows(2)
    with pytest.raises(TypeError, match="CalibratedClassifierCV"):
        scorer()(LinearSVC().fit(x, y), x, y)
    with pytest.raises(ValueError, match="`pos_label` must be one of"):
        scorer(pos_label="yes")(LogisticRegression().fit(x, y), x, y)
    with pytest.raises(ValueError, match=r"lacks the estimator's classes \['mid'\]"):
        scorer(labels=["low", "high"])(LogisticRegression().fit(x, y), x, y)


def test_the_example_prints_scikit_learns_scores(capsys):
    runpy.run_path(str(ROOT / "examples/grid_search.py"), run_name="__main__")
    _, *lines, verdict = capsys.readouterr().out.splitlines()
    table = np.array([line.split() for line in lines], float)
    assert table.shape == (4, 4)
    scoring = {"brier": "neg_brier_score", "pccc": pccc_by_definition, "auc": "roc_auc"}
    for alpha, *printed in table:
        model = make_pipeline(StandardScaler(), LogisticRegression(alpha=alpha, max_iter=1000))
        found = cross_validate(model, *load_breast_cancer(return_X_y=True), scoring=scoring)
        close(printed, [found[f"test_{name}"].mean() for name in scoring], 1e-4)  # four decimals are printed
    assert verdict == f"The best alpha is {table[table[:, 1].argmax(), 0]:g}."


@pytest.mark.parametrize("labels", [(0, 1), (1, 2), (1, 0), (-1, 1), ("no", "yes")])
def test_a_multilabel_scorer_reads_the_column_of_the_event_however_labels_are_coded(labels):
    x, y = (tensor.numpy() for tensor in draw("multilabel", 60, 3))
    coded = np.array(labels)[y]
    models = [MultiOutputClassifier(LogisticRegression()).fit(x, coded)]
    models += [OneVsRestClassifier(LogisticRegression()).fit(x, coded)] if set(labels) == {0, 1} else []
    risks = OneVsRestClassifier(LogisticRegression()).fit(x, y).predict_proba(x)
    for model in models:
        close(scorer("auc", labels=labels)(model, x, coded), metrics.roc_auc_score(y, risks))


def test_a_multilabel_scorer_takes_sparse_labels():
    x, y = (tensor.numpy() for tensor in draw("multilabel", 60, 3))
    model = OneVsRestClassifier(LogisticRegression()).fit(x, csr_array(y))
    close(scorer("auc")(model, x, csr_array(y)), metrics.roc_auc_score(y, model.predict_proba(x)))

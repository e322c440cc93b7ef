"""Choose a classifier's penalty in scikit-learn by its Brier score, and read P-CCC and the AUC beside it.

python examples/grid_search.py
"""

from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from torch_pccc.integrations.sklearn import scorer

NAMES = ("neg_brier", "pccc", "auc")


def main():
    data = load_breast_cancer()
    diagnoses = data.target_names[data.target]  # "benign" and "malignant"
    search = GridSearchCV(
        make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)),
        {"logisticregression__alpha": [0.03, 1, 30, 1000]},
        scoring={name: scorer(name, pos_label="malignant") for name in NAMES},
        refit="neg_brier",
    ).fit(data.data, diagnoses)

    print(f"{'alpha':>6}", *(f"{name:>10}" for name in NAMES))
    for row, alpha in enumerate(search.cv_results_["param_logisticregression__alpha"]):
        print(f"{alpha:6g}", *(f"{search.cv_results_[f'mean_test_{name}'][row]:10.4f}" for name in NAMES))
    print(f"The best alpha is {search.best_params_['logisticregression__alpha']:g}.")


if __name__ == "__main__":
    main()

"""Detection metrics of 1-D score arrays. Adversarial images are positives and score higher.

scikit-learn is imported lazily: it takes over a second, and only fits and ablations need it.
"""

import numpy as np
lazy from sklearn.metrics import precision_recall_curve, roc_auc_score


def _concatenate_with_labels(
    negatives: np.ndarray, positives: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `y_true` and `y_score` arrays that scikit-learn expects."""
    labels = np.repeat([0, 1], [len(negatives), len(positives)])
    return labels, np.concatenate([negatives, positives])


def compute_auroc(negatives: np.ndarray, positives: np.ndarray) -> float:
    """Return the area under the ROC curve."""
    return float(roc_auc_score(*_concatenate_with_labels(negatives, positives)))


def compute_roc_curve(
    negatives: np.ndarray, positives: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the FPR and the TPR at every threshold, from (0, 0) to (1, 1)."""
    thresholds = np.append(np.inf, np.unique(np.concatenate([negatives, positives]))[::-1])
    fpr, tpr = (
        (len(scores) - np.searchsorted(np.sort(scores), thresholds)) / len(scores)
        for scores in (negatives, positives)
    )
    return fpr, tpr


def compute_best_f1_threshold(negatives: np.ndarray, positives: np.ndarray) -> float:
    """Return the threshold at which `score > threshold` has the highest F1."""
    precision, recall, thresholds = precision_recall_curve(
        *_concatenate_with_labels(negatives, positives)
    )
    f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-12)
    return float(np.nextafter(np.float64(thresholds[f1[:-1].argmax()]), -np.inf))

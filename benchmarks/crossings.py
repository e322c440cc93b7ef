"""Fresh crossings of statistic, task, layout, dtype, options and call."""

import torch
from torchmetrics import MeanSquaredError
from torchmetrics.classification import BinaryAUROC, MulticlassAUROC, MulticlassCohenKappa, MultilabelAUROC

import data
import peers
from data import describe, log_uniform
from timing import epoch, one_read, race
from torch_pccc import PCCC, CalibrationError, Concordance


def _random_input(rng, elements):
    task = rng.choice(["binary", "multiclass", "multiclass", "multilabel"])
    layout = rng.choice(["rows", "rows", "images", "tokens"] if task == "multiclass" else ["rows", "images"])
    most = min(elements // 128, {"rows": 2000, "images": 150, "tokens": 50_000}[layout])
    classes = 1 if task == "binary" else log_uniform(rng, 2, most)
    positions = log_uniform(rng, 16, max(64, elements // classes))
    rows = positions if layout == "rows" else rng.randint(1, 8)
    side = max(2, round((positions / rows) ** 0.5))
    extra = {"rows": (), "images": (side, side), "tokens": (side * side,)}[layout]
    options = {name: rng.random() < odds for name, odds in (("logits", 0.6), ("ignored", 0.4), ("weighted", 0.25))}
    options |= {"dtype": rng.choice([torch.float32, torch.bfloat16]), "tokens": layout == "tokens"}
    return task, classes, (rows, *([] if task == "binary" else [classes]), *extra), options


def _agreement(task, classes, shared, call, rng):
    if task == "multiclass" and classes <= 10 and rng.random() < 0.5:
        ours = PCCC(task, classes, weights="quadratic", **shared)
        return ours, "ordered", {"Kappa": MulticlassCohenKappa(classes, weights="quadratic")}
    per_class = task != "binary" and rng.random() < 0.3
    ours = PCCC(task, classes, classes, average=None if per_class else "micro", **shared)
    rivals = {"Brier": peers.brier(classes)} if task == "multiclass" else {"MSE": MeanSquaredError()}
    return ours, "per class" * per_class, rivals


def _calibration(task, classes, shared, call, rng):
    peer = peers.calibration_error(classes if task == "multiclass" else 1)
    return CalibrationError(task, classes, classes, **shared), "", {"TorchMetrics": peer}


def _ranking(task, classes, shared, call, rng):
    kind = {"binary": BinaryAUROC, "multiclass": MulticlassAUROC, "multilabel": MultilabelAUROC}[task]
    rivals = {"TorchMetrics": kind(*[classes] * (task != "binary"), validate_args=False)}
    if call == "update" and task != "multilabel":
        eval_kind = peers.torcheval.BinaryAUROC if task == "binary" else peers.torcheval.MulticlassAUROC
        rivals["torcheval"] = eval_kind(**{} if task == "binary" else {"num_classes": classes})
    return Concordance(task, classes, classes, **shared), "", rivals


def crossings(device, rng):
    for build in [_agreement] * 40 + [_calibration] * 10 + [_ranking] * 10:
        elements = {_agreement: 2**23, _calibration: 2**20, _ranking: 2**17}[build]
        task, classes, shape, options = _random_input(rng, elements)
        call, ignore_index = rng.choice(["update", "update", "forward"]), -100 if options["ignored"] else None
        batches = data.batches(task, shape, device, **options)[:20]
        shared = {"from_logits": options["logits"], "ignore_index": ignore_index}
        ours, note, rivals = build(task, classes, shared | ({} if task == "binary" else {"class_dim": 1}), call, rng)
        for name, peer in rivals.items():
            if build is _ranking and task == "multilabel":  # it takes this input as it is
                peer.ignore_index = ignore_index
                rivals[name] = epoch(peer.to(device), [(x.float(), y) for x, y, *_ in batches], call)
            else:
                adapted = peers.Adapted(peer.to(device), task, options["logits"], ignore_index, build is not _agreement)
                rivals[name] = epoch(adapted, batches, call)
        words = [
            str(options["dtype"])[6:],
            *(name for name, on in options.items() if on is True),
            *filter(None, [note]),
        ]
        case = f"`{type(ours).__name__}` {call}, {task} {describe(shape, len(batches))} {', '.join(words)}"
        yield race(case, epoch(ours.to(device), batches, call), rivals, one_read(batches), rounds=3)

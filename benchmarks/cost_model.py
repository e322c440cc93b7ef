"""A model of the plain PyTorch path on a GPU: operations are counted on the meta device, and then priced.

It needs no GPU, and measures nothing. It shows what a change does to the launches and the memory traffic.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import peers
from data import describe
from timing import Row
from torch_pccc import PCCC

LAUNCH_SECONDS, BYTES_PER_SECOND = 6e-6, 3e12
# These touch only the entries that their indices name.
_INDEXED = ("gather", "scatter_", "scatter_add_", "index_add_")
_NO_LAUNCH = ("empty", "new_empty", "empty_like", "_unsafe_view")


class Costs(TorchDispatchMode):
    """Counts the launches, the bytes that they read and write, and the largest tensor that is made."""

    def __init__(self):
        super().__init__()
        self.launches = self.bytes = self.largest = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        if name == "_local_scalar_dense" and args[0].is_meta:
            raise AssertionError("A value was read back from the device.")
        outcome = operation(*args, **kwargs or {})
        inputs, outputs = ([t for t in tree_leaves(x) if isinstance(t, torch.Tensor)] for x in (args, outcome))
        if not operation.is_view and name not in _NO_LAUNCH and any(tensor.is_meta for tensor in outputs):
            self.launches += 1
            if name in _INDEXED:
                self.bytes += args[2].numel() * (8 + 2 * args[0].itemsize)
            else:
                read = [] if name.startswith("new_") or name.endswith("_like") else inputs
                self.bytes += sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in read + outputs)
            self.largest = max(self.largest, *(tensor.nbytes for tensor in outputs))
        return outcome

    @property
    def seconds(self):
        return self.launches * LAUNCH_SECONDS + self.bytes / BYTES_PER_SECOND


def _meta(shape, dtype, tokens=False):
    x = torch.empty((shape[0], *shape[2:], shape[1]) if tokens else shape, dtype=dtype, device="meta")
    return x.movedim(-1, 1) if tokens else x, torch.empty(shape[0], *shape[2:], dtype=torch.int64, device="meta")


def _peers_epoch(batch, number, ignored):
    """The peer's own update. Its masking has no size on the meta device, so a tenth of the positions are dropped."""
    peer, (x, y) = peers.brier(batch[0].shape[1]).to("meta"), batch
    with Costs() as costs:
        for _ in range(number):
            preds, target = x.movedim(1, -1).flatten(0, -2), y.flatten()
            if ignored:
                _ = target != -100
                preds, target = (tensor[: len(tensor) * 9 // 10].clone() for tensor in (preds, target))
            peer.update(preds.float().softmax(1), target)  # in bf16 its sums would have three digits
    return costs


def cost_model(device, rng):
    cases = [
        ("small", (rng.randint(16, 128), rng.randint(2, 100)), torch.float32, 200),
        ("medium", (rng.randint(200, 600), rng.randint(500, 2000)), torch.float32, 200),
        (
            "images with void pixels",
            (rng.randint(4, 8), rng.randint(10, 30), 512, rng.choice([512, 1024])),
            torch.bfloat16,
            50,
        ),
        ("tokens", (rng.randint(4, 8), rng.randint(32_000, 65_000), 1024), torch.bfloat16, 50),
    ]
    for name, shape, dtype, number in cases:
        batch, ignored = _meta(shape, dtype, tokens=name == "tokens"), "void" in name
        metric = PCCC("multiclass", shape[1], from_logits=True, ignore_index=-100 if ignored else None).to("meta")
        with Costs() as ours:
            for _ in range(number):
                metric.update(*batch)
            _ = metric.metric_state  # whatever still waits is summed too
        assert ours.largest <= 2**28, "A temporary passes 256 MiB."
        each = f"{ours.launches / number:.0f} launches and {ours.bytes / number / 1e6:,.1f} MB each"
        case = f"{name}, {describe(shape, number)}: {each}"
        yield Row(case, ours.seconds, _peers_epoch(batch, number, ignored).seconds, "Brier")


def forward_launches():
    """Yield (what, value, unit, most allowed)."""
    (x, y), weights = _meta((256, 1000), torch.float32), torch.empty(256, device="meta")
    cases = {
        "logits": ({}, (x, y)),
        "logits, with `confidence`": ({"confidence": 0.95}, (x, y)),
        "probabilities": ({"from_logits": False}, (x, y)),
        "logits, with `ignore_index`": ({"ignore_index": -100}, (x, y)),
        "logits, with sample weights": ({}, (x, y, weights)),
        "logits, for each class": ({"average": None}, (x, y)),
        "logits, as a macro average": ({"average": "macro"}, (x, y)),
        "logits of ordered classes": ({"weights": "quadratic"}, (x, y)),
        "logits, with soft labels": ({}, (x, x)),
        "multilabel logits, with float labels": ({"task": "multilabel"}, (x, x)),
        "multilabel logits, with `ignore_index`": ({"task": "multilabel", "ignore_index": -100}, (x, x)),
    }
    defaults = {"task": "multiclass", "num_classes": 1000, "num_labels": 1000, "from_logits": True}
    for what, (options, inputs) in cases.items():
        metric = PCCC(**defaults | options).to("meta")
        for _ in range(5):
            metric(*inputs)
        with Costs() as costs:
            metric(*inputs)
        yield f"`forward` on 256×1,000 {what}", costs.launches, "launches", 30

"""A plain distributed evaluation loop, with no Lightning.

torchrun --standalone --nproc-per-node 3 examples/torchrun_loop.py
"""

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from torch_pccc import PCCC, functional, without_padding


def main():
    dist.init_process_group("gloo")
    pixels, labels = load_digits(return_X_y=True)
    fitted = LogisticRegression(max_iter=500).fit(pixels[:1000] / 16, labels[:1000])
    weight, bias = torch.as_tensor(fitted.coef_), torch.as_tensor(fitted.intercept_)
    held_out = TensorDataset(torch.as_tensor(pixels[1000:] / 16), torch.as_tensor(labels[1000:]))

    metric = PCCC("multiclass", num_classes=10, from_logits=True, confidence=0.95)
    for x, y in without_padding(DataLoader(held_out, 64, sampler=DistributedSampler(held_out))):
        metric.update(x @ weight.T + bias, y)
    record = metric.summary()  # on every rank; the record is plain data

    if dist.get_rank() == 0:
        x, y = held_out.tensors
        print(f"On {dist.get_world_size()} ranks\n{record}\n\nIn one process")
        print(functional.agreement(x @ weight.T + bias, y, "multiclass", from_logits=True, confidence=0.95))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

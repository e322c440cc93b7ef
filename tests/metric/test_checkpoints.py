"""Persistent metrics in Trainer checkpoints, sharded checkpoints and wrapped modules."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict

import oracle
from ranks import on_ranks
from samples import close, draw, stream
from torch_pccc import PCCC
from trainers import Trainable, loader, logged, trainer
from variants import VARIANTS

pytestmark = pytest.mark.filterwarnings(
    "ignore:Checkpoint directory", "ignore:.*resuming from a checkpoint", "ignore:torch.distributed is .*single process"
)
TRAINING, VALIDATION, OTHER = draw("binary", 24), draw("binary", 23, seed=1), draw("binary", 17, seed=2)


def persistent(metric):
    metric.persistent(True)
    return metric


class Scoring(Trainable):
    def __init__(self, fails_at=None):
        super().__init__(trained=persistent(PCCC("binary")), validated=persistent(PCCC("binary")))
        self.fails_at, self.counts = fails_at, {"train": [], "val": []}

    def training_step(self, batch):
        self.trained.update(*batch)
        self.log_dict(self.trained.scalars("train/"), on_step=False, on_epoch=True)
        return self.weight**2

    def validation_step(self, batch, batch_idx):
        if (self.global_rank, batch_idx) == self.fails_at:
            raise KeyError
        self.validated.update(*batch)
        self.log_dict(self.validated.scalars("val/"))

    def on_train_epoch_end(self):
        self.counts["train"].append(self.trained.summary().count)

    def on_validation_epoch_end(self):
        self.counts["val"].append(self.validated.summary().count)


def fit(module, saver, ckpt_path=None, **options):
    runner = trainer(callbacks=[saver], num_sanity_val_steps=0, **options)
    runner.fit(module, loader(*TRAINING, size=3), loader(*VALIDATION, size=4), ckpt_path=ckpt_path)
    return runner


def validating_the_best(rank):
    saver = ModelCheckpoint("saved", monitor="val/pccc", mode="max")
    runner = fit(Scoring(), saver, val_check_interval=0.5)
    runner.validate(dataloaders=loader(*OTHER), ckpt_path="best", verbose=False)
    fresh = trainer()
    fresh.validate(Scoring.load_from_checkpoint(saver.best_model_path), loader(*OTHER), verbose=False)
    return logged(runner, "val/pccc") + logged(fresh, "val/pccc")


@pytest.mark.parametrize("world", [1, 2])
def test_a_checkpoint_brings_no_finished_epoch_into_a_later_validation(world):
    close(on_ranks(world, validating_the_best), [[oracle.agreement(*OTHER, "binary")[0]] * 2] * world)


def resuming(rank):
    counts = []
    for name, saving, options in [
        ("epoch", {}, {}),
        ("interval", {"save_on_train_epoch_end": False}, {"val_check_interval": 0.5}),
        ("steps", {"every_n_train_steps": 2}, {}),
    ]:
        fit(Scoring(), ModelCheckpoint(name, save_top_k=-1, **saving), max_epochs=1, **options)
        dist.barrier()
        for path in sorted(Path(name).iterdir()):
            module = Scoring()
            fit(module, ModelCheckpoint(f"again-{name}", **saving), path, max_epochs=3, **options)
            counts.append(module.counts)
    return counts


@pytest.mark.parametrize("world", [1, 2])
def test_resuming_anywhere_counts_each_epochs_rows_once(world):
    for counts in on_ranks(world, resuming)[0]:
        assert set(counts["train"]) == {24}
        assert set(counts["val"]) == {23}


def test_resuming_inside_a_validation():
    saver = ModelCheckpoint("saved", save_on_exception=True, save_top_k=0)
    with pytest.raises(KeyError):
        fit(Scoring(fails_at=(0, 2)), saver)
    module = Scoring()
    fit(module, ModelCheckpoint("again"), *Path("saved").iterdir())
    assert set(module.counts["val"]) == {23}
    assert set(module.counts["train"]) == {24}


def failing_alone(rank):
    """Lightning ends a save with a barrier, so the healthy rank stands in one, as it would in its next step."""
    module, runner = Scoring(fails_at=(0, 2)), trainer(num_sanity_val_steps=0)
    runner.callbacks.append(ModelCheckpoint("saved", save_on_exception=True))
    if rank == 1:
        module.on_validation_batch_start = lambda batch, index: index == 2 and (dist.barrier(), {}["stop"])
        runner.callbacks[-1].on_exception = lambda *_: None
    with pytest.raises(KeyError):
        runner.fit(module, loader(*TRAINING, size=3), loader(*VALIDATION, size=4))
    return [path.suffix for path in Path("saved").iterdir()]


def test_a_rank_that_fails_alone_saves_without_a_collective_of_ours():
    assert on_ranks(2, failing_alone) == [[".ckpt"]] * 2


class Wrapped(Trainable):
    def __init__(self):
        super().__init__(head=checkpoint_wrapper(torch.nn.ModuleDict({"metric": persistent(PCCC("binary"))})))

    def training_step(self, batch):
        self.head.metric.update(*batch)
        return self.weight**2


def wrapped(rank):
    saver = ModelCheckpoint("saved")
    trainer(callbacks=[saver], max_epochs=1).fit(Wrapped(), loader(*TRAINING, size=3))
    return torch.load(saver.best_model_path, weights_only=True)["state_dict"]


def test_a_metric_under_a_wrapper_is_saved_whole_and_loads_strictly():
    module = Wrapped()
    module.load_state_dict(on_ranks(2, wrapped)[0])
    close(module.head.metric.compute(), oracle.agreement(*TRAINING, "binary")[0])


def model_of_all_variants(how):
    metrics = {name: persistent(v.new()) for name, v in VARIANTS.items()}
    model = torch.nn.ModuleDict({"layer": torch.nn.Linear(4, 4), "unsaved": PCCC("binary"), **metrics})
    if how == "fsdp2":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        fully_shard(model["layer"], mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return torch.nn.parallel.DistributedDataParallel(model) if how == "ddp" else model, metrics


def save_sharded(rank, how, folder):
    model, metrics = model_of_all_variants(how)
    for name, v in VARIANTS.items():
        metrics[name].update(*v.data(20 + rank, seed=rank))
    dcp.save(get_model_state_dict(model), checkpoint_id=folder)


def load_sharded(rank, how, folder):
    model, metrics = model_of_all_variants(how)
    state = get_model_state_dict(model)
    dcp.load(state, checkpoint_id=folder)
    set_model_state_dict(model, state)
    return [metric.compute() for metric in metrics.values()]


@pytest.mark.parametrize(("how", "saving", "loading"), [("fsdp2", 2, 2), ("ddp", 3, 2), ("plain", 2, 3)])
def test_a_sharded_checkpoint_loads_in_place_on_any_number_of_ranks(how, saving, loading, tmp_path):
    on_ranks(saving, save_sharded, how, tmp_path / "sharded")
    expected = [v.expected(*(v.data(20 + rank, seed=rank) for rank in range(saving))) for v in VARIANTS.values()]
    for values in [
        *on_ranks(loading, load_sharded, how, tmp_path / "sharded"),
        load_sharded(0, "plain", tmp_path / "sharded"),
    ]:
        for value, one in zip(values, expected, strict=True):
            close(value, one)


def test_a_full_state_dict_on_the_cpu():
    (model, metrics), (restored, others) = model_of_all_variants("plain"), model_of_all_variants("plain")
    for name, v in VARIANTS.items():
        metrics[name].update(*v.data())
    set_model_state_dict(restored, get_model_state_dict(model, options=StateDictOptions(cpu_offload=True)))
    for name, v in VARIANTS.items():
        close(others[name].compute(), v.expected(v.data()))


@pytest.mark.parametrize("is_persistent", [False, True])
def test_loading_by_keywords_as_deepspeed_does(is_persistent):
    source, target = stream(PCCC("binary"), *TRAINING), PCCC("binary")
    source.persistent(is_persistent)
    lists = {"missing_keys": [], "unexpected_keys": [], "error_msgs": []}
    for prefix, module in target.named_modules(prefix="m"):
        saved = source.state_dict(prefix="m.")
        module._load_from_state_dict(state_dict=saved, prefix=f"{prefix}.", local_metadata={}, strict=True, **lists)
    assert not any(lists.values())
    target.update(*OTHER)
    assert target.summary().count == 24 * is_persistent + 17


def different_files(rank, path):
    counts, files = [], torch.load(path)
    for v, saved in zip(VARIANTS.values(), files, strict=True):
        metric = persistent(v.new())
        metric.load_state_dict(saved[min(rank, 1)])  # the last two ranks load the same file
        metric.update(*v.data(seed=10 + rank))
        again = v.new()
        again.load_state_dict(metric.state_dict())
        counts.append([metric.compute(), again.compute()])
    return counts


def test_ranks_that_load_different_files_lose_no_rows_and_count_none_twice(tmp_path):
    files = [
        [persistent(stream(v.new(), *v.data(seed=seed))).state_dict() for seed in (0, 1)] for v in VARIANTS.values()
    ]
    torch.save(files, tmp_path / "files.pt")
    for values in on_ranks(3, different_files, tmp_path / "files.pt"):
        for v, value in zip(VARIANTS.values(), values, strict=True):
            close(value, [v.expected(*(v.data(seed=seed) for seed in (0, 1, 10, 11, 12)))] * 2)
